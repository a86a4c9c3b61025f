"""Training under DeepSpeed.

DeepSpeed partitions, reduces and steps. It is told of no loss scale and no clipping: we scale the loss, and
unscale and clip just before Adam runs. So both are the same at every stage, and the same as without DeepSpeed.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from fp16 import LossScaler
from fp16.accumulation import accumulate, round_sums
from fp16.gradients import clip_factor, gradient_norm, scale_gradients
from mastercopy.device import has_gpu
from mastercopy.errors import MastercopyError
from mastercopy.live import zero
from training.engine import Engine
from training.precision import accumulates_half_gradients, weight_dtype


def _config(args: Settings) -> dict[str, Any]:
    weights = weight_dtype(args)
    config = copy.deepcopy(args.deepspeed_extra)
    section = config.setdefault("zero_optimization", {})
    section |= {"stage": args.zero_stage or 0, "memory_efficient_linear": False}
    offload = section.pop("offload_optimizer", {})
    if args.cpu_optimizer:
        section["offload_optimizer"] = offload | {"device": "cpu"}
    if not has_gpu():
        # The defaults are gigabytes of buffer, sized for overlap on a GPU.
        section.setdefault("reduce_bucket_size", 10**7)
    if args.fp32_allreduce:
        config["communication_data_type"] = "fp32"
    if accumulates_half_gradients(args) and args.zero_stage in (2, 3):
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return config | {
        "train_micro_batch_size_per_gpu": args.batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": weights == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": weights == torch.bfloat16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def _blaming_the_config(args: Settings) -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError) as error:
        if not args.deepspeed_config:
            raise
        problem = " ".join(str(error).split("[type=")[0].split())
        raise MastercopyError(f"DeepSpeed refuses {args.deepspeed_config}: {problem}") from error


def partitioning(args: Settings) -> AbstractContextManager[Any]:
    """For ZeRO-3: each layer that is built in this context is partitioned at once."""
    deepspeed = zero.import_deepspeed()
    deepspeed.init_distributed(verbose=False)
    with _blaming_the_config(args):
        return deepspeed.zero.Init(
            data_parallel_group=mpu.get_data_parallel_group(),
            config_dict_or_path=_config(args),
            dtype=weight_dtype(args),
            mpu=mpu,
        )


def for_inference(module: nn.Module, args: Settings) -> nn.Module:
    """A module that was built `partitioning`, under an engine that has no optimizer and so no masters."""
    with _blaming_the_config(args):
        config = _config(replace(args, cpu_optimizer=False))
        return zero.import_deepspeed().initialize(model=module, mpu=mpu, config=config)[0]


class DeepSpeedEngine(Engine):
    def __init__(self, module: nn.Module, adam: torch.optim.Optimizer, scaler: LossScaler, args: Settings) -> None:
        with _blaming_the_config(args):
            self._engine, optimizer, _, _ = zero.import_deepspeed().initialize(
                model=module, optimizer=adam, mpu=mpu, config=_config(args)
            )
        super().__init__(self._engine, optimizer, scaler)
        self._partitioned = bool(args.zero_stage)
        # Stages 0 and 1 leave the gradients with the weights until the last microbatch.
        self._summed_here = list(module.parameters()) if (args.zero_stage or 0) < 2 else []
        self._max_norm, self._scaled_norm = 0.0, math.inf
        adam.state.clear()  # stage 0 has taken a dummy step
        adam.register_step_pre_hook(self._unscale_and_clip)

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        if last:
            round_sums(self._summed_here)
        yield
        if not last:
            accumulate(self._summed_here)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss.float() * self.scaler.loss_scale, scale_wrt_gas=False)

    def _apply(self, max_norm: float) -> float:
        self._max_norm = max_norm
        # From stage 1 on DeepSpeed finds the norm, and on overflow never calls Adam.
        self._scaled_norm = math.inf if self._partitioned else gradient_norm(self.model.parameters())
        if self._partitioned or math.isfinite(self._scaled_norm):
            self._engine.step()
        else:
            self._engine.zero_grad()
        norm = self._scaled_norm / self.scaler.loss_scale
        self.scaler.update_scale(not math.isfinite(norm))
        return norm

    def _unscale_and_clip(self, adam: torch.optim.Optimizer, *_: Any) -> None:
        if self._partitioned:
            self._scaled_norm = zero.gradient_norm(self._engine)
        scale = self.scaler.loss_scale
        factor = clip_factor(self._scaled_norm / scale, self._max_norm) / scale
        scale_gradients((master for group in adam.param_groups for master in group["params"]), factor)
