"""Training under DeepSpeed.

DeepSpeed partitions, reduces and steps. It is told of no loss scale and no clipping: we scale the loss, and
unscale and clip just before Adam runs. So both are the same at every stage, and the same as without DeepSpeed.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from fp16 import LossScaler
from fp16.gradients import clip_factor, gradient_norm, scale_gradients
from mastercopy.errors import MastercopyError
from mastercopy.live import zero
from training.engine import Engine
from training.precision import weight_dtype


def _config(args: Settings) -> dict[str, Any]:
    weights = weight_dtype(args)
    config = copy.deepcopy(args.deepspeed_extra)
    partitioning = config.setdefault("zero_optimization", {})
    partitioning |= {"stage": args.zero_stage or 0, "memory_efficient_linear": False}
    offload = partitioning.pop("offload_optimizer", {})
    if args.cpu_optimizer:
        partitioning["offload_optimizer"] = offload | {"device": "cpu"}
    if not torch.cuda.is_available():
        # The defaults are gigabytes of buffer, sized for overlap on a GPU.
        partitioning = config["zero_optimization"] = {"reduce_bucket_size": 10**7, **partitioning}
    if args.fp32_allreduce:
        config["communication_data_type"] = "fp32"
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


def building(args: Settings) -> AbstractContextManager[Any]:
    """Under ZeRO-3, each layer that is built in this context is partitioned at once."""
    deepspeed = zero.import_deepspeed()
    if args.zero_stage != 3:
        return nullcontext()
    deepspeed.init_distributed(verbose=False)
    with _blaming_the_config(args):
        return deepspeed.zero.Init(
            data_parallel_group=mpu.get_data_parallel_group(),
            config_dict_or_path=_config(args),
            dtype=weight_dtype(args),
            mpu=mpu,
        )


class DeepSpeedEngine(Engine):
    def __init__(self, module: nn.Module, adam: torch.optim.Optimizer, scaler: LossScaler, args: Settings) -> None:
        with _blaming_the_config(args):
            self._engine, optimizer, _, _ = zero.import_deepspeed().initialize(
                model=module, optimizer=adam, mpu=mpu, config=_config(args)
            )
        super().__init__(self._engine, optimizer, scaler)
        self._partitioned = bool(args.zero_stage)
        self._max_norm, self._scaled_norm = 0.0, math.inf
        adam.state.clear()  # stage 0 has taken a dummy step
        adam.register_step_pre_hook(self._unscale_and_clip)

    def one_pass(self, last: bool) -> AbstractContextManager[Any]:
        self._engine.set_gradient_accumulation_boundary(last)
        return nullcontext()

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
