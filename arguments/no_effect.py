"""Flags that have no effect on a run, and those of the 2021 codebase that are refused. None is ignored in silence."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from arguments.settings import FINETUNE, FLAGS, GENERATE, PRETRAIN, Settings, flag_name, is_read_by
from mastercopy.runtime import ranks

_DYNAMIC_SCALE = "initial_loss_scale loss_scale_window min_scale hysteresis"
_NOT_LOADED = "no_load_optim no_load_rng no_load_lr_scheduler"
_LONG_SPANS = "gpt_infill_prob gpt_min_ratio"
_FOR_STEPS = (
    "lr warmup lr_decay_style lr_decay_ratio lr_decay_fraction lr_decay_iters weight_decay clip_grad optimizer "
    "adam_beta1 adam_beta2 adam_eps hidden_dropout attention_dropout lora_dropout log_interval exit_interval "
    "save_minutes "
    f"checkpoint_activations checkpoint_num_layers fp32_allreduce on_overflow {_DYNAMIC_SCALE}"
)
_FOR_TRAINING = (
    f"{_FOR_STEPS} global_batch_size gradient_accumulation_steps loss_scale loss_func label_smoothing output_dropout "
    "freeze_transformer tune_prefix_layers eval_epoch no_validation validation_metric "
    f"finetune save_epoch keep_last async_save no_save_optim no_save_rng {_NOT_LOADED}"
)


def report_no_effect(flags: Sequence[str], reason: str) -> None:
    """Print one notice for `flags`, if there are any. `reason` completes "... has no effect"."""
    if flags:
        ranks.log(f"Notice: {', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}.")


def report_if_given(args: Settings, names: Sequence[str], reason: str) -> None:
    """Print one notice for those of the fields `names` that the user gave."""
    report_no_effect([flag_name(name) for name in names if name in args.explicit], reason)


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
    if values["no_save"] and "save" in (name, *flag.needs):
        return "with --no-save"
    if flag.needs and not any(values[other] for other in flag.needs):
        return f"without {' or '.join(map(flag_name, flag.needs))}"
    moot = _moot_flags(program, SimpleNamespace(**values), task_flags)
    return next((reason for names, reason in moot if name in names.split()), None)


def _moot_flags(program: str, run: SimpleNamespace, task_flags: Container[str]) -> Iterator[tuple[str, str]]:
    """Yield the fields that the values of others leave without effect, and why. The first reason is reported."""
    if program == FINETUNE and not run.epochs:
        yield _FOR_TRAINING, "where nothing is trained"
        if not (run.load or run.resume):
            yield "save no_save", "where nothing is trained"
        if run.eval_batch_size:
            yield "batch_size", "beside --eval-batch-size, where nothing is trained"
    if program == FINETUNE and run.epochs:
        yield "trust_head", "on a run that trains the head"
    if program == PRETRAIN and not run.train_iters:
        yield f"{_FOR_STEPS} eval_interval save_interval", "where nothing is trained"
    if run.no_validation:
        yield "eval_epoch validation_metric", "with --no-validation"
    if run.eval_epoch > (run.epochs or 0):
        yield "validation_metric", "on a run that ends before its first validation"
    if run.eval_valid:
        yield "test_data", "with --eval-valid"

    if run.lr_decay_style != "wsd":
        yield "lr_decay_fraction", "without --lr-decay-style wsd"
    if run.lr_decay_style == "constant":
        yield "lr_decay_ratio", "with --lr-decay-style constant"
        if not run.warmup:
            yield "lr_decay_iters", "with --lr-decay-style constant and --warmup 0"
    if run.lora_rank:
        yield "freeze_transformer", "with LoRA, which freezes the model already"
    if run.loss_scale:
        yield _DYNAMIC_SCALE, "at a fixed --loss-scale"
        yield "on_overflow", "at a fixed --loss-scale, where a step that overflows is skipped"
    if run.on_overflow == "retry":
        yield "hysteresis", "without --on-overflow skip"
    if ranks.launched_size() == run.model_parallel_size and not run.deepspeed:
        yield "fp32_allreduce", "with one data-parallel rank"
    if run.block_lm:
        yield "document_end", "on a GLM, which always reads the corpus's own documents"
    if run.select_topk:
        yield "temperature top_k top_p", "with --select-topk"
    if run.resume or run.load:
        yield "overwrite", "with --resume or --load"
    if run.finetune and not run.resume:
        yield _NOT_LOADED, "with --finetune, which takes only the weights"

    if run.single_span_prob == 1:
        others = f"bert_prob gap_sentence_prob gap_sentence_ratio {_LONG_SPANS} short_seq_prob no_shuffle_block"
        yield others, "with --single-span-prob 1"
    if not run.gap_sentence_prob:
        yield "gap_sentence_ratio", "without --gap-sentence-prob"
    if run.bert_prob + run.gap_sentence_prob >= 1:
        yield _LONG_SPANS, "where --bert-prob and --gap-sentence-prob leave no step to a long span"
    if not (run.bert_prob or run.single_span_prob):
        yield "avg_block_length", "where no step masks short spans"
    if not (run.bert_prob or run.gap_sentence_prob):
        yield "no_shuffle_block", "where no step masks several spans"

    is_chinese = run.tokenizer_type == "ChineseSPTokenizer"
    if not is_chinese:
        yield "tokenizer_path", f"with {run.tokenizer_type}"
    if not (is_chinese or run.task_mask):
        yield "fix_command_token", f"with {run.tokenizer_type} and no --task-mask"
    if (is_chinese or run.tokenizer_type == "ByteTokenizer") and not run.pretrained_bert:
        yield "tokenizer_model_type", f"with {run.tokenizer_type}"

    if not run.block_lm:
        yield "multi_token", "without --block-lm"
    if program == GENERATE and not run.input_file:
        yield "batch_size data_encoding", "without --input-file"
    # A choice task has no beams, and applies the penalty to its label words.
    if "num_beams" in task_flags and run.num_beams == 1:
        yield "length_penalty", "without --num-beams"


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
