"""`mastercopy replay`: train a --deterministic run again from a checkpoint, and compare every step with the run's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from arguments import FINETUNE, PRETRAIN, flag_name
from arguments.parser import flag_parser, read_flags, settings_of
from commands.reporting import checked_destination
from mastercopy.errors import MastercopyError, Parser, did_you_mean
from mastercopy.formats.imports.opening import OURS, identify
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.storage.location import as_location
from training.process import join_ranks, run_as_program, tune_process
from training.replay import Replay, verified_record
from training.resume import decide_start

# These flags say where things are now, and change no bit.
_LAUNCH_FLAGS = ("fsdp", "fsdp_shard_size", "distributed_backend", "timeout_minutes", "local_rank")
_PATH_FLAGS = ("summary_dir", "cache_dir", "train_data", "data_path", "data_dir", "valid_data", "test_data")
_EPILOG = f"""It runs on any number of ranks, changes nothing in the run, and exits with 1 at the first difference.
The settings are the checkpoint's. If files have moved, give {", ".join(map(flag_name, _PATH_FLAGS))}.
It also takes {", ".join(map(flag_name, _LAUNCH_FLAGS[:-1]))}, and --fsdp=false."""


def main(argv: Sequence[str]) -> None:
    usage = "%(prog)s CHECKPOINT --to STEP [--output DIR] [flags]"
    parser = Parser("mastercopy replay", usage, description=__doc__, epilog=_EPILOG, allow_abbrev=False)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the tag folder to start from, or its URL")
    parser.add_argument("--to", metavar="STEP", type=int, required=True, help="the last iteration to train")
    parser.add_argument("-o", "--output", metavar="DIR", help="write that iteration's checkpoint to this new folder")
    with run_as_program():
        options, rest = parser.parse_known_args(argv)
        given = _other_flags(rest)
        tune_process()
        join_ranks(settings_of("", {name: value for name, value in given.items() if name in _LAUNCH_FLAGS}))
        _replay(options.checkpoint, options.to, options.output, given)


def _other_flags(words: Sequence[str]) -> dict[str, Any]:
    allowed = [*map(flag_name, (*_LAUNCH_FLAGS, *_PATH_FLAGS)), "--local-rank"]
    for index, word in enumerate(words):
        flag = word.partition("=")[0]
        if (flag.startswith("-") or not index) and flag not in allowed:
            hint = did_you_mean(flag, ["--output", "--to", *allowed], 0.8) or " See `mastercopy replay --help`."
            raise MastercopyError(f"a replay takes one checkpoint, with its settings, and no {flag}.{hint}")
    return read_flags("", flag_parser(""), words)


def _replay(checkpoint: str, last: int, output: str | None, given: dict[str, Any]) -> None:
    for name, value in {"CHECKPOINT": checkpoint, "--output": output}.items():
        if value == "":
            raise MastercopyError(f"{name} is empty. Is a shell variable unset?")
    kind, place = ranks.run_on_rank_0(lambda: identify(checkpoint, False))
    record = verified_record(place) if kind == OURS else RunRecord()
    _check_replayable(place, record, last)
    if output:
        ranks.run_on_rank_0(lambda: _check_output(output, place, last))
    flags = record.flags
    logs = Path(given.pop("summary_dir", flags["summary_dir"]), "runs", flags["experiment_name"])
    recorded = {name: flags[name] for name in ("model_parallel_size", "fsdp")}
    if flags["cache_dir"] and ranks.run_on_rank_0(Path(flags["cache_dir"]).is_dir):
        recorded["cache_dir"] = flags["cache_dir"]
    program = FINETUNE if record.is_of_finetuning else PRETRAIN
    args = settings_of(program, recorded | given | {"load": place, "no_save": True})
    join_ranks(args)
    with decide_start(args, verifies_first=False) as start:
        Replay(last, logs, as_location(output, "--output") if output else None).run(start)


def _check_replayable(place: str, record: RunRecord, last: int) -> None:
    if not (record.hardware and record.progress):
        problem = f"{place} was not trained with --deterministic under DDP or FSDP, so its steps cannot be repeated"
        raise MastercopyError(f"{problem}. Continue it with --load and --deterministic, and replay a later checkpoint.")
    if not record.has_optimizer:
        raise MastercopyError(f"{place} holds no optimizer state. Replay a checkpoint that does.")
    if last <= record.iteration:
        problem = f"--to {last} is not after step {record.iteration}, which {place} holds"
        raise MastercopyError(f"{problem}. Give an earlier checkpoint's folder, or a later step.")


def _check_output(typed: str, source: str, last: int) -> None:
    """Refuse a folder that could not be written after all the steps, or whose name is another step's."""
    output = checked_destination(typed, source)
    if output.name.isdecimal() and int(output.name) != last:
        raise MastercopyError(f"--output {output} would hold step {last}. Name it {last}, or not by a number.")
    if isinstance(output, Path):
        parent = next(each for each in output.absolute().parents if each.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise MastercopyError(f"--output {output} cannot be written in {parent}. Name another folder.")
