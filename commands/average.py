"""`mastercopy average`: the mean of several checkpoints' weights, as a checkpoint for --load-pretrained."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commands.reporting import checked_destination, reporting, table, tool_parser
from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.formats.glm_names import PROMPT_PREFIX
from mastercopy.storage import manifest
from mastercopy.storage.disk import checksum
from mastercopy.storage.location import Url, as_location

if TYPE_CHECKING:
    from mastercopy.checkpoint.reading import NativeCheckpoint
    from mastercopy.tools.averaging import Averaged

# The averaged checkpoint keeps these metadata fields, which describe the model and its task.
_KEPT = ("model", "tokenizer", "attend_padding", "flags", "iteration", "left_out")
_KEPT_IF_SHARED = ("base_model", "task_file", "targets", "extra")
_NOT_SETTINGS = ("_name_or_path", "transformers_version", "peft_version", "dtype", "torch_dtype", "use_cache")


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("average", __doc__)
    add = parser.add_argument
    add("sources", metavar="SRC", nargs="+", help="tag folders, or run folders (their best, else their newest)")
    add("--output", required=True, metavar="DST", help="a new folder or URL")
    add("--last", type=int, metavar="N", help="take the last N numbered checkpoints of each run folder")
    add("--weights", nargs="+", metavar="W", help="one for each checkpoint, in order, oldest first; by default equal")
    options = parser.parse_args(argv)

    from mastercopy.checkpoint.saving import save_to
    from mastercopy.runs.locating import run_at
    from mastercopy.runs.store import TRACKER
    from mastercopy.runs.tags import TAG_NAME
    from mastercopy.runtime import ranks
    from mastercopy.tools.averaging import Averaged
    from mastercopy.tools.stacking import average_adapters

    with reporting(options.json) as report:
        places = [place for source in options.sources for place in _checkpoints(source, options.last)]
        if len(places) < 2:
            raise MastercopyError("an average needs two checkpoints or more. Name others, or a run and --last N.")
        weights = _weights(options.weights, len(places))
        destination = checked_destination(options.output, *places)
        if TAG_NAME.fullmatch(destination.name) and run_at(destination.resolve().parent).read_tracker(TRACKER):
            raise MastercopyError(f"{destination} would be taken for a checkpoint of that run. Choose another name.")
        if len({as_location(place).resolve() for place in places}) < len(places):
            raise MastercopyError("a checkpoint is named twice, perhaps once by its run. Name it once, with --weights.")
        sources = list(map(_open, places))
        average = Averaged(sources, weights)
        record = _record(sources, weights)
        settings = _settings(sources[-1])
        if not record.get("tokenizer") and settings:
            ranks.warn("these checkpoints record no tokenizer, so it is not known that they had the same one.")
        average_adapters(average, settings)
        files = _small_files(sources[-1])
        _record_stacked_rank(record, files, len(average.shares))
        if settings.get("prompt"):
            _average_prompt(average, record)
        try:
            save_to(destination, average, record, files, with_optimizer=False)
        except CheckpointError:
            average.check_what_was_read()  # a damaged source is the likeliest cause of a non-finite value
            raise
        listed = record["averaged"]
        report.result = {"path": str(destination), "sources": listed, "tensors": len(average.tensors)}
        rows = [(each["path"], each["iteration"] or "-", f"{each['weight']:.6g}") for each in listed]
        report.lines = table([("checkpoint", "iteration", "weight"), *rows])
        report.lines.append(f"Wrote their average to {destination}.")


def _checkpoints(path: str, last: int | None) -> list[str]:
    from mastercopy.formats.imports.opening import OURS, identify
    from mastercopy.runs.locating import locate_remote, run_at

    place = as_location(path, "SRC")
    if last is None:
        kind, where = identify(path, prefer_best=True)
        if kind != OURS or (isinstance(place, Url) and not locate_remote(place)):
            raise CheckpointError(f"{path} holds no checkpoint of ours. Check it, or use `mastercopy import` first.")
        return [where]
    if last < 1:
        raise MastercopyError("--last must be 1 or more.")
    run = run_at(place)
    if damaged := [tag.name for tag in run.checkpoints() if not tag.has_manifest and tag.name.isdecimal()]:
        raise CheckpointError(f"{place / damaged[-1]} cannot be read, so --last is unclear. Name the checkpoints.")
    names = [tag.name for tag in run.numbered()]
    if len(names) < last:
        has = f"{len(names)} numbered checkpoint(s)" if names else "none. Give the folder of a run"
        raise CheckpointError(f"--last asks for {last} checkpoints, and {path} has {has}.")
    return [str(place / name) for name in names[-last:]]


def _weights(typed: Sequence[str] | None, count: int) -> list[float]:
    words = " ".join(typed).replace(",", " ").split() if typed else ["1"] * count
    try:
        weights = [float(word) for word in words]
    except ValueError as error:
        raise MastercopyError(f"--weights takes numbers ({error}). Put it after the checkpoints.") from error
    if len(weights) != count:
        raise MastercopyError(f"--weights has {len(weights)} number(s), for {count} checkpoints. Give one for each.")
    if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise MastercopyError("--weights must be 0 or more, and not all 0.")
    return weights


def _open(path: str) -> "NativeCheckpoint":
    """Open a checkpoint, and check its small files. `Averaged` checks the weights as it reads."""
    from mastercopy.checkpoint.opening import open_alone
    from mastercopy.checkpoint.reading import FileList, NativeCheckpoint

    place = as_location(path)
    if not isinstance(place, Path):
        return open_alone(place, needs_optimizer=False)
    source = NativeCheckpoint(place, FileList(place, with_optimizer=False))
    for name in source.files.keys() - source.tensor_files("model"):
        manifest.check_file(place / name, source.files[name])
    return source


def _small_files(source: "NativeCheckpoint") -> dict[str, bytes]:
    return {name: data for name, data in source.attachments().items() if name != "rng.json"}


def _record(sources: Sequence["NativeCheckpoint"], weights: Sequence[float]) -> dict[str, Any]:
    """Build the average's metadata. Raise if the sources differ in model settings, tokenizer or head's task."""
    last = sources[-1]
    for source in sources[:-1]:
        if difference := _difference(source, last):
            raise CheckpointError(f"{source.location} cannot be averaged with {last.location}: {difference}.")

    record = {key: last.record[key] for key in _KEPT if key in last.record}
    for key in _KEPT_IF_SHARED:
        if key in last.record and all(each.record.get(key) == last.record[key] for each in sources):
            record[key] = last.record[key]
    if all(_task(source) == _task(last) for source in sources) and _task(last):
        record["data"] = last.record["data"]
    shares = [weight / max(weights) for weight in weights]
    record["averaged"] = [
        {
            "path": str(as_location(source.location).resolve()),
            "iteration": source.record.get("iteration"),
            "weight": share / math.fsum(shares),
            "manifest": checksum(source.folder / manifest.FILE_NAME),
        }
        for source, share in zip(sources, shares, strict=True)
    ]
    return record | {"weights_only": True, "has_optimizer": False}


def _record_stacked_rank(record: dict[str, Any], files: dict[str, bytes], count: int) -> None:
    """Scale LoRA's rank and alpha for `count` stacked adapters, in the record and in PEFT's config file."""
    from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, parse_json
    from mastercopy.tools.stacking import stacked_peft_config

    if lora := (record.get("model") or {}).get("lora"):
        rank, alpha = lora["rank"] * count, lora["alpha"] * count
        record["model"] = record["model"] | {"lora": lora | {"rank": rank, "alpha": alpha}}
        record["flags"] = record.get("flags", {}) | {"lora_rank": rank, "lora_alpha": alpha}
    config = parse_json(files.get(ADAPTER_CONFIG, b"{}"), ADAPTER_CONFIG)
    if config.get("peft_type") == "LORA":
        files[ADAPTER_CONFIG] = json.dumps(stacked_peft_config(config, count), indent=2).encode()


def _average_prompt(average: "Averaged", record: dict[str, Any]) -> None:
    """Average the outputs of the sources' prompt encoders, and store them as a prompt with no encoder."""
    import torch

    from model.backbone import PromptConfig
    from model.tuning import prompt

    model = record["model"]
    config, size = PromptConfig(**model["prompt"]), model["hidden_size"]
    parts = [prompt.vectors(source, config, size).double() * share for source, share in average.shares]
    for name in [name for name in average.tensors if name.startswith(PROMPT_PREFIX) and name != prompt.TABLE]:
        del average.tensors[name]
    average.compute(prompt.TABLE, (config.length, size), torch.stack(parts).sum(0).float)
    record["model"] = model | {"prompt": model["prompt"] | {"encoder": "none"}}
    record["flags"] = record.get("flags", {}) | {"prompt_func": "none"}


def _task(source: "NativeCheckpoint") -> str | None:
    return (source.record.get("data") or {}).get("--task")


def _settings(source: "NativeCheckpoint") -> dict[str, Any]:
    """Return the model's settings, from the record or from the config files of an import."""
    from mastercopy.formats.imports.huggingface import CONFIG_FILES, parse_json

    settings = dict(source.record.get("model") or {})
    for name in CONFIG_FILES:
        settings |= parse_json(source.attachment(name) or b"{}", f"{source.location}/{name}")
    # PEFT writes its `*_modules` lists in arbitrary order, so sort them.
    return {
        key: sorted(value, key=str) if key.endswith("_modules") and isinstance(value, list) else value
        for key, value in settings.items()
        if key not in _NOT_SETTINGS
    }


def _difference(source: "NativeCheckpoint", last: "NativeCheckpoint") -> str | None:
    def tokenizer(each: "NativeCheckpoint") -> object:
        # The vocabulary's path may differ, so its files are compared instead.
        settings = (each.record.get("tokenizer") or {}) | {"vocabulary": None}
        return settings, {name: data for name, data in _small_files(each).items() if name.startswith("tokenizer.")}

    one, other = _settings(source), _settings(last)
    if changed := sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key)):
        return f"its {changed[0]} is {one.get(changed[0])!r:.80}, and not {other.get(changed[0])!r:.80}"
    if tokenizer(source) != tokenizer(last):
        return "it has another tokenizer"
    has_head = any(name.startswith("multichoice_head.") for name in last.tensors)
    if (has_head or other.get("prompt")) and _task(source) != _task(last):
        return f"its {'classifier head' if has_head else 'prompt'} was trained on another task, or other labels"
    if has_head and len({each.record.get("flags", {}).get("pool_token") for each in (source, last)}) > 1:
        return "its classifier head was trained with another --pool-token"
    return None
