"""The flags of the 2021 codebase that are refused, or accepted with a notice."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from arguments.no_effect import report_no_effect
from mastercopy.errors import MastercopyError


class LegacyFlag(NamedTuple):
    refused: bool
    reason: str
    nargs: int | str  # how many values the flag takes
    off_at_0: bool = False  # whether 0 is accepted, because it turns the feature off


def _flags(
    refused: bool, reason: str, *switches: str, valued: Sequence[str] = (), off_at_0: Sequence[str] = ()
) -> dict[str, LegacyFlag]:
    names = (*switches, *valued, *off_at_0)
    return {name: LegacyFlag(refused, reason, int(name not in switches), name in off_at_0) for name in names}


_ignored = partial(_flags, False)
_refused = partial(_flags, True)
_MULTI_TASK = "multi-task training is not supported"

LEGACY_FLAGS = {
    **_ignored(
        "corpora are always tokenised once and memory-mapped",
        *("--lazy-loader", "--no-lazy-loader", "--half-lazy-loader", "--pre-tokenize", "--no-pre-tokenize"),
        "--loose-json",
        valued=["--loader-scatter", "--num-workers"],
    ),
    **_ignored("the data position is always restored", "--resume-dataloader"),
    **_ignored("checkpoints always go to <save>/<experiment name>", "--new-save-directory"),
    **_ignored("every engine reads the same checkpoint", "--no-deepspeed-load"),
    **_ignored("gradients are always averaged by PyTorch's DDP or by DeepSpeed", valued=["--DDP-impl"]),
    **_ignored("--checkpoint-activations serves every engine", "--deepspeed-activation-checkpointing"),
    **_ignored("an offloaded optimizer is always PyTorch's Adam", "--cpu_torch_adam"),
    **_ignored("a context that choices share always runs once", "--fast-decode"),
    **_ignored("GLM never read it", "--deep-init", "--fp32-tokentypes"),
    **_refused("Transformer-XL memory is not supported", "--transformer-xl", off_at_0=["--mem-length"]),
    **_refused("encoder-decoder models are not supported", "--encoder-decoder"),
    **_refused("non-autoregressive decoding is not supported", "--nonautoregressive"),
    **_refused("sentinel tokens are not supported", "--sentinel-token"),
    **_refused(
        "masked-LM pretraining is not supported",
        "--masked-lm",
        valued=["--max-preds-per-seq", "--eval-max-preds-per-seq"],
    ),
    **_refused(
        "TFRecords are not read: give text or JSONL files", "--use-tfrecords", valued=["--input-data-sizes-file"]
    ),
    "--multi-task-data": LegacyFlag(True, _MULTI_TASK, "*"),
    **_refused(_MULTI_TASK, valued=["--multi-seq-length", "--multi-batch-size"]),
    **_refused(_MULTI_TASK, off_at_0=["--multi-task-ratio", "--block-lm-ratio"]),
    **_refused("language filtering is not built in: filter the corpus beforehand", "--filter-english"),
    **_refused("use --sample-one-document to keep documents apart", "--reset-position-ids", "--reset-attention-mask"),
    **_refused(
        "a split follows from --split, --shuffle and --seed",
        valued=["--load-splits", "--save-splits", "--save-test-data"],
    ),
    **_refused(
        "a corpus is text or JSONL, read by --text-key and cut by --seq-length",
        "--presplit-sentences",
        valued=["--delim", "--eval-text-key", "--eval-seq-length"],
    ),
    **_refused("padding is never attended to unless --attend-padding asks for it", "--mask-pad-token"),
    **_refused("launch with torchrun or the deepspeed launcher", "--deepspeed_mpi"),
    **_refused("evaluate the starting weights with --epochs 0", "--start-validation"),
    **_refused(
        "this experiment of the 2021 codebase is not supported",
        *("--random-position", "--switch-linear", "--adapet"),
        off_at_0=["--context-mask-ratio", "--segment-length"],
    ),
}


def answer_legacy_flags(given: Mapping[str, Sequence[str]]) -> None:
    """Raise if a `given` 2021 flag is unsupported. Otherwise log that each has no effect."""
    for name, values in given.items():
        flag = LEGACY_FLAGS[name]
        if flag.refused and not (flag.off_at_0 and not values[0].strip("0.")):
            raise MastercopyError(f"{name} is refused: {flag.reason}.")
    for name in given:
        report_no_effect([name], f"here: {LEGACY_FLAGS[name].reason}")
