"""Reading flags from a YAML or JSON file, such as a run's config.json, or from keyword arguments."""

import json
import os
import reprlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from arguments.legacy import LEGACY_FLAGS
from arguments.settings import FLAGS, INTERVAL_FLAGS, SWITCHES, Settings, flag_name
from data_utils.readers.files import read_text, suffix_of
from data_utils.readers.json_files import read_object
from data_utils.readers.row import Row, plain
from mastercopy.errors import MastercopyError, refuse_url
from mastercopy.runtime import ranks

ORIGIN = "_origin"  # the key in a run's config.json that tells given values from derived values
SWITCH_VALUES = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_SPELLINGS = ("--conf", "--confi", "--config")
_EXCLUDED_BY = {"--fp16": "--bf16", "--bf16": "--fp16", "--no-save": "--save"}
_NO_FIXED_DEFAULT = {
    *("hidden_dropout", "attention_dropout", "seq_length", "tokenizer_type"),
    *("select_topk", "fold_quotes", "fix_command_token", "attend_padding"),
}
_BESIDE_EPOCHS = {name: getattr(Settings, name) for name in ("train_iters", *INTERVAL_FLAGS)}
_NULL = "tag:yaml.org,2002:null"

Value = str | list[str] | None


class Entry(NamedTuple):
    """One flag from a config file, as command-line words, with its location for error messages."""

    where: str
    words: list[str]


def run_config(args: Settings, values: Mapping[str, Any], global_batch_size: int, run: str | None) -> dict[str, Any]:
    """Build the content of a run's config.json from the final `values` of its flags. `run` is the run's id."""
    defaults = Settings().flag_values()
    # Inherited values count as given, since a rerun from this file has no checkpoint to inherit from.
    inherited = {name for name in args.inherited if values[name] != defaults[name] or name in _NO_FIXED_DEFAULT}
    given = (args.explicit | inherited | args.decided.intersection(_NO_FIXED_DEFAULT)) - {"local_rank"}
    derived = {name: value for name, value in values.items() if name not in given and value != defaults[name]}
    layout = {"ranks": ranks.launched_size(), "global_batch_size": global_batch_size}
    return {**values, ORIGIN: {"given": sorted(given), "derived": derived, **layout, "run": run}}


def split_config(argv: Sequence[str], lists: Container[str] = ()) -> tuple[list[Entry], list[str]]:
    """Read the `--config` files in `argv`. Return their flags, and the rest of the command line.

    `lists` are flags that take several values here, although they usually take one.
    """
    entries: list[Entry] = []
    rest = []
    words = iter(argv)
    for word in words:
        flag, has_value, path = word.partition("=")
        if flag in _SPELLINGS:
            later = list(_read(path if has_value else next(words, ""), lists))
            entries = _without_displaced(entries, [entry.words[0] for entry in later]) + later
        else:
            rest.append(word)
    return _without_displaced(entries, rest), rest


def _without_displaced(entries: list[Entry], later_words: Sequence[str]) -> list[Entry]:
    """Drop earlier switches that conflict with later flags: a later `--bf16` drops `--fp16`."""
    pairs = (word.partition("=") for word in later_words)
    turned_on = {flag for flag, _, value in pairs if SWITCH_VALUES.get(plain(value), True)}
    return [entry for entry in entries if _EXCLUDED_BY.get(entry.words[0]) not in turned_on]


def _read(name: str, lists: Container[str]) -> Iterator[Entry]:
    if not name or name.startswith("--"):
        raise MastercopyError("--config needs a YAML or JSON file. Is a shell variable unset?")
    refuse_url(name, "--config")
    path = Path(name)
    return _entries(_json_values(path) if suffix_of(path) == ".json" else _yaml_values(path), lists)


def keyword_words(keywords: Mapping[str, Any]) -> list[str]:
    """Convert keyword arguments to command-line words. Keywords set to None are left out."""

    def text(key: str, value: Any) -> str:
        is_switch = key in SWITCHES or _is_legacy_switch(f"--{key.replace('_', '-')}")
        if not isinstance(value, str | os.PathLike | Number) or (isinstance(value, bool) and not is_switch):
            shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
            remedy = (
                "Save the rows to a file, and give its path"
                if key.endswith("_data")
                else "Give its value, or leave it out"
            )
            raise MastercopyError(f"{key} cannot be {shown}. {remedy}.")
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)

    values = {
        key: [text(key, each) for each in value] if isinstance(value, list | tuple) else text(key, value)
        for key, value in keywords.items()
        if value is not None
    }
    files = values.pop("config", [])
    entries = _entries((("keywords", key, value) for key, value in values.items()), ())
    words = [f"--config={name}" for name in (files if isinstance(files, list) else [files])]
    return words + [word for entry in entries for word in entry.words]


def _entries(values: Iterable[tuple[str, str, Value]], lists: Container[str]) -> Iterator[Entry]:
    seen = set()
    for where, key, value in values:
        field = plain(key).lstrip("-").replace("-", "_")
        flag = flag_name(field) if field in FLAGS else f"--{field.replace('_', '-')}"
        if field in seen:
            raise MastercopyError(f"{where}: {key} is there twice. Remove one.")
        if flag in _SPELLINGS:
            raise MastercopyError(f"{where}: a file cannot name another. Give --config once for each.")
        seen.add(field)
        takes_one = field in FLAGS and field not in lists and not isinstance(getattr(Settings, field), tuple)
        if isinstance(value, list) and takes_one:
            raise MastercopyError(f"{where}: {key} takes one value, and not a list.")
        if value not in (None, []) and field != "local_rank":  # the launcher sets local_rank
            yield Entry(where, _words(flag, value or "", field in SWITCHES or _is_legacy_switch(flag)))


def _is_legacy_switch(flag: str) -> bool:
    return flag in LEGACY_FLAGS and not LEGACY_FLAGS[flag].nargs


def _words(flag: str, value: str | list[str], is_switch: bool) -> list[str]:
    if isinstance(value, list):
        return [flag, *map(os.path.expanduser, value)]
    if is_switch and SWITCH_VALUES.get(plain(value)):
        return [flag]
    return [f"{flag}={os.path.expanduser(value)}"]


def _json_values(path: Path) -> Iterator[tuple[str, str, Value]]:
    """Yield a JSON file's flags. In a run's config.json, default and derived values are yielded as None."""
    values = read_object(path)
    implied = {}
    if values.get("epochs") and values.keys() >= _BESIDE_EPOCHS.keys():  # a finetuning run wrote the file
        implied = _BESIDE_EPOCHS | {"train_iters": values.get("train_iters")}
    if ORIGIN in values:
        origin = Row.of(values.pop(ORIGIN), f"{path}, {ORIGIN}")
        implied = Settings().flag_values() | dict(origin.row("derived").cells)
        given = origin.texts("given")
        implied = {name: value for name, value in implied.items() if name not in given}
        if origin.integer("ranks") != ranks.launched_size():
            values["gradient_accumulation_steps"] = None
            if not values.get("global_batch_size"):
                values["global_batch_size"] = origin.integer("global_batch_size")
                kept = f"--global-batch-size {values['global_batch_size']}"
                ranks.log(f"Notice: {path} is of a run on {origin.integer('ranks')} rank(s), so it now means {kept}.")

    def text(key: str, value: Any) -> str:
        if isinstance(value, dict | list):
            raise _not_flat(str(path), key)
        return value if isinstance(value, str) else json.dumps(value)

    for key, value in values.items():
        if value is None or (key in implied and value == implied[key]):
            yield str(path), key, None
        else:
            yield str(path), key, [text(key, each) for each in value] if isinstance(value, list) else text(key, value)


def _yaml_values(path: Path) -> Iterator[tuple[str, str, Value]]:
    """Yield a YAML file's flags as raw strings, since YAML's typing would turn the name 001 into a number."""
    import yaml

    try:
        document = yaml.compose(read_text(path), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise MastercopyError(f"{where}: not valid YAML ({getattr(error, 'problem', error)}). Fix it.") from error
    if not isinstance(document, yaml.MappingNode):
        raise MastercopyError(f"{path} holds no flags. Write one on each line, such as `lr: 1e-5`.")
    for key, node in document.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else [node]
        if not all(isinstance(each, yaml.ScalarNode) for each in (key, *items)):
            raise _not_flat(where, key.value if isinstance(key, yaml.ScalarNode) else "this")
        texts = [each.value for each in items]
        yield where, key.value, None if node.tag == _NULL else texts if is_list else texts[0]


def _not_flat(where: str, key: str) -> MastercopyError:
    return MastercopyError(f"{where}: {key} must be one value or a list of them. Put all flags at the top level.")
