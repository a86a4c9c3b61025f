"""Telling the user of flags that have no effect on a run. No flag is ignored in silence."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from arguments.settings import FLAGS, Settings, flag_name, is_read_by
from mastercopy import ranks


def report_no_effect(flags: Sequence[str], reason: str) -> None:
    """Print one notice for `flags`, if there are any. `reason` completes "... has no effect"."""
    if flags:
        ranks.log(f"Notice: {', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}.")


def report_unused_flags(
    program: str, given: Container[str], values: Mapping[str, Any] | None = None, task_flags: Container[str] = FLAGS
) -> None:
    """Report each of the `given` flags whose declaration says that this run does not read it.

    The parser knows only the `program`. Once the model and task are known, a program calls again
    with the `values` of all flags, and with the `task_flags` that its task reads.
    """
    by_reason: dict[str, list[str]] = {}
    for name in FLAGS:
        if reason := _why_unused(name, program, given, values, task_flags):
            by_reason.setdefault(reason, []).append(flag_name(name))
    for reason, flags in by_reason.items():
        report_no_effect(flags, reason)


def _why_unused(
    name: str, program: str, given: Container[str], values: Mapping[str, Any] | None, task_flags: Container[str]
) -> str | None:
    flag = FLAGS[name]
    # A DeepSpeed file can set the hysteresis too.
    is_changed = name == "hysteresis" and values and values["fp16"] and values[name] != Settings.hysteresis
    if name not in given and not is_changed:
        return None
    if not is_read_by(program, name):
        return f"on `{program}`"
    if values is None:
        return None
    if flag.per_task and name not in task_flags:
        return "on this task"
    if flag.needs and not any(values[other] for other in flag.needs):
        return f"without {' or '.join(map(flag_name, flag.needs))}"
    if name == "hysteresis" and values["on_overflow"] == "retry":
        return "without --on-overflow skip"
    if name == "on_overflow" and values[name] == "retry" and values["loss_scale"]:
        return "at a fixed --loss-scale, where a step that overflows is skipped"
    return None
