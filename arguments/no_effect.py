"""Notices for flags that have no effect on a run, so that no flag is silently ignored."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from arguments.facts import Fact
from arguments.settings import FLAGS, Resolved, Rule, Settings, flag_name, is_read_by
from mastercopy.runtime import ranks


def report_no_effect(flags: Sequence[str], reason: str) -> None:
    """Log one notice for `flags`, if there are any. `reason` completes "... has no effect"."""
    if flags:
        ranks.log(f"Notice: {', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}.")


def report_lack(args: Settings, fact: Fact, detail: object = "", but_for: Container[str] = ()) -> None:
    """Report that the user's flags that depend on `fact` have no effect. Call this when `fact` is false."""
    names = [name for name, flag in FLAGS.items() if fact in flag.when and name in args.explicit]
    report_no_effect([flag_name(name) for name in names if name not in but_for], fact.value.format(detail))


def report_unused_flags(
    program: str, given: Container[str], values: Mapping[str, Any] | None = None, task_flags: Container[str] = FLAGS
) -> None:
    """Log a notice for each `given` flag that has no effect on this run, with the first reason that applies.

    The parser knows only the `program`. Once the model and task are known, a program calls again
    with the `values` of all flags, and with the `task_flags` that its task reads.
    """
    run = Resolved(program=program, task_flags=task_flags, **values) if values else None
    # A DeepSpeed file can set the hysteresis too.
    from_file = ["hysteresis"] if run and run.fp16 and run.hysteresis != Settings.hysteresis else []
    by_reason: dict[str, list[str]] = {}
    for name in (name for name in FLAGS if name in given or name in from_file):
        reason = f"on `{program}`" if not is_read_by(program, name) else run and _why_unused(name, run)
        if reason:
            by_reason.setdefault(reason, []).append(flag_name(name))
    for reason, flags in by_reason.items():
        report_no_effect(flags, reason)


def _why_unused(name: str, run: Resolved) -> str | None:
    conditions = FLAGS[name].when
    if Fact.TASK_READS_IT in conditions and name not in run.task_flags:
        return Fact.TASK_READS_IT.value
    rules = (each for each in conditions if isinstance(each, Rule))
    return next((rule.otherwise.format(run=run) for rule in rules if not rule.holds(run)), None)
