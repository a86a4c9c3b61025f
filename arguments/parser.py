"""Parsing a command line into settings."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any, get_origin
from typing import get_args as type_arguments

from arguments.checks import check, check_complete, refuse_urls
from arguments.config_file import SWITCH_VALUES, keyword_words, split_config
from arguments.deepspeed_config import with_deepspeed_config
from arguments.legacy import LEGACY_FLAGS, answer_legacy_flags
from arguments.no_effect import report_no_effect, report_unused_flags
from arguments.settings import (
    DEFAULT_SAVE,
    FINETUNE,
    FLAGS,
    GROUPS,
    PREDICT,
    PRETRAIN,
    SWITCHES,
    TRAINING,
    Settings,
    as_text_keys,
    flag_name,
    is_read_by,
)
from data_utils.readers.row import plain
from mastercopy.errors import MastercopyError, Parser, did_you_mean
from mastercopy.runs.tags import TAG_NAME
from mastercopy.runtime import ranks

_SWITCHES = {flag_name(name): name for name in SWITCHES}
_PREDICT_HELP = ("task", "cloze_eval", "pattern_id", "text_key", "columns", "batch_size", "fp16", "bf16")
_CLOSE = 0.8  # how alike a suggested flag must be, from 0 to 1


def _describe_value(field: Field[Any]) -> dict[str, Any]:
    if field.type is bool:
        return {"action": "store_true"}
    if get_origin(field.type) is tuple:
        return {"nargs": "*" if field.name.endswith("_data") else "+", "metavar": "X"}
    kind = (type_arguments(field.type) or [field.type])[0]
    if choices := FLAGS[field.name].choices:
        return {"type": kind, "choices": choices}
    return {"type": kind, "metavar": "X" if kind is str else "N"}


def flag_parser(program: str, show_all: bool = False) -> Parser:
    """Return a parser of all flags, whose help shows those of `program`."""
    name = f"mastercopy {program}" if program else None
    parser = Parser(name, usage="%(prog)s [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("--help-all", action="help", help="show every flag")
    parser.add_argument("--config", metavar="FILE", help="flags in a YAML or JSON file; the command line wins")
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for field in fields(group):
            flag = FLAGS[field.name]
            text = f"{flag.help} (default {field.default})" if field.default else flag.help
            is_common = field.name in _PREDICT_HELP if program == PREDICT else flag.common
            if not (is_read_by(program, field.name) and (show_all or is_common)):
                text = argparse.SUPPRESS
            names = flag.names or [flag_name(field.name)]
            section.add_argument(*names, dest=field.name, help=text, **_describe_value(field))
    for option, legacy in LEGACY_FLAGS.items():
        takes: dict[str, Any] = {"nargs": legacy.nargs} if legacy.nargs else {"action": "store_const", "const": []}
        parser.add_argument(option, dest=option, help=argparse.SUPPRESS, **takes)
    return parser


def parse(program: str, argv: Sequence[str] | None = None) -> Settings:
    """Parse and check a command line. `program` is a command such as PRETRAIN, or "" for a user's own script."""
    argv = sys.argv[1:] if argv is None else argv
    return settings_of(program, read_flags(program, flag_parser(program, "--help-all" in argv), argv))


def keyword_flags(program: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Parse keyword arguments as flags. Unlike on the command line, names may not be abbreviated."""
    for name in keywords:
        if name not in (*FLAGS, "config") and f"--{name.replace('_', '-')}" not in LEGACY_FLAGS:
            hint = did_you_mean(name, (each for each in FLAGS if is_read_by(program, each)), _CLOSE)
            raise MastercopyError(f"{name} is not a flag.{hint or f' See `mastercopy {program} --help-all`.'}")
    return read_flags(program, flag_parser(program), keyword_words(keywords))


def read_flags(program: str, parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    """Parse the flags. The command line overrides `--config` files."""
    entries, rest = split_config(argv)
    if not entries:
        return _values(program, parser, rest)
    of_files = flag_parser(program)
    of_files.allow_abbrev = False
    given: dict[str, Any] = {}
    for where, words in entries:
        try:
            given |= _values(program, of_files, words)
        except MastercopyError as error:
            raise MastercopyError(f"{where}: {error}") from error
    typed = _values(program, parser, rest)
    if program == FINETUNE and "epochs" in typed:
        given.pop("train_iters", None)
    has_own_schedule = program != FINETUNE and "lr_decay_iters" in given and "lr_decay_iters" not in typed
    if has_own_schedule and typed.get("train_iters", math.inf) < given.get("train_iters", 0):
        given["planned_iters"] = given["train_iters"]
    return given | typed


def _values(program: str, parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    """Parse flags. A switch may be written with a value, as in `--fp16=false`."""
    words = []
    turned_off = {}
    for word in argv:
        flag, has_value, value = word.partition("=")
        if flag not in _SWITCHES:
            words.append(word)
        elif has_value and plain(value) not in SWITCH_VALUES:
            raise MastercopyError(f"{flag} is a switch: its value is true or false, and not {value!r}.")
        else:
            words.append(flag)
            turned_off[_SWITCHES[flag]] = bool(has_value) and not SWITCH_VALUES[plain(value)]
    parsed, unknown = parser.parse_known_args(words)
    if unknown and plain(unknown[0]) in ("true", "false"):
        raise MastercopyError(f"{unknown[0]} is not a flag. A switch takes its value after =, as in --fp16=false.")
    if unknown:
        raise MastercopyError(f"{unknown[0]} is not a flag.{_suggestion(unknown[0], program) or ' See --help-all.'}")
    return with_tuples(vars(parsed)) | {name: False for name, is_off in turned_off.items() if is_off}


def _suggestion(typed: str, program: str) -> str:
    """Suggest a similar flag for a mistyped one, if any is close. Leading hyphens are ignored."""
    known = ["config", *(flag_name(name)[2:] for name in FLAGS if is_read_by(program, name))]
    spelt = typed.partition("=")[0].lstrip("-").replace("_", "-").lower()
    return did_you_mean(spelt, known, _CLOSE, prefix="--") if typed.startswith("-") else ""


def settings_of(program: str, values: Mapping[str, Any]) -> Settings:
    """Build validated `Settings` from the flag `values` that the user gave."""
    answer_legacy_flags({name: values[name] for name in LEGACY_FLAGS if name in values})
    given = {name: value for name, value in values.items() if name in FLAGS and value is not False}
    report_unused_flags(program, given)
    given = {name: value for name, value in given.items() if is_read_by(program, name)}
    decided = frozenset(name for name in values if name in FLAGS and is_read_by(program, name))
    settings = Settings(program=program, explicit=frozenset(given), decided=decided, **given)
    refuse_urls(settings)
    settings = _with_save_folder(with_deepspeed_config(_with_one_length(settings)))
    check(settings)
    if settings.may_continue or (program == FINETUNE and settings.load_pretrained and settings.epochs == 0):
        return settings
    check_complete(settings)
    return with_accumulation(settings)


def _with_one_length(args: Settings) -> Settings:
    """Let `--train-iters` replace a finetuning command's `--epochs`, unless either is 0."""
    if args.program != FINETUNE or "train_iters" not in args.explicit:
        return args
    if args.epochs == 0 or (args.epochs and not args.train_iters):  # 0 is the 2021 code's way to leave it out
        report_no_effect(["--train-iters"], f"with --epochs {args.epochs}")
        return replace(args, train_iters=0)
    report_no_effect(["--epochs"] if args.epochs else [], "beside --train-iters")
    epochs = None if args.train_iters else 0
    return replace(args, epochs=epochs, explicit=args.explicit - {"epochs"}, decided=args.decided | {"epochs"})


def _with_save_folder(args: Settings) -> Settings:
    """Fill in the default --save for a training command, and keep a new run from replacing its starting model."""
    if args.no_save:
        return replace(args, save=None)
    if args.program not in TRAINING:
        return args
    placed = replace(args, save=DEFAULT_SAVE) if args.save is None else args
    source = starting_run(placed) if args.epochs != 0 else None
    name = args.experiment_name
    if source and source.partition("-")[0] == name and args.decided.isdisjoint(("save", "experiment_name")):
        return replace(placed, experiment_name=f"{source}-{'continued' if args.program == PRETRAIN else 'finetuned'}")
    starts_afresh_unasked = (args.save is None or args.resume_if_same) and not (args.overwrite or args.resume)
    if source == name and starts_afresh_unasked:
        problem = f"this run would move aside {placed.save}/{source}, the model that it starts from"
        raise MastercopyError(f"{problem}. Change --experiment-name, or add --overwrite.")
    return placed


def starting_run(args: Settings) -> str | None:
    """Return the run name of the starting model if it lies inside `--save`, or else None."""
    if not (args.save and args.starting_model):
        return None
    path, save = Path(args.starting_model).resolve(), Path(args.save).resolve()
    folder = path.parent if TAG_NAME.fullmatch(path.name) else path
    return folder.relative_to(save).as_posix() if folder.is_relative_to(save) else None


def with_values(args: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a copy of the settings with `values` applied, without marking them as given by the user."""
    return replace(args, **values)


def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def get_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse a script's command line into a namespace that the script may change in place."""
    settings = parse("", argv)
    values = vars(settings) | {"text_key": next(iter(settings.text_key), None)}
    return argparse.Namespace(**values, iteration=0, rank=ranks.rank(), world_size=ranks.launched_size())


def as_settings(args: Settings | argparse.Namespace) -> Settings:
    """Freeze a script's namespace into settings. A value that is not the default counts as given."""
    if isinstance(args, Settings):
        return args
    values = with_tuples({f.name: getattr(args, f.name) for f in fields(Settings) if hasattr(args, f.name)})
    values["text_key"] = tuple(as_text_keys(values.get("text_key")))
    changed = {name for name in FLAGS.keys() & values.keys() if values[name] != getattr(Settings, name)}
    values["explicit"] = frozenset(values.get("explicit", ())) | changed
    values["deepspeed"] = values.get("deepspeed", False) or values.get("zero_stage") is not None
    return Settings(**values)


def with_accumulation(args: Settings) -> Settings:
    """Derive the accumulation steps from `--global-batch-size`, if unset: the fewest that respect `--batch-size`."""
    total = args.global_batch_size
    if total is None:
        return args
    data_parallel_size = max(1, ranks.launched_size() // args.model_parallel_size)
    per_rank = math.ceil(total / data_parallel_size)
    is_given = args.is_set("gradient_accumulation_steps") and not args.is_rank_invariant
    if {"global_batch_size", "gradient_accumulation_steps"} & args.inherited:  # the rank count may have changed
        is_given &= args.gradient_accumulation_steps <= per_rank <= args.gradient_accumulation_steps * args.batch_size
    steps = args.gradient_accumulation_steps if is_given else math.ceil(per_rank / args.batch_size)
    if steps * args.batch_size < per_rank:
        raise MastercopyError(
            f"--global-batch-size {total} does not fit {data_parallel_size} data-parallel rank(s) with --batch-size "
            f"{args.batch_size} and --gradient-accumulation-steps {steps}. Leave the accumulation out."
        )
    if args.program:  # mastercopy's commands can split a batch unevenly
        return replace(args, gradient_accumulation_steps=steps)
    # A user's script reads `batch_size`, and takes that many samples in every microbatch.
    while per_rank % steps and not is_given:
        steps += 1
    if total % (data_parallel_size * steps):
        raise MastercopyError(
            f"--global-batch-size {total} does not divide over {data_parallel_size} data-parallel rank(s) "
            f"with {steps} microbatch(es) each. Choose a multiple of {data_parallel_size * steps}."
        )
    return replace(args, gradient_accumulation_steps=steps, batch_size=per_rank // steps)
