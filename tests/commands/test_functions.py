"""`mastercopy.pretrain`, `finetune` and `predict`, beside the commands that they stand for."""

import csv
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commands
import mastercopy
from mastercopy import MastercopyError
from tests.support import programs
from tests.support.launch import launch, on_gpus, on_ranks
from tests.support.programs import assert_same_files, assert_same_tensors, json_lines, weights

SHAPE = {"tokenizer_type": "ByteTokenizer", "num_layers": 2, "hidden_size": 20, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": 64, "make_vocab_size_divisible_by": 1, "block_lm": True}
QUICK = {"log_interval": 1, "lr": 1e-2, "warmup": 0}
CORPUS = SHAPE | QUICK | {"train_data": [Path("corpus.txt")], "seq_length": 48, "split": "9,1,0", "eval_iters": 1}
CB = QUICK | {"task": "CB", "data_dir": Path("cb"), "cloze_eval": True, "pattern_id": 1, "seq_length": 64}


def _without_a_launcher():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"):
        del os.environ[name]


def _state_of_the_process():
    from torch._dynamo import config

    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": (torch.get_num_threads(), {each.name for each in threading.enumerate()}),
        "environment": dict(os.environ),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")),
        "determinism": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "products": torch.get_float32_matmul_precision(),
        "compiler": (config.recompile_limit, config.fail_on_recompile_limit_hit),
        "process group": dist.is_initialized(),
        "python": (list(sys.path), sys.stdout, csv.field_size_limit(), list(logging.getLogger("mastercopy").handlers)),
        "allocator": _maps_large_blocks(),
    }


def _maps_large_blocks():
    """Whether glibc still gives a large block its own mapping, outside the heap."""
    block = np.empty(1 << 30, np.uint8)
    heap = [line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if "[heap]" in line]
    return not any(int(start, 16) <= block.ctypes.data <= int(end, 16) for start, end in heap)


def _in_a_notebook(more):
    _without_a_launcher()
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    before = _state_of_the_process()
    base = mastercopy.pretrain(**CORPUS, train_iters=3, **more)
    first = mastercopy.finetune(**CB, load_pretrained=base.checkpoint, epochs=2, fp16=False, config=None)
    second = mastercopy.finetune(**CB | {"lr": 0}, load_pretrained=base.checkpoint, epochs=1)
    rows = []
    for row in mastercopy.predict(first.checkpoint, iter(json_lines("cb/val.jsonl")), batch_size=1):
        assert _state_of_the_process() == before
        rows.append(row)
    return [vars(each) for each in (base, first, second)], rows


def test_the_functions_give_what_the_commands_give_and_leave_the_process_as_it_was():
    (((base, first, second), rows),) = launch(_in_a_notebook, 1, {"deterministic": True}).succeeded().values
    programs.pretrain("--train-iters 3 --experiment-name a --deterministic").succeeded()
    programs.finetune("--epochs 2 --load-pretrained ck/a --experiment-name b").succeeded()
    assert_same_files(base["checkpoint"], "ck/a/3")
    assert_same_files(first["checkpoint"], "ck/b/best")
    assert second["checkpoint"] == str(Path(second["checkpoint"]).absolute()) != first["checkpoint"]
    (validation,) = json_lines("runs/a/validation.jsonl")
    last_loss = programs.logged("a", "loss")[-1]
    assert base["metrics"] == {"train_loss": last_loss, "loss": validation["loss"], "ppl": validation["ppl"]}
    results = json.loads(Path("runs/b/results.json").read_text())
    assert first["metrics"] == {name: results[name] for name in results.keys() - {"type", "epoch"}}
    launch(commands.main, 1, ["predict", "ck/b", "cb/val.jsonl", "--batch-size", "1", "-o", "out.jsonl"]).succeeded()
    assert rows == [{"input_truncated": False} | row for row in json_lines("out.jsonl")]


@pytest.mark.gpu
def test_the_functions_leave_a_gpu_as_it_was():
    with on_gpus():
        more = {"deterministic": True, "tf32": True, "fp16": True}
        ((_, rows),) = launch(_in_a_notebook, 1, more).succeeded().values
    assert len(rows) == 10


def _as_a_rank():
    was_initialised = dist.is_initialized()
    base = mastercopy.pretrain(**CORPUS, train_iters=2, zero_stage=2, fp16=True)
    with pytest.raises(MastercopyError, match="nowhere"):
        mastercopy.finetune(**CB | {"data_dir": "nowhere"}, load_pretrained=base.checkpoint, epochs=1)
    split = mastercopy.finetune(**CB, load_pretrained=base.checkpoint, epochs=1, model_parallel_size=2)
    sharded = mastercopy.finetune(**CB, load_pretrained=base.checkpoint, epochs=1, zero_stage=3)
    assert dist.is_initialized() == was_initialised
    rows = json_lines("cb/val.jsonl") if os.environ["RANK"] == "1" else None
    labelled = rows and list(mastercopy.predict(sharded.checkpoint, rows))
    return [vars(split), vars(sharded)], labelled


@pytest.mark.parametrize("in_a_group", [False, True])
def test_ranks_train_together_again_and_again_and_one_predicts_alone(in_a_group):
    (first, _), (second, rows) = on_ranks(_as_a_rank, 2) if in_a_group else launch(_as_a_rank, 2).succeeded().values
    assert first == second
    assert 10 * sum(row["prediction"] == row["label"] for row in rows) == pytest.approx(first[1]["metrics"]["accuracy"])


class NAType:
    """As pandas' missing value, which is neither true nor false."""

    def __eq__(self, other):
        raise TypeError("boolean value of NA is ambiguous")


def _with_bad_input():
    _without_a_launcher()
    tuned = mastercopy.finetune(**CB, **SHAPE, epochs=1).checkpoint
    before = _state_of_the_process()
    row = {"premise": "a", "hypothesis": "b"}
    for call, message in (
        (lambda: mastercopy.finetune(epoch=1), "Did you mean epochs"),
        (lambda: mastercopy.finetune(help=True), "help is not a flag"),
        (lambda: mastercopy.finetune(**CB, save=False), "save cannot be False"),
        (lambda: mastercopy.finetune(**CB | {"lr": [1, 2]}), "takes one value"),
        (lambda: mastercopy.finetune(**CB, epochs="many"), "--epochs"),
        (lambda: mastercopy.pretrain(**CORPUS | {"train_data": "absent.txt"}, train_iters=1), "absent.txt"),
        (lambda: mastercopy.predict(None, []), "must be a path"),
        (lambda: mastercopy.predict("./absent", []), "absent"),
        (lambda: mastercopy.predict(tuned, [], model_parallel_size=2), "one process"),
        (lambda: list(mastercopy.predict(tuned, row)), "row 1 is 'premise'"),
        (lambda: list(mastercopy.predict(tuned, [row, {"premise": "a"}])), "row 2: the field 'hypothesis'"),
        (lambda: list(mastercopy.predict(tuned, [row | {"Prediction": 1}])), "'Prediction' already"),
    ):
        with pytest.raises(MastercopyError, match=message):
            call()
        assert _state_of_the_process() == before
    assert list(mastercopy.predict(tuned, [])) == []
    (labelled,) = mastercopy.predict(tuned, [row | {"label": NAType(), "idx": np.int64(3)}])
    assert (type(labelled["label"]), type(labelled["idx"])) == (NAType, np.int64)

    def run(number):
        return weights(mastercopy.finetune(**CB, **SHAPE, epochs=1, experiment_name=f"thread-{number}").checkpoint)

    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(run, range(2)):
            assert_same_tensors(found, weights(tuned))


def test_bad_input_raises_and_threads_take_turns():
    launch(_with_bad_input, 1).succeeded()


def _signalled():
    _without_a_launcher()

    class Signaller(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(f"iteration {step}/"):
                signal.raise_signal(number)

    step = None
    logging.getLogger("mastercopy.progress").addHandler(Signaller())
    other = mastercopy.pretrain(**CORPUS, train_iters=1)
    before = _state_of_the_process()
    for step, number, error in ((2, signal.SIGINT, KeyboardInterrupt), (4, signal.SIGTERM, MastercopyError)):  # noqa: B007
        with pytest.raises(error):
            mastercopy.pretrain(**CORPUS, train_iters=6, resume=True)
        assert list(Path("checkpoints").glob(f"pretrain-*/{step}"))
        assert _state_of_the_process() == before
    step = None
    finished, again = (mastercopy.pretrain(**CORPUS, train_iters=6, resume=True) for _ in range(2))
    assert Path(other.checkpoint).parent != Path(finished.checkpoint).parent
    assert (again.checkpoint, again.metrics["loss"]) == (finished.checkpoint, finished.metrics["loss"])
    assert_same_files(finished.checkpoint, mastercopy.pretrain(**CORPUS, train_iters=6, experiment_name="x").checkpoint)


def test_a_signal_saves_and_raises_and_the_next_call_resumes():
    launch(_signalled, 1).succeeded()


def test_importing_the_package_imports_no_library():
    code = "import sys, mastercopy; mastercopy.finetune; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
