"""Training under DeepSpeed.

DeepSpeed shards, reduces and steps, with its own loss scaling and clipping off. This module scales the loss,
then unscales and clips just before Adam runs. Scaling and clipping thus match DDP's at every ZeRO stage.
DeepSpeed's own scaling is wrong at stage 0, where it unscales a loss that it never scaled.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from engines.engine import Engine
from engines.optimizers import ParamGroups, build_optimizer
from fp16 import replicas
from fp16.gradients import accumulate, clip_factor, gradient_norm, round_sums, scale_gradients
from mastercopy import MastercopyError
from mastercopy.live import zero
from mastercopy.live.zero.stores import deepspeed_store
from mastercopy.runtime.device import has_gpu


class DeepSpeedEngine(Engine):
    """Trains with ZeRO stages 0 to 3. The `model` attribute is the engine from `deepspeed.initialize`."""

    model: Any
    _max_norm: float | None = None  # set only during `_apply_gradients`

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        self._stage = args.zero_stage or 0
        self.forward_is_collective = self._stage == 3
        # DeepSpeed stores all weights in one dtype. If any layer needs fp32, all stay fp32 and are cast on use.
        if args.keeps_layers_in_fp32:
            self.weight_dtype = torch.float32
        # Apex's Adam cannot run on the CPU. At stage 0 it makes DeepSpeed flatten the master weights differently.
        # Apex also advances its step count on every call, and stage 3 calls it once per sub-group.
        self.suits_apex = self._stage in (1, 2) and not (args.cpu_optimizer or args.no_apex)

    def building(self) -> Any:
        if self._stage < 3:
            return super().building()
        deepspeed = zero.import_deepspeed()
        deepspeed.init_distributed(verbose=False)
        config = self._config(self.args.cpu_optimizer)
        groups = {"data_parallel_group": mpu.get_data_parallel_group(), "mpu": mpu}
        with self._blaming_the_config():  # zero.Init partitions each layer as soon as it is built
            return deepspeed.zero.Init(config_dict_or_path=config, dtype=self.weight_dtype, **groups)

    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        initialize = zero.import_deepspeed().initialize
        adam = None if param_groups is None else build_optimizer(param_groups, self.args, self.suits_apex)
        config = self._config(offload=adam is not None and self.args.cpu_optimizer)
        with self._blaming_the_config():
            self.model, optimizer, *_ = initialize(model=module, optimizer=adam, mpu=mpu, config=config)
        if adam is not None:
            self.optimizer = optimizer
            # Stages 0 and 1 keep gradients in `weight.grad` until the last microbatch, so we sum them in fp32.
            self._summed_here = list(module.parameters()) if self._stage < 2 else []
            adam.state.clear()  # discard the state from the dummy step that ZeRO stage 0 takes
            adam.register_step_pre_hook(self._unscale_and_clip)
            if replicas.get_group() is not None:
                adam.register_step_pre_hook(_replica_sharing_hook(self.model))

    def close(self) -> None:
        super().close()
        self.model.destroy()

    @contextmanager
    def microbatch(self, is_last: bool) -> Iterator[None]:
        self.model.set_gradient_accumulation_boundary(is_last)
        if is_last:
            round_sums(self._summed_here)
        yield
        if not is_last:
            accumulate(self._summed_here)

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss.float() * self.scaler.loss_scale, scale_wrt_gas=False)

    def _scaled_norm(self) -> Tensor | None:
        return None if self._stage else gradient_norm(self.model.parameters())

    def _apply_gradients(self, scaled_norm: float, max_norm: float) -> float:
        self._max_norm = max_norm
        # From ZeRO stage 1 on, DeepSpeed computes the gradient norm, and skips Adam after an overflow.
        self._step_norm = math.inf if self._stage else scaled_norm
        if self._stage or math.isfinite(self._step_norm):
            self.model.step()
        else:
            self.model.zero_grad()
        self._max_norm = None
        norm = self._step_norm / self.scaler.loss_scale
        self.scaler.update_scale(not math.isfinite(norm))
        return norm

    def _unscale_and_clip(self, adam: torch.optim.Optimizer, *_: Any) -> None:
        if self._max_norm is None:
            raise MastercopyError("this DeepSpeed model cannot take a `step` by itself. Train it with train_step.")
        if self._stage:
            self._step_norm = zero.gradient_norm(self.model)
        scale = self.scaler.loss_scale
        factor = clip_factor(self._step_norm / scale, self._max_norm) / scale
        scale_gradients((master for group in adam.param_groups for master in group["params"]), factor)

    def _config(self, offload: bool) -> dict[str, Any]:
        args = self.args
        config = copy.deepcopy(args.deepspeed_extra)
        section = config.setdefault("zero_optimization", {})
        section |= {"stage": self._stage, "memory_efficient_linear": False}
        offload_settings = section.pop("offload_optimizer", {})
        if offload:
            section["offload_optimizer"] = offload_settings | {"device": "cpu"}
        if not has_gpu():  # DeepSpeed's default buckets take gigabytes, which pays off only on a GPU
            section.setdefault("reduce_bucket_size", 10**7)
        config.setdefault("timers", {}).setdefault("throughput", {"enabled": False})  # this timer waits for the GPU
        if args.fp32_allreduce:
            config["communication_data_type"] = "fp32"
        if self.accumulates_half_gradients and self._stage >= 2:
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        return config | {
            "train_micro_batch_size_per_gpu": args.batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": 0.0,
            "fp16": {"enabled": self.weight_dtype == torch.float16, "loss_scale": 1.0},
            "bf16": {"enabled": self.weight_dtype == torch.bfloat16},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    @contextmanager
    def _blaming_the_config(self) -> Iterator[None]:
        """Report DeepSpeed's validation errors as faults of the user's JSON file, if there is one."""
        try:
            yield
        except (ValueError, AssertionError) as error:
            if not self.args.deepspeed_config:
                raise
            problem = " ".join(str(error).split("[type=")[0].split())
            raise MastercopyError(f"DeepSpeed refuses {self.args.deepspeed_config}: {problem}") from error


def _replica_sharing_hook(model: Any) -> Callable[..., None]:
    """Return an Adam pre-step hook that makes replicated parameters' gradients equal across tensor-parallel ranks.

    These ranks shard their master weights alike, so each holds the same slices of the same parameters.
    DeepSpeed's gradient norm counts only the first rank's gradients, so all ranks apply those.
    """
    parameters = list(model.parameters())
    replicas.leave_to_optimizer(parameters)
    store = deepspeed_store(model, None, parameters)
    assert store is not None
    by_master: dict[Tensor, list[Tensor]] = {}  # from stage 1 on, one flat master tensor holds many parameters
    for parameter in filter(replicas.is_replica, parameters):
        if (master := store.optimizer_param(parameter)) is not None:
            by_master.setdefault(master, []).append(parameter)

    def share(adam: torch.optim.Optimizer, *_: Any) -> None:
        masters = [master for group in adam.param_groups for master in group["params"] if master.grad is not None]
        pieces = [store.piece(each, master.grad) for master in masters for each in by_master.get(master, [])]
        replicas.share([piece.values for piece in pieces])

    return share
