"""Running `--deterministic` commands on several numbers of ranks, and comparing what they leave."""

import shlex
from pathlib import Path

import commands
from engines import buckets
from engines.exact import fsdp
from tests.support.launch import launch
from tests.support.programs import assert_same_files, json_lines


def _commands(lines, prepare):
    buckets.BUCKET_VALUES = fsdp.BUCKET_VALUES = 3000  # a tiny model then has several buckets
    observed = prepare() if prepare else None
    for line in lines:
        commands.main(shlex.split(line))
    return observed


def run(*lines, ranks=1, prepare=None):
    """Several commands in one launch."""
    return launch(_commands, ranks, lines, prepare)


def digests(name):
    return [line["digest"] for line in json_lines(Path("runs", name, "digests.jsonl"))]


def logs(name):
    """All that a run logs and predicts, but for its speed and memory."""
    folder = Path("runs", name)
    kept = ("iteration", "loss", "lr", "grad_norm", "loss_scale", "skipped", "retries")
    found = {"metrics": [[line[key] for key in kept] for line in json_lines(folder / "metrics.jsonl")]}
    others = [path for path in folder.glob("*.json*") if path.stem not in ("metrics", "config", "provenance")]
    return found | {path.name: path.read_text() for path in others}


def assert_same_runs(one, other):
    assert logs(one) == logs(other)
    assert len(set(digests(one)) - {"skipped"}) > 1
    tags = [path.name for path in Path("ck", other).iterdir() if (path / "manifest.json").exists()]
    assert tags
    for tag in tags:
        assert_same_files(Path("ck", one, tag), Path("ck", other, tag))
