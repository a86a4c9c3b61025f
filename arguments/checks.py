"""Refusing settings that cannot work, before anything is built."""

import io
import re
from collections.abc import Iterator
from datetime import date
from pathlib import PurePath

from arguments.settings import FINETUNE, FLAGS, GENERATE, MUON, PRETRAIN, RUNS_TASK, Settings, flag_name
from data_utils.blend import parse_blend
from mastercopy.errors import MastercopyError, refuse_url
from mastercopy.runtime import ranks
from mastercopy.storage.location import as_location

_PATHS = (
    *("experiment_name", "summary_dir", "cache_dir", "deepspeed_config"),
    *("task", "data_dir", "train_data", "data_path", "valid_data", "test_data", "input_file"),
    *("tokenizer_path", "tokenizer_model_type", "chat_template"),
)


def refuse_urls(args: Settings) -> None:
    """Raise if a flag that needs a local path was given a URL, or if a checkpoint URL is invalid."""
    for name in ("save", "load", "load_pretrained"):
        as_location(getattr(args, name) or "", flag_name(name))
    for name in _PATHS:
        value = getattr(args, name)
        for path in value if isinstance(value, tuple) else [value]:
            refuse_url(path, flag_name(name))


def check(args: Settings) -> None:
    """Raise an error for the first value that is out of range, or in conflict with another."""
    for problem in _problems(args):
        raise MastercopyError(problem)


def check_complete(args: Settings, has_inherited: bool = False) -> None:
    """Raise for the first required flag that is missing. A continued run calls this after inheriting its flags."""
    if args.continuous_prompt and args.program and not args.cloze_eval:
        raise MastercopyError("--continuous-prompt puts its vectors into a cloze pattern. Add --cloze-eval.")
    if args.program == GENERATE and not (args.load_pretrained or args.load):
        raise MastercopyError("--load-pretrained is missing. Give a checkpoint or a Hugging Face model.")
    if args.program == FINETUNE and args.train_data and not args.task:
        remedy = "For a table, add --task classify, regress or multilabel. For conversations, add --task chat"
        raise MastercopyError(f"--task is missing. {remedy}.")
    if args.program == PRETRAIN and not (args.train_data or args.data_path):
        raise MastercopyError("--train-data is missing. Give a file, a folder or a pattern.")
    if args.program == PRETRAIN and not args.is_set("train_iters"):
        raise MastercopyError("--train-iters is missing. Give the number of iterations to train.")
    may_inherit_objective = args.program == PRETRAIN and args.load_pretrained and not has_inherited
    if args.bert_prob + args.gap_sentence_prob > 1 + 1e-9 and not may_inherit_objective:
        raise MastercopyError("--bert-prob and --gap-sentence-prob add up to more than 1. Lower one.")


def _problems(args: Settings) -> Iterator[str]:
    for name, flag in FLAGS.items():
        value = getattr(args, name)
        if flag.range and value is not None and not flag.range.holds(value):
            yield f"{flag_name(name)} must be {flag.range.description}, not {value}."
    for name in ("save", "load", "load_pretrained", "data_dir", "experiment_name", "input_file", "chat_template"):
        if getattr(args, name) == "":
            yield f"{flag_name(name)} is empty. Is a shell variable unset?"
    try:
        io.TextIOWrapper(io.BytesIO(), args.data_encoding)
    except (LookupError, ValueError):
        yield f"--data-encoding {args.data_encoding!r} is not a known encoding. Try cp1252, gb18030 or shift_jis."
    try:
        date.fromisoformat(args.chat_date or "2000-01-01")
    except ValueError:
        yield f"--chat-date {args.chat_date} is not a date. Write it as 2026-01-31."
    name_parts = PurePath(args.experiment_name)
    if name_parts.is_absolute() or ".." in name_parts.parts:
        yield "--experiment-name must stay inside the save folder: put the path in --save."
    if args.fp16 and args.bf16:
        yield "--fp16 and --bf16 exclude each other. Choose one."
    for name in ("resume", "exit_interval"):
        if getattr(args, name) and not args.save:
            yield f"{flag_name(name)} needs checkpoints. {'Drop --no-save' if args.no_save else 'Give --save'}."
    if args.resume and args.no_save_optim and not args.no_load_optim:
        yield "--resume needs the state that --no-save-optim leaves out. Drop one, or add --no-load-optim."
    if args.compile and (args.pretrained_bert or args.zero_stage == 3):
        yield "--compile does not go with --pretrained-bert or ZeRO stage 3. Drop one."
    for name in ("compile", "tf32"):
        if getattr(args, name) and args.reference_kernels:
            yield f"{flag_name(name)} would replace the kernels that --reference-kernels asks for. Drop one."
    if args.fsdp and (args.deepspeed or args.zero_stage is not None):
        yield "--fsdp and DeepSpeed (--deepspeed, --zero-stage) are two engines. Choose one."
    if args.optimizer == MUON and (args.deepspeed or args.zero_stage is not None):
        yield "--optimizer muon needs whole matrices, which DeepSpeed cuts up. Shard with --fsdp instead."
    if args.fsdp and args.model_parallel_size > 1:
        yield "--fsdp does not go with --model-parallel-size. Drop one, or use --zero-stage in place of --fsdp."
    if args.fsdp and ranks.launched_size() % (args.fsdp_shard_size or 1):
        problem = f"--fsdp-shard-size {args.fsdp_shard_size} does not divide the number of processes"
        yield f"{problem}, {ranks.launched_size()}. Launch a multiple of it, or leave it out to shard over all."
    if args.cpu_optimizer and not args.zero_stage:
        yield "offloading the optimizer (--cpu-optimizer) needs --zero-stage 1, 2 or 3."
    if args.prompt is not None and args.input_file:
        yield "--prompt and --input-file exclude each other. Choose one."
    if len(args.text_key) > (2 if args.program in RUNS_TASK else 1):
        most = "one column, or two for a pair of texts" if args.program in RUNS_TASK else "one field"
        yield f"--text-key takes {most}, and not {len(args.text_key)}. Put quotation marks around a name with spaces."
    if args.program == PRETRAIN:
        split_shares(args.split)
        for name in ("train_data", "data_path", "valid_data", "test_data"):
            for path in parse_blend(getattr(args, name), flag_name(name)) or ():
                refuse_url(path, flag_name(name))
        if args.train_data and args.data_path:
            yield "--train-data and --data-path both name the training corpus. Choose one."


def split_shares(split: str) -> list[float]:
    """Parse `--split` into the shares of training, validation and test.

    If fewer than three shares are given and they sum to less than 1, the next split gets the remainder.
    """
    parts = re.split("[,/]", split.replace(" ", ""))
    if len(parts) > 3 or not all(re.fullmatch(r"[0-9]*\.?[0-9]+", part) for part in parts) or not float(parts[0]):
        raise MastercopyError(f"--split {split} is not up to three shares, the first above 0. Write it as 949,50,1.")
    shares = [float(part) for part in parts]
    if len(shares) < 3 and sum(shares) < 1:
        shares.append(1 - sum(shares))
    return [*shares, 0.0, 0.0][:3]
