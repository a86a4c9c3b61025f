"""Gradient accumulation for a user's own training loop, where one step may span several `train_step` calls."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engines.engine import Engine
from engines.recording import Inputs, Recording
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device

Forward = Callable[[Any, Any, Any], tuple[Tensor, Any, Any]]


@dataclass
class _Call:
    forward: Forward
    recording: "Recording | None"
    losses: list[Tensor] = field(default_factory=list)  # one for each finished microbatch


class ScriptStep:
    """One optimizer step of `needed` microbatches, which may come from several calls of `train_step`."""

    def __init__(self, engine: Engine, needed: int) -> None:
        self._engine = engine
        self._needed = needed
        self._calls: list[_Call] = []
        self.mems: Any = None  # the `mems` that the latest forward pass returned

    @property
    def done(self) -> int:
        return sum(len(call.losses) for call in self._calls)

    def run(self, forward: Forward, inputs: Inputs, count: int, records: bool) -> None:
        """Run `count` more microbatches forward and backward. Set `records` to allow a later `run_again`."""
        call = _Call(forward, Recording(inputs) if records else None)
        with call.recording.first() if call.recording else nullcontext(inputs) as inputs:
            self._run(call, inputs, count)

    def run_again(self) -> None:
        """Rerun all of this step's microbatches. The caller must have cleared the gradients."""
        calls, self._calls = self._calls, []
        for call in calls:
            assert call.recording
            self._run(_Call(call.forward, call.recording), call.recording.again(), len(call.losses))

    def _run(self, call: _Call, inputs: Inputs, count: int) -> None:
        data, args, self.mems = inputs
        self._calls.append(call)
        for _ in range(count):
            with self._engine.microbatch(is_last=self.done + 1 == self._needed):
                loss, self.mems, _ = call.forward(data, args, self.mems)
                self._engine.backward(loss / self._needed)
            call.losses.append(loss.detach().float().view(()))

    def losses(self) -> Tensor:
        """Return two mean losses on this rank: over the last `train_step` call, and over the whole step."""
        last, whole = self._calls[-1].losses, [loss for call in self._calls for loss in call.losses]
        return torch.stack([torch.stack(last).mean(), torch.stack(whole).mean()]).to(current_device(), torch.float64)

    def check_same_batches(self, first_loss: float, loss: float) -> None:
        """Raise if a rerun step saw different data than its first try. All ranks must call this with equal losses."""
        if not math.isfinite(first_loss + loss) or math.isclose(first_loss, loss, rel_tol=1e-4):
            return
        # Under tensor parallelism only some ranks hold the data.
        if not ranks.all_sum(any(call.recording and call.recording.holds_data for call in self._calls))[0]:
            raise MastercopyError(
                "train_step cannot repeat a step that overflowed, because forward_step_func fetches other data in "
                "each call. Pass its iterator or its batch as data_iterator, or give --on-overflow skip."
            )
