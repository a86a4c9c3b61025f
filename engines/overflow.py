"""Running a batch again at a lower loss scale, so that an overflow costs time and not an update."""

import math
from collections.abc import Callable

from engines import random_state
from engines.engine import StepResult
from fp16 import DynamicLossScaler, LossScaler


def retry_overflows(step: Callable[[], StepResult], scaler: LossScaler) -> StepResult:
    """Call `step` at ever lower loss scales until its gradients fit. Each try draws the same dropout masks.

    The ranks agree on the loss and on an overflow, so they all try equally often.
    """
    if not isinstance(scaler, DynamicLossScaler):
        return step()
    rewind = random_state.bookmark()
    before = scaler.state_dict()
    result = step()
    while result.skipped and result.loss_scale > scaler.min_scale:
        # The scale plays no part in the forward pass. If that overflowed, one try at the floor shows it.
        lower = result.loss_scale / scaler.scale_factor if math.isfinite(result.loss) else 0
        scaler.cur_scale = max(lower, scaler.min_scale)
        rewind()
        result = step()._replace(retries=result.retries + 1)
    if result.skipped or (result.retries and not math.isfinite(result.loss)):
        # The scale was not the cause, and at its floor later gradients would underflow.
        scaler.load_state_dict(before)
    return result
