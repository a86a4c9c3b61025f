"""From a command line to settings."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn, get_origin
from typing import get_args as type_arguments

from arguments.batch import with_accumulation
from arguments.checks import check, refuse_urls
from arguments.deepspeed_config import with_deepspeed_config
from arguments.settings import FLAGS, GROUPS, Settings, flag_name
from arguments.unused import UNUSED
from mastercopy import ranks
from mastercopy.errors import MastercopyError, did_you_mean

_DEFAULTS = Settings()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MastercopyError(f"{message.removeprefix('argument ')}.")


def _is_read_by(program: str, name: str) -> bool:
    group = next(group for group in GROUPS if name in group.__dataclass_fields__)
    return not program or program in (FLAGS[name].only or group.programs)


def _describe_value(field: Field[Any]) -> dict[str, Any]:
    if field.type is bool:
        return {"action": "store_true"}
    if get_origin(field.type) is tuple:
        return {"nargs": "*" if field.name.endswith("_data") else "+", "metavar": "X"}
    kind, choices = (type_arguments(field.type) or [field.type])[0], FLAGS[field.name].choices
    return {"type": kind, "choices": choices, "metavar": None if choices else "X" if kind is str else "N"}


def _parser(program: str, show_all: bool) -> _Parser:
    parser = _Parser(f"mastercopy {program}", usage="%(prog)s [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("--help-all", action="help", help="show every flag")
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for field in fields(group):
            described, default = FLAGS[field.name], field.default
            text = described.help + (f" (default {default})" if default and default is not True else "")
            shown = _is_read_by(program, field.name) and (show_all or described.common)
            names = described.names or [flag_name(field.name)]
            section.add_argument(
                *names, dest=field.name, help=text if shown else argparse.SUPPRESS, **_describe_value(field)
            )
    for name, unused in UNUSED.items():
        takes: dict[str, Any] = {"nargs": unused.nargs} if unused.nargs else {"action": "store_const", "const": []}
        parser.add_argument(name, dest=name, help=argparse.SUPPRESS, **takes)
    return parser


def parse(program: str, argv: Sequence[str] | None = None) -> Settings:
    """`program` is PRETRAIN, FINETUNE or GENERATE, or "" for a user's own script."""
    argv = sys.argv[1:] if argv is None else argv
    parsed, unknown = _parser(program, "--help-all" in argv).parse_known_args(argv)
    if unknown:
        suggestion = did_you_mean(unknown[0].partition("=")[0], map(flag_name, FLAGS))
        raise MastercopyError(f"{unknown[0]} is not a flag.{suggestion or ' See --help-all.'}")
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in vars(parsed).items()
    }
    _answer_unused({name: given.pop(name) for name in UNUSED if name in given})
    if idle := [name for name in given if not _is_read_by(program, name)]:
        ranks.log(f"Notice: no effect on `{program}`: {', '.join(map(flag_name, idle))}.")
    given = {name: value for name, value in given.items() if name not in idle}
    settings = Settings(program=program, explicit=frozenset(given), **given)
    refuse_urls(settings)
    settings = with_deepspeed_config(settings)
    check(settings)
    fixes_passes = "gradient_accumulation_steps" in given or settings.gradient_accumulation_steps > 1
    return with_accumulation(settings, fixes_passes)


def _answer_unused(given: dict[str, tuple[str, ...]]) -> None:
    for name, values in given.items():
        unused = UNUSED[name]
        asks_for_nothing = unused.harmless is not None and values[0].strip("0.") == unused.harmless.strip("0.")
        if unused.refused and not asks_for_nothing:
            raise MastercopyError(f"{name} is refused: {unused.reason}.")
    for name in given:
        ranks.log(f"Notice: {name} has no effect: {UNUSED[name].reason}.")


def note_idle_flags(args: Settings) -> None:
    """Name the given flags that need another to be on. Call once the checkpoint has had its say."""
    idle: dict[str, list[str]] = {}
    for name, described in FLAGS.items():
        if name in args.explicit and described.needs and not any(getattr(args, other) for other in described.needs):
            idle.setdefault(" or ".join(map(flag_name, described.needs)), []).append(flag_name(name))
    for needed, names in idle.items():
        ranks.log(f"Notice: no effect without {needed}: {', '.join(names)}.")
    gave_hysteresis = "hysteresis" in args.explicit or args.hysteresis != _DEFAULTS.hysteresis
    if args.fp16 and args.loss_scale and "on_overflow" in args.explicit and args.on_overflow == "retry":
        ranks.log("Notice: --on-overflow retry has no effect at a fixed --loss-scale: such a step is skipped.")
    elif args.fp16 and gave_hysteresis and args.on_overflow == "retry":
        ranks.log("Notice: no effect without --on-overflow skip: --hysteresis.")


def get_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """The settings as an object that a script of its own may change in place."""
    settings = parse("", argv)
    if "on_overflow" in settings.explicit and settings.on_overflow == "retry":
        ranks.log("Notice: --on-overflow retry has no effect in a script: `train_step` skips a step that overflows.")
    return argparse.Namespace(**vars(settings), iteration=0, rank=ranks.rank(), world_size=ranks.launched_size())


def as_settings(args: Settings | argparse.Namespace) -> Settings:
    if isinstance(args, Settings):
        return args
    values = {each.name: getattr(args, each.name) for each in fields(Settings) if hasattr(args, each.name)}
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    changed = {name for name in FLAGS.keys() & values.keys() if values[name] != getattr(_DEFAULTS, name)}
    values["explicit"] = frozenset(values.get("explicit", ())) | changed
    values["deepspeed"] = values.get("deepspeed", False) or values.get("zero_stage") is not None
    return Settings(**values)
