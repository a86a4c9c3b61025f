"""An optimizer wrapper that updates fp32 master weights, then copies them into the half-precision model."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp16 import replicas
from fp16.gradients import clip_factor, copy_all, gradient_norm, scale_gradients, set_sum, take_gradients
from fp16.loss_scaler import DynamicLossScaler, LossScaler
from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.live.masters import best_fp32_value, master_of, set_master
from mastercopy.live.wrappers import OptimizerWrapper
from mastercopy.runtime import ranks

_MAX_CLOSURE_RETRIES = 64


class FP16_Optimizer(OptimizerWrapper):
    """An optimizer wrapper that scales the loss, and updates fp32 master copies of the weights.

    Call `backward(loss)` in place of `loss.backward()`. A step whose gradients overflow on any rank is skipped.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float | None = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.loss_scaler = LossScaler(static_loss_scale or 1)
        if dynamic_loss_scale:
            self.loss_scaler = DynamicLossScaler(**(dynamic_loss_args or {}))
        self.overflow = False
        self._norm: float | None = None  # the gradient norm; None until the masters have this step's gradients
        self._pairs: list[tuple[Tensor, Tensor]] = []  # (the model's weight, its master)
        scaled = dynamic_loss_scale or self.loss_scale != 1
        for group in init_optimizer.param_groups:
            replicas.leave_to_optimizer(group["params"])
            for index, weight in enumerate(group["params"]):
                # An fp32 weight needs no master copy, unless loss scaling is on: its gradient must then stay scaled.
                if weight.requires_grad and (scaled or weight.dtype in HALF_DTYPES):
                    group["params"][index] = self._add_master(weight)

    def _add_master(self, weight: Tensor) -> Tensor:
        """Create a weight's fp32 master, move the weight's optimizer state to it, and return it."""
        value, _ = best_fp32_value(weight.detach(), master_of(weight))
        master: Any = (value.clone() if weight.dtype == torch.float32 else value).requires_grad_()
        set_master(weight, master)
        master.model_parallel = getattr(weight, "model_parallel", False)
        if weight in self.optimizer.state:
            self.optimizer.state[master] = self.optimizer.state.pop(weight)
        self._pairs.append((weight, master))
        return master

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.cur_scale = value

    @property
    def weights(self) -> list[Tensor]:
        """Return the model's parameters that have a separate fp32 master copy."""
        return [weight for weight, _ in self._pairs]

    def masters_by_weight(self) -> dict[Tensor, Tensor]:
        return dict(self._pairs)

    def _masters(self) -> list[Tensor]:
        """Return every tensor that the inner optimizer updates: master copies, and fp32 weights that need none."""
        return [master for group in self.param_groups for master in group["params"]]

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self._norm = None
        for weight in self.weights:
            set_sum(weight, None)
        for tensor in (*self.weights, *self._masters()):
            if set_grads_to_None:
                tensor.grad = None
            elif tensor.grad is not None:
                tensor.grad.detach().zero_()

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Backpropagate the scaled loss. To accumulate gradients, pass `update_master_grads=False`."""
        self.loss_scaler.backward(loss.float(), retain_graph)
        self._norm = None
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Copy the unscaled gradients to the masters, and set `overflow` if any rank overflowed."""
        self._unscale_and_clip(max_norm=0)

    def _unscale_and_clip(self, max_norm: float) -> float:
        """Copy the gradients to the masters, and unscale and clip them in one pass. Return the norm before clipping."""
        scaled_norm = float(self.gather_gradients())
        overflows = ranks.all_sum(not math.isfinite(scaled_norm))[0]
        return self.unscale_gradients(math.inf if overflows else scaled_norm, max_norm)

    def gather_gradients(self) -> Tensor:
        """Copy the still-scaled gradients to the master weights, and return their norm without a GPU sync."""
        for (_, master), grad in zip(self._pairs, take_gradients(self.weights), strict=True):
            master.grad = grad
        masters = self._masters()
        norm = gradient_norm(masters)  # before the broadcast below, which would hide another rank's overflow
        replicas.share([each.grad for each in masters if each.grad is not None and replicas.is_replica(each)])
        return norm

    def unscale_gradients(self, scaled_norm: float, max_norm: float) -> float:
        """Unscale and clip the gradients from `gather_gradients`, and return their norm before clipping.

        If any rank overflowed, every rank must pass a non-finite `scaled_norm`.
        """
        norm = scaled_norm / self.loss_scale
        self.overflow = not math.isfinite(norm)
        factor = 1 if self.overflow else clip_factor(norm, max_norm)
        scale_gradients(self._masters(), factor / self.loss_scale)
        self._norm = norm * factor
        return norm

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Clip the masters' gradients. Return their norm before clipping, or -1 on overflow."""
        if self._norm is None and norm_type == 2:
            norm = self._unscale_and_clip(max_norm)
            return -1 if self.overflow else norm
        if self._norm is None:
            self.update_master_grads()
        if self.overflow or self._norm is None:
            return -1
        norm = self._norm if norm_type == 2 else float(gradient_norm(self._masters(), float(norm_type)))
        scale_gradients(self._masters(), clip_factor(norm, max_norm))
        self._norm *= clip_factor(norm, max_norm)
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the master weights and copy them to the model, unless a gradient overflowed. Update the loss scale."""
        result: Any
        if closure is not None:
            result = self.optimizer.step(lambda: self._evaluate(closure))
        else:
            if self._norm is None:
                self.update_master_grads()
            result = None if self.overflow else self.optimizer.step()
        if not self.overflow:
            self._master_params_to_model_params()
        elif self.verbose:
            ranks.log(f"Gradient overflow at loss scale {self.loss_scale:g}: the step is skipped.")
        self.loss_scaler.update_scale(self.overflow)
        self._norm = None
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Call the closure, lowering a dynamic scale and retrying until its gradients do not overflow."""
        self._master_params_to_model_params()
        for _ in range(_MAX_CLOSURE_RETRIES):
            loss = closure()
            if not self.overflow:
                return loss
            self.loss_scaler.update_scale(True)
        raise FloatingPointError("the closure's gradients overflow at every loss scale")

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """Return the masters' gradients, a list for each parameter group, or None on overflow."""
        return None if self.overflow else [[master.grad for master in group["params"]] for group in self.param_groups]

    @torch.no_grad()
    def _master_params_to_model_params(self) -> None:
        copy_all(self.weights, [master for _, master in self._pairs])

    @torch.no_grad()
    def _model_params_to_master_params(self) -> None:
        """Copy direct edits of the weights to their fp32 masters. Unedited values keep their fp32 precision."""
        for weight, master in self._pairs:
            master.copy_(best_fp32_value(weight, master)[0])

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "optimizer_state_dict": self.optimizer.state_dict(),
            "masters": [master.detach() for _, master in self._pairs],
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loss_scaler.load_state_dict(state_dict["loss_scaler"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for (_, master), saved in zip(self._pairs, state_dict["masters"], strict=True):
            master.copy_(saved)
        self._master_params_to_model_params()
