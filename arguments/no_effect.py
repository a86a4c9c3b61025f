"""Flags that have no effect on a run, and those of the 2021 codebase that are refused. None is ignored in silence."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
    if name == "lr_decay_fraction" and values["lr_decay_style"] != "wsd":
        return "without --lr-decay-style wsd"
    if name == "hysteresis" and values["on_overflow"] == "retry":
        return "without --on-overflow skip"
    if name == "on_overflow" and values[name] == "retry" and values["loss_scale"]:
        return "at a fixed --loss-scale, where a step that overflows is skipped"
    return None


class LegacyFlag(NamedTuple):
    """A 2021 flag that is refused, or accepted and ignored, for `reason`."""

    refused: bool
    reason: str
    nargs: int | str  # values it takes
    harmless: str | None  # the value that leaves the feature off


def _flags(refused: bool, reason: str, names: str) -> dict[str, LegacyFlag]:
    """Parse a list of flags: `a` is a switch, `a=` takes a value, `a=*` several, and `a=0` accepts only 0."""
    table = {}
    for entry in names.split():
        name, takes_value, value = entry.partition("=")
        nargs: int | str = "*" if value == "*" else len(takes_value)
        table[f"--{name}"] = LegacyFlag(refused, reason, nargs, value if value not in ("", "*") else None)
    return table


_ignored = partial(_flags, False)
_refused = partial(_flags, True)

LEGACY_FLAGS = {
    **_ignored(
        "corpora are always tokenised once and memory-mapped",
        "lazy-loader no-lazy-loader half-lazy-loader pre-tokenize no-pre-tokenize "
        "loader-scatter= num-workers= loose-json",
    ),
    **_ignored("the data position is always restored", "resume-dataloader"),
    **_ignored("checkpoints always go to <save>/<experiment name>", "new-save-directory"),
    **_ignored("every engine reads the same checkpoint", "no-deepspeed-load"),
    **_ignored("gradients are always averaged by PyTorch's DDP or by DeepSpeed", "DDP-impl="),
    **_ignored("--checkpoint-activations serves every engine", "deepspeed-activation-checkpointing"),
    **_ignored("an offloaded optimizer is always PyTorch's Adam", "cpu_torch_adam"),
    **_ignored("a context that choices share always runs once", "fast-decode"),
    **_ignored("GLM never read it", "deep-init fp32-tokentypes"),
    **_refused("Transformer-XL memory is not supported", "transformer-xl mem-length=0"),
    **_refused("encoder-decoder models are not supported", "encoder-decoder"),
    **_refused("non-autoregressive decoding is not supported", "nonautoregressive"),
    **_refused("sentinel tokens are not supported", "sentinel-token"),
    **_refused("masked-LM pretraining is not supported", "masked-lm max-preds-per-seq= eval-max-preds-per-seq="),
    **_refused("TFRecords are not read: give text or JSONL files", "use-tfrecords input-data-sizes-file="),
    **_refused(
        "multi-task training is not supported",
        "multi-task-data=* multi-task-ratio=0 multi-seq-length= multi-batch-size= block-lm-ratio=0",
    ),
    **_refused("language filtering is not built in: filter the corpus beforehand", "filter-english"),
    **_refused("use --sample-one-document to keep documents apart", "reset-position-ids reset-attention-mask"),
    **_refused("a split follows from --split, --shuffle and --seed", "load-splits= save-splits= save-test-data="),
    **_refused(
        "a corpus is text or JSONL, read by --text-key and cut by --seq-length",
        "delim= eval-text-key= presplit-sentences eval-seq-length=",
    ),
    **_refused("padding is never attended to unless --attend-padding asks for it", "mask-pad-token"),
    **_refused("launch with torchrun or the deepspeed launcher", "deepspeed_mpi"),
    **_refused("evaluate the starting weights with --epochs 0", "start-validation"),
    **_refused(
        "this experiment of the 2021 codebase is not supported",
        "context-mask-ratio=0 random-position switch-linear segment-length=0 adapet",
    ),
}
