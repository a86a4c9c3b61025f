"""Running a batch again at a lower loss scale, so that an overflow costs time and not an update."""

import math
from collections.abc import Callable

from fp16 import DynamicLossScaler
from training import random_state
from training.engine import Engine, Update


def step_with_retries(engine: Engine, step: Callable[[], float]) -> tuple[float, Update]:
    """Call `step`, which gives the loss, until its gradients fit. Each try draws the same dropout masks.

    The ranks agree on the loss and on an overflow, so they all try equally often.
    """
    scaler = engine.scaler
    if not isinstance(scaler, DynamicLossScaler):
        return step(), engine.last_update
    rewind = random_state.bookmark()
    before = scaler.state_dict()
    retries = 0
    loss = step()
    while engine.last_update.skipped and engine.last_update.loss_scale > scaler.min_scale:
        # The scale plays no part in the forward pass. If that overflowed, one try at the floor shows it.
        lower = engine.last_update.loss_scale / scaler.scale_factor if math.isfinite(loss) else 0
        scaler.cur_scale = max(lower, scaler.min_scale)
        rewind()
        retries += 1
        loss = step()
    if engine.last_update.skipped or (retries and not math.isfinite(loss)):
        # The scale was not the cause, and at its floor later gradients would underflow.
        scaler.load_state_dict(before)
    return loss, engine.last_update._replace(retries=retries)
