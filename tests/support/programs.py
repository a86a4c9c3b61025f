"""Running the two programs on a tiny model, and reading what they leave."""

import importlib
import io
import json
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file

import commands
from tests.support.launch import launch

# 263 word rows, and a width of 20 that 3 ranks do not divide.
SHAPE = (
    "--tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 20 --num-attention-heads 2 "
    "--max-position-embeddings 64 --make-vocab-size-divisible-by 1"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
QUICK = "--save ck --log-interval 1 --lr 1e-2 --warmup 0"


def run_program(program, flags, prepare=None):
    """`prepare` patches the rank's process, and may return a dictionary that it fills as the run goes."""
    observed = prepare() if prepare else None
    importlib.import_module(f"{program}_gpt2").main(shlex.split(flags))
    return observed


def run_each(program, all_flags):
    """Several runs in one launch, which spares all but the first a new process."""
    for flags in all_flags:
        run_program(program, flags)


def pretrain_flags(flags, shape=f"--block-lm {SHAPE}"):
    return f"{shape} {QUICK} --train-data corpus.txt --seq-length 48 --split 9,1,0 --eval-iters 1 {flags}"


def pretrain(flags, ranks=1, prepare=None, shape=f"--block-lm {SHAPE}"):
    return launch(run_program, ranks, "pretrain", pretrain_flags(flags, shape), prepare)


def finetune_flags(flags, shape=f"--block-lm {SHAPE}"):
    return f"{shape} {QUICK} --task CB --data-dir cb --pattern-id 1 --seq-length 64 {flags}"


def finetune(flags, ranks=1, prepare=None, shape=f"--block-lm {SHAPE} --cloze-eval"):
    return launch(run_program, ranks, "finetune", finetune_flags(flags, shape), prepare)


def weights(folder):
    files = sorted(Path(folder).glob("model-*.safetensors")) or [Path(folder, "model.safetensors")]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def moments(folder):
    return load_file(Path(folder, "optimizer.safetensors"))


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def logged(name, field):
    return [line[field] for line in json_lines(Path("runs", name, "metrics.jsonl"))]


def same_bits(one, other):
    as_bytes = [tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for tensor in (one, other)]
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*as_bytes)


def assert_same_tensors(one, other):
    assert one.keys() == other.keys()
    assert [name for name in one if not same_bits(one[name], other[name])] == []


def assert_same_files(one, other):
    shards = [path.name for folder in (one, other) for path in Path(folder).glob("model-*.safetensors")]
    for name in {*(shards or ["model.safetensors"]), "optimizer.safetensors"}:
        assert Path(one, name).read_bytes() == Path(other, name).read_bytes(), name


def relative_error(found, wanted):
    found, wanted = (torch.cat([each[name].flatten() for name in sorted(each)]) for each in (found, wanted))
    return float((found - wanted).norm() / wanted.norm())


def tool(*arguments):
    """The JSON result of a checkpoint tool."""
    with redirect_stdout(io.StringIO()) as printed:
        commands.main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())
