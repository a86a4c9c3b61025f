"""Benchmarks of saving, loading, converting and averaging checkpoints."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

import commands
import mastercopy
from arguments import PRETRAIN, Settings, parse
from benchmarks.harness import Comparison, Contender, Turn, timed, with_extra_memory
from benchmarks.subjects import VOCABULARY, Setup, pretraining
from mastercopy.live.state import LiveState
from mastercopy.runtime import ranks
from mastercopy.runtime.device import gpu_count
from model.spec import resolve_model_spec
from train_utils import build_engine
from training.process import init_distributed
from utils import run_folder, save_checkpoint

RUN = "--fp16 --initial-loss-scale 1 --batch-size 1 --seq-length 8 --save saved"
_ZERO_2 = f"--zero-stage 2 {RUN}"
RANKS = 1 if gpu_count() == 1 else 2
_BUCKET = "benchmark"
_AVERAGED = 5  # the number of checkpoints in an average


def _discard(folder: Path) -> None:
    """Delete a folder and sync, so that no disk work spills into the next contender's turn."""
    ranks.run_on_rank_0(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.sync()


def repeated(work: Callable[[], object], *discarded: str) -> Iterator[Turn]:
    """Measure `work` in each turn, and then delete the `discarded` folders."""
    while True:
        turn = with_extra_memory(work)
        for folder in discarded:
            _discard(Path(folder))
        yield turn


def _write_and_sync(folder: str, size: int, block: bytes) -> None:
    Path(folder).mkdir()
    with Path(folder, "file").open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def _unset_model(flags: list[str]) -> tuple[nn.Module, Settings]:
    """Build a model without initialising its weights."""
    args = parse(PRETRAIN, [*flags, "--train-data", "-", "--train-iters", "0", "--save", "saved"])
    init_distributed(args)
    return build_engine(args, resolve_model_spec(args), trains=False).model, args


def our_save(setup: Setup, flags: str) -> Iterator[Turn]:
    with pretraining(setup, flags) as trainer:
        trainer.step()
        folder = Path(str(run_folder(trainer.args).path), "timed")
        while True:
            turn = with_extra_memory(partial(trainer.checkpointer.save, folder.name))
            trainer.checkpointer.wait()
            ranks.run_on_rank_0(lambda: Path("size").write_text(str(sum(f.stat().st_size for f in folder.iterdir()))))
            _discard(folder)
            yield turn


def _deepspeeds_save(setup: Setup) -> Iterator[Turn]:
    with pretraining(setup, _ZERO_2) as trainer:
        trainer.step()
        engine: Any = trainer.engine.model
        command = [sys.executable, "theirs/zero_to_fp32.py", "theirs", "theirs/fp32", "--safe_serialization"]

        def convert() -> None:
            subprocess.run(command, check=True, capture_output=True)

        while True:
            saving = with_extra_memory(partial(engine.save_checkpoint, "theirs"))
            converting = timed(partial(ranks.run_on_rank_0, convert))
            _discard(Path("theirs"))
            note = f"the save alone: {saving.seconds:.1f} s, and this memory"
            yield replace(saving, seconds=saving.seconds + converting, note=note)


def plain_write() -> Iterator[Turn]:
    block = os.urandom(64 << 20)
    size = int(Path("size").read_text())
    return repeated(partial(_write_and_sync, "plain", size, block), "plain")


def save(setup: Setup) -> Iterator[Comparison]:
    contenders = [
        Contender("mastercopy", partial(our_save, setup, _ZERO_2), RANKS),
        Contender("mastercopy --async-save, the pause", partial(our_save, setup, f"{_ZERO_2} --async-save"), RANKS),
        Contender("DeepSpeed's save, then zero_to_fp32", partial(_deepspeeds_save, setup), RANKS),
        Contender("A plain write and fsync of our bytes", plain_write, is_baseline=True),
    ]
    yield Comparison(f"Saving with the optimizer, ZeRO-2 on {RANKS} ranks; extra memory", None, contenders, 9)


def _checking(setup: Setup, layout: str, whole_save: bool) -> Iterator[Turn]:
    with pretraining(setup, f"{RUN} {layout}") as trainer:
        trainer.step()
        folder = Path(str(run_folder(trainer.args).path), "timed")

        def check() -> None:
            state = LiveState(trainer.engine.model, trainer.engine.optimizer)
            state.check(state.tensors, with_optimizer=True)

        while True:
            turn = Turn(timed(partial(trainer.checkpointer.save, folder.name) if whole_save else check))
            _discard(folder)
            yield turn


def checks(setup: Setup) -> Iterator[Comparison]:
    layouts = {"DDP": "", "ZeRO-2": "--zero-stage 2", "ZeRO-3": "--zero-stage 3"}
    layouts["tensor parallelism"] = f"--model-parallel-size {RANKS}"
    for name, layout in layouts.items():
        whole = Contender("A save with the optimizer", partial(_checking, setup, layout, True), RANKS)
        alone = Contender("Its checks alone", partial(_checking, setup, layout, False), RANKS)
        yield Comparison(f"Checking a save, {name} on {RANKS} ranks", None, [whole, alone], 6)


def _weights_alone(setup: Setup, action: str) -> Iterator[Turn]:
    model, args = _unset_model([*setup.flags, "--block-lm"])
    for parameter in model.parameters():
        parameter.data.fill_(0.1)
    save = partial(save_checkpoint, 1, model, None, None, args)
    work = save if action == "save" else partial(mastercopy.load, "saved/glm", model)
    note = f"{sum(map(torch.numel, model.parameters())) / 1e6:,.0f}M parameters"
    while True:
        yield with_extra_memory(work, note=note)


def _tool(line: str, *discarded: str) -> Iterator[Turn]:
    return repeated(partial(commands.main, line.split()), *discarded)


def _copy_and_sync() -> None:
    shutil.copytree("saved", "copy")
    os.sync()


def sizes(setup: Setup) -> Iterator[Comparison]:
    for each in (setup, replace(setup, layers=2 * setup.layers, width=setup.width * 8 // 3 // 64 * 64)):
        model_flags = f"--num-attention-heads {each.width // 64} --tokenizer-type GPT2BPETokenizer"
        export = partial(_tool, "export saved/glm out --format safetensors", "out")
        contenders = [
            Contender("save", partial(_weights_alone, each, "save")),
            Contender("A plain copy and sync of that", partial(repeated, _copy_and_sync, "copy")),
            Contender("load", partial(_weights_alone, each, "load")),
            Contender("export --format safetensors", export),
            Contender("export --format glm", partial(_tool, "export saved/glm old --format glm", "saved")),
            Contender("import of the glm export", partial(_tool, f"import old new {model_flags}", "old", "new")),
        ]
        largest = 4 * VOCABULARY * each.width >> 20
        yield Comparison(f"Weights alone, the largest {largest} MiB; extra memory", None, contenders, 1)


@contextmanager
def _server() -> Iterator[dict[str, str]]:
    """Run moto's S3 server locally, and yield the environment variables that point a client at it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "MASTERCOPY_STAGING_DIR": "staging"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            else:
                sys.exit("error: moto's server did not start. Install the 'test' extra.")
            yield variables
        finally:
            server.kill()


def _pause(setup: Setup, flags: str, variables: dict[str, str]) -> Iterator[Turn]:
    os.environ.update(variables)
    if variables:
        import s3fs

        s3fs.S3FileSystem().call_s3("create_bucket", Bucket=_BUCKET)
    with pretraining(setup, f"{_ZERO_2} {flags}") as trainer:
        trainer.step()
        folder = trainer.checkpointer.folder
        assert folder is not None
        while True:
            pause = timed(partial(trainer.checkpointer.save, "timed"))
            rest = timed(trainer.checkpointer.wait)
            ranks.run_on_rank_0(partial(folder.remove, "timed"))
            os.sync()
            yield Turn(pause, note=f"in place {rest:.1f} s later" if rest > 0.1 else "")


def bucket(setup: Setup) -> Iterator[Comparison]:
    with _server() as variables:
        for flags in ("", "--async-save"):
            contenders = [
                Contender("To a folder", partial(_pause, setup, flags, {}), RANKS),
                Contender("To a bucket", partial(_pause, setup, f"{flags} --save s3://{_BUCKET}", variables), RANKS),
            ]
            title = f"The pause for a save with the optimizer, ZeRO-2 on {RANKS} ranks {flags}"
            yield Comparison(title.strip(), None, contenders, 15)


def _weight_files() -> list[Path]:
    return sorted(Path("saved").glob("*/*/model*.safetensors"))


def _save_sources(setup: Setup) -> None:
    model, args = _unset_model(setup.offline_flags)
    for iteration in range(1, _AVERAGED + 1):
        for parameter in model.parameters():
            parameter.data.normal_()
        save_checkpoint(iteration, model, None, None, args)


def _read_bytes() -> None:
    buffer = bytearray(1 << 20)
    for path in _weight_files():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _read_and_write_bytes() -> None:
    """Do the minimum I/O of an average: read every checkpoint, then write and fsync one checkpoint's size."""
    _read_bytes()
    megabytes = sum(path.stat().st_size for path in _weight_files()) // _AVERAGED >> 20
    _write_and_sync("mean", megabytes << 20, os.urandom(1 << 20))


def _read_tensors() -> None:
    for path in _weight_files():
        with safe_open(path, framework="pt", backend="pread") as file:
            for name in file.offset_keys():
                file.get_tensor(name)


def _averaging(setup: Setup, work: Callable[[], None], is_cached: bool) -> Iterator[Turn]:
    if not _weight_files():
        _save_sources(setup)
    while True:
        if is_cached:
            _read_bytes()
        for path in [] if is_cached else _weight_files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        turn = with_extra_memory(work)
        _discard(Path("mean"))
        yield turn


def average(setup: Setup) -> Iterator[Comparison]:
    command = ["average", "saved/glm", "--last", str(_AVERAGED), "--output", "mean"]
    for is_cached in (False, True):
        works: dict[str, Callable[[], None]] = {
            "Reading their tensors with safetensors": _read_tensors,
            "Reading their bytes into one buffer": _read_bytes,
            "That, then a plain write and fsync": _read_and_write_bytes,
            "mastercopy average": partial(commands.main, command),
        }
        contenders = [Contender(name, partial(_averaging, setup, works[name], is_cached)) for name in works]
        place = "in the page cache" if is_cached else "on the disk"
        largest = 4 * VOCABULARY * setup.width >> 20
        title = f"Averaging five checkpoints {place}, the largest tensor {largest} MiB; extra memory"
        yield Comparison(title, None, contenders, 15)
