"""What the precision flags amount to."""

import torch

from arguments import Settings
from fp16 import DynamicLossScaler, LossScaler


def compute_dtype(args: Settings) -> torch.dtype:
    return torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32


def fp32_patterns(args: Settings) -> list[str]:
    return [*args.fp32_modules, *["*layernorm"] * args.fp32_layernorm, *["*_embeddings"] * args.fp32_embedding]


def weight_dtype(args: Settings) -> torch.dtype:
    """DeepSpeed keeps all weights in one dtype. For some to be fp32 all are, and the rest are rounded in use."""
    return torch.float32 if args.deepspeed and fp32_patterns(args) else compute_dtype(args)


def accumulates_half_gradients(args: Settings) -> bool:
    return weight_dtype(args) != torch.float32 and args.gradient_accumulation_steps > 1


def reduces_in_fp32(args: Settings) -> bool:
    """Whether DDP averages in fp32. What was summed in fp32 over microbatches is not rounded on the way."""
    return args.fp32_allreduce or accumulates_half_gradients(args)


def loss_scaler(args: Settings) -> LossScaler:
    if not args.fp16 or args.loss_scale:
        return LossScaler(args.loss_scale if args.fp16 and args.loss_scale else 1)
    return DynamicLossScaler(args.initial_loss_scale, 2.0, args.loss_scale_window, args.min_scale, args.hysteresis)
