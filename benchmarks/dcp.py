"""Saving and loading an FSDP run's weights and moments, beside `torch.distributed.checkpoint` (DCP)."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files_on_every_rank
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import mastercopy
from benchmarks.harness import Comparison, Contender, Turn, compare, with_extra_memory
from benchmarks.storage import RANKS, RUN, our_save, plain_write, repeated
from benchmarks.subjects import Setup, pretraining
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime import ranks
from mastercopy.runtime.device import gpu_count
from training.loop import Trainer
from utils import load_run, open_source, run_folder

_FSDP = f"--fsdp {RUN}"
_SAVING_RANKS = RANKS + 1 if gpu_count() not in (1, 2) else RANKS - 1 or 1  # of the checkpoints that are loaded


def _state(trainer: Trainer) -> dict[str, Any]:
    model, optimizer = get_state_dict(unwrap(trainer.engine.model), trainer.engine.optimizer)
    return {"model": model, "optimizer": optimizer}


def _shards(trainer: Trainer) -> None:
    dcp.save(_state(trainer), checkpoint_id="theirs")


def _as_one_pickle(trainer: Trainer) -> None:
    _shards(trainer)
    ranks.run_on_rank_0(partial(dcp_to_torch_save, "theirs", "theirs/whole.pt"))


def _as_safetensors(trainer: Trainer) -> None:
    """Save as torchtitan does, with the ranks sharing the consolidation. That writer takes only tensors."""
    state = _state(trainer)
    tensors = dict(state["model"])
    for name, moments in state["optimizer"]["state"].items():
        tensors |= {f"{name}.{key}": value for key, value in moments.items() if value.dim()}
    files = {name: 1 + index % RANKS for index, name in enumerate(sorted(tensors, key=lambda n: -tensors[n].numel()))}
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter("theirs/sharded", save_distributed=True))
    consolidate_safetensors_files_on_every_rank("theirs/sharded", "theirs", files, torch.get_num_threads())


def _their_save(setup: Setup, save: Callable[[Trainer], None], syncs: bool = True) -> Iterator[Turn]:
    def work() -> None:
        save(trainer)
        if syncs:  # DCP syncs its shards to the disk, but not what it makes of them
            os.sync()

    with pretraining(setup, _FSDP) as trainer:
        trainer.step()
        yield from repeated(work, "theirs")


def _saves(setup: Setup) -> Iterator[Comparison]:
    theirs = partial(_their_save, setup)
    contenders = [
        Contender("mastercopy", partial(our_save, setup, _FSDP), RANKS),
        Contender("mastercopy --async-save, the pause", partial(our_save, setup, f"{_FSDP} --async-save"), RANKS),
        Contender("DCP, leaving a shard for each rank", partial(theirs, _shards), RANKS),
        Contender("DCP, consolidated as safetensors", partial(theirs, _as_safetensors), RANKS, is_baseline=True),
        Contender("The same, not synced", partial(theirs, _as_safetensors, False), RANKS),
        Contender("DCP, then dcp_to_torch_save", partial(theirs, _as_one_pickle), RANKS, is_baseline=True),
        Contender("A plain write and fsync of our bytes", plain_write),
    ]
    yield Comparison(f"Saving with the optimizer, FSDP on {RANKS} ranks; extra memory", None, contenders, 9)


def _save_both(setup: Setup) -> Iterator[Turn]:
    with pretraining(setup, _FSDP) as trainer:
        trainer.step()
        trainer.checkpointer.save("1")
        ranks.run_on_rank_0(lambda: os.rename(str(run_folder(trainer.args).path / "1"), "ours"))
        _shards(trainer)
        ranks.all_sum(0)
        yield Turn(0)


def _resume(trainer: Trainer, folder: Path) -> None:
    source = open_source(str(folder), verifies_first=False)
    load_run(trainer.checkpointer.state, source, trainer.args)
    source.close()


def _library_load(trainer: Trainer, folder: Path) -> None:
    mastercopy.load(folder, trainer.engine.model, trainer.engine.optimizer)


def _their_load(trainer: Trainer, folder: Path, allocates: bool = True) -> None:
    """DCP needs the moments to exist. Unless they do, `get_state_dict` makes them by a step with zero gradients."""
    for parameter in trainer.engine.model.parameters() if allocates else ():
        moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        trainer.engine.optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
    state = _state(trainer)
    dcp.load(state, checkpoint_id=folder)
    module, optimizer = unwrap(trainer.engine.model), trainer.engine.optimizer
    set_state_dict(module, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def _loading(setup: Setup, load: Callable[[Trainer, Path], None], folder: Path, is_cached: bool) -> Iterator[Turn]:
    with pretraining(setup, _FSDP) as trainer:
        while True:
            trainer.engine.optimizer.state.clear()  # as in a job that has just started
            for path in folder.iterdir() if ranks.rank() == 0 else ():
                with path.open("rb") as file:
                    while is_cached and file.read(1 << 20):
                        pass
                    if not is_cached:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield with_extra_memory(partial(load, trainer, folder))


def _loads(setup: Setup) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        saved = Path(name)
        compare(Comparison("", None, [Contender("", partial(_save_both, setup), _SAVING_RANKS)], 1), saved)
        loads: dict[str, tuple[Callable[[Trainer, Path], None], Path]] = {
            "DCP, with the moments allocated as we do": (_their_load, saved / "theirs"),
            "DCP, as its tutorial has it": (partial(_their_load, allocates=False), saved / "theirs"),
            "mastercopy --resume": (_resume, saved / "ours"),
            "mastercopy.load, which verifies first": (_library_load, saved / "ours"),
        }
        for is_cached in (False, True):
            contenders = [Contender(name, partial(_loading, setup, *loads[name], is_cached), RANKS) for name in loads]
            place = "the page cache" if is_cached else "the disk"
            title = f"Loading on {RANKS} ranks what {_SAVING_RANKS} saved, from {place}; extra memory"
            yield Comparison(title, None, contenders, 9)


def fsdp(setup: Setup) -> Iterator[Comparison]:
    yield from _saves(setup)
    yield from _loads(setup)
