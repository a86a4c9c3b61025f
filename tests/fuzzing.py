"""Whatever bytes a parser is given, it ends in a result or in a clear error.

For coverage-guided fuzzing, `pip install atheris` and run `python -m tests.fuzzing -max_total_time=300`.
"""

import io
import json
import sys
import tempfile
import warnings
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

if __name__ == "__main__":
    import atheris

OURS = ["arguments", "data_utils", "mastercopy", "tasks"]
with atheris.instrument_imports(include=OURS) if __name__ == "__main__" else nullcontext():
    from arguments import Settings
    from arguments import parse as parse_flags
    from arguments.checks import check
    from arguments.deepspeed_config import with_deepspeed_config
    from data_utils.megatron_index import map_pair
    from data_utils.readers.records import read_rows, read_texts
    from mastercopy import MastercopyError
    from mastercopy.formats.imports.dcp_files import METADATA
    from mastercopy.formats.imports.opening import open_any
    from mastercopy.storage import manifest
    from tasks.choices.task_file import TaskFile
    from tasks.seq2seq.pairs import read_aligned
    from tasks.superglue import copa, multirc, record, rte, wsc
    from tests.support.forms import FORMS, TEXT_FORMS
    from tests.support.launch import ROOT
    from tests.support.megatron import pair_bytes
    from tests.tasks.test_file_forms import ROWS


def _examples(kind, path):
    dataset = kind(Settings(cloze_eval=True))
    list(dataset.examples(read_rows(path, *dataset.key_fields), training=True))


def _deepspeed(path):
    check(with_deepspeed_config(Settings(deepspeed=True, deepspeed_config=str(path))))


def _flags(path):
    parse_flags("", ["--config", str(path)])


def _manifest(path):
    with suppress(ValueError, TypeError, RecursionError):  # sealed, it gets past the checksum
        path.write_bytes(manifest.encode(json.loads(path.read_bytes())))
    manifest.read(path.parent)


def _pairs(path):
    path.with_suffix(".target").write_text("a\n\nb\nc\n")
    read_aligned(path, path.with_suffix(".target"), True)


def _index(path):
    path.with_suffix(".bin").write_bytes(_PAIR[1])
    tokens, ends = map_pair(str(path.with_suffix("")))
    assert ends[-1] == len(tokens)


def _read_all(path):
    source = open_any(str(path))
    for name in source.tensors:
        source.read(name)


def _saved(**options):
    file = io.BytesIO()
    torch.save({"w": torch.ones(2, 3), "path": Path("a")}, file, **options)
    return file.getvalue()


def _distributed_files():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = {"state": {"w": {"exp_avg": torch.ones(2), "step": 1}}, "param_groups": [{"params": ["w"]}]}
        dcp.save({"model": {"w": torch.ones(2)}, "optimizer": optimizer}, checkpoint_id=folder)
        return Path(folder, METADATA).read_bytes(), Path(folder, "__0_0.distcp").read_bytes()


def _distributed(path):
    folder = path.parent / "distributed"
    folder.mkdir(exist_ok=True)
    path.replace(folder / METADATA)
    (folder / "__0_0.distcp").write_bytes(_CHUNKS)
    _read_all(folder)


_PAIR = pair_bytes([[[1, 2, 3]], [], [[4], [5, 6]]])
_METADATA, _CHUNKS = _distributed_files()
_CONTENT = {"files": {"a": {}}, "ties": {}, "buffers": [], "frozen": [], "widened": [], "optimizer_scalars": {}}
# A file's name, its parser, and content to start from.
PARSERS = [
    ("task.json", lambda path: TaskFile(path, Settings()), (ROOT / "config_tasks/example_task.json").read_bytes()),
    ("deepspeed.json", _deepspeed, (ROOT / "config_tasks/config_blocklm_10B.json").read_bytes()),
    ("flags.yaml", _flags, b"lr: 1e-5\nfp16: true\nfp32-modules:\n- a\n"),
    ("flags.json", _flags, b'{"lr": 1, "fp16": true, "_origin": {"given": ["lr"], "derived": {}, "ranks": 1}}'),
    ("manifest.json", _manifest, json.dumps(_CONTENT | {"record": {}}).encode()),
    ("pytorch_model.bin", _read_all, _saved()),
    ("pytorch_model.bin", _read_all, _saved(_use_new_zipfile_serialization=False)),
    (METADATA, _distributed, _METADATA),
    ("corpus.idx", _index, _PAIR[0]),
    ("pairs.source", _pairs, b"one\n\ntwo\nthree\n"),
    ("corpus.txt", lambda path: list(read_texts(path, "text")), b'{"text": "one"}\n\n'),
    *(
        ("corpus.txt", lambda path: list(read_texts(path, "text")), TEXT_FORMS[form]("one\ntwo\n") * 2)
        for form in ("gzip", "bzip2", "xz", "zstandard", "utf-16")
    ),
    ("corpus.csv", lambda path: list(read_texts(path, "text")), b'Text\nid;text;"a\nb"\n1;"c\nd";e\n'),
    ("corpus.parquet", lambda path: list(read_texts(path, "text")), FORMS["parquet"][1]([{"text": "one"}])),
    *(
        (f"rows{suffix}", partial(_examples, kind), encode(rows))
        for kind in (copa.COPA, multirc.MultiRC, record.ReCoRD, rte.RTE, wsc.WSC)
        for rows in ROWS[kind.name]
        for suffix, encode in (FORMS[form] for form in ("plain", "array", "csv from pandas", "tsv"))
    ),
]


def is_accepted(folder, number, content):
    name, parse, _ = PARSERS[number % len(PARSERS)]
    Path(folder, name).write_bytes(content)
    try:
        with redirect_stdout(io.StringIO()):
            parse(Path(folder, name))
    except MastercopyError:
        return False
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as inputs:
        for number, (_, _, content) in enumerate(PARSERS):
            Path(inputs, str(number)).write_bytes(bytes([number]) + content)
        atheris.Setup([*sys.argv, inputs], lambda data: data and is_accepted(scratch, data[0], data[1:]))
        atheris.Fuzz()
