"""Saving and continuing a run, and the two small helpers that 2021 scripts import beside them."""

import time
from argparse import Namespace
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn

import mastercopy
from arguments import Settings, as_settings
from mastercopy import device, ranks
from mastercopy.errors import CheckpointError
from mastercopy.live.state import LiveState
from mastercopy.loading import check_optimizer_fits, load_optimizer, load_weights
from mastercopy.manifest import is_plain_name
from mastercopy.runfolder import RunFolder, locate
from mastercopy.saving import Save
from mastercopy.sources.base import Source
from mastercopy.tags import RELEASE, RunId
from mastercopy.urls import refuse_url
from model import ModelConfig
from training import random_state
from training.engines import scaler_of
from training.origin import continues, open_loaded, run_folder
from training.weights import check_heads, take_weights

_SET_BY_FLAGS = ("lr", "initial_lr", "betas", "eps", "weight_decay")  # keys of the optimizer's groups


def print_rank_0(message: object) -> None:
    ranks.log(message, keep="\n\t")


def save_checkpoint(
    iteration: int,
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    args: Settings | Namespace,
    tag: str | None = None,
    barrier: bool = True,
    only_changed_parameters: bool = False,
    no_deepspeed: bool = False,
    no_save_optim: bool = False,
    *,
    progress: Mapping[str, Any] | None = None,
    run: RunId | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Write `<save>/<experiment name>/<tag>`. All ranks call.

    A checkpoint is always whole, agreed among the ranks and the same for every engine, so `barrier`,
    `only_changed_parameters` and `no_deepspeed` change nothing.
    """
    settings = as_settings(args)
    folder, tag = run_folder(settings), str(iteration if tag is None else tag)
    if not is_plain_name(tag):
        raise CheckpointError(f"the tag {tag!r} is not the name of a folder.")
    state = LiveState(model, optimizer)
    with_optimizer = optimizer is not None and not (no_save_optim or settings.no_save_optim)
    record: dict[str, Any] = {"iteration": iteration, "has_optimizer": with_optimizer, **(progress or {})}
    files = {} if settings.no_save_rng else {random_state.FILE_NAME: random_state.capture()}
    if isinstance(config := getattr(state.module, "config", None), ModelConfig):
        record["model"] = asdict(config)
        if tokenizer := state.module.tokenizer:
            record["tokenizer"] = tokenizer.record()
            files |= tokenizer.files()
    if lr_scheduler is not None:
        record["schedule"] = lr_scheduler.state_dict()
    if scaler := scaler_of(optimizer):
        record["loss_scale"] = scaler.state_dict()
    record |= {
        "attend_padding": settings.attend_padding,
        "flags": settings.flag_values(),
        "versions": _versions(settings),
    }

    name, identity = ranks.run_on_rank_0(lambda: (folder.prepare(tag, run), run or folder.identity()))
    record["tag"] = name
    if identity:  # a script's checkpoint joins the run that is in the folder
        run = RunId(*identity)
        record["run"] = run._asdict()

    def move_tracker_then_prune() -> None:
        folder.track(name)
        folder.prune(settings.keep_last, spare=name)

    def make_room(_: Path) -> None:
        folder.make_room(name, run)

    save = Save(folder.path / name, state, record, files, with_optimizer, make_room, move_tracker_then_prune)
    if background:
        return save.in_background()
    save.now()
    return None


def _versions(args: Settings) -> dict[str, str]:
    libraries = ["torch", "safetensors", "tokenizers", *(["deepspeed"] if args.deepspeed else [])]
    return {"mastercopy": mastercopy.__version__, **{name: metadata.version(name) for name in libraries}}


def load_checkpoint(
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    args: Settings | Namespace,
    no_deepspeed: bool = False,
    no_load_optim: bool = False,
    no_load_rng: bool = False,
    *,
    source: Source | None = None,
    exactly: bool | None = None,
) -> int:
    """Continue from `args.load`, and give the iteration reached. With `args.finetune`, take only its weights."""
    settings = as_settings(args)
    source = source or open_loaded(settings)
    state = LiveState(model, optimizer)
    if not (continues(settings, source) if exactly is None else exactly):
        take_weights(state, source, settings)
        return 0
    record = source.record
    wants_optimizer = optimizer is not None and not (no_load_optim or settings.no_load_optim)
    if wants_optimizer and not record.get("has_optimizer"):
        raise CheckpointError(
            f"{source.location} holds no optimizer state, so it cannot be continued exactly. Add --no-load-optim "
            "to continue with a new optimizer, or give it to --load-pretrained."
        )
    check_heads(state, source)
    if wants_optimizer:
        check_optimizer_fits(state, source)
    load_weights(state, source, may_lack=getattr(state.module, "pretrained_names", ()))
    if wants_optimizer:
        load_optimizer(state, source, keep=_SET_BY_FLAGS)
        if scaler := scaler_of(optimizer):
            scaler.load_state_dict(record.get("loss_scale", {}))
    if lr_scheduler is not None and "schedule" in record and not settings.no_load_lr_scheduler:
        new_warmup = record.get("flags", {}).get("warmup", settings.warmup) != settings.warmup
        lr_scheduler.load_state_dict(
            {k: v for k, v in record["schedule"].items() if k != "warmup_iter" or not new_warmup}
        )
    iteration = record.get("iteration", 0)
    saved_rng = None if no_load_rng or settings.no_load_rng else source.attachment(random_state.FILE_NAME)
    random_state.restore(saved_rng, settings.seed, iteration)
    ranks.log(f"Continuing {source.location} ({source.kind}) after iteration {iteration}.")
    return iteration


def get_checkpoint_iteration(load_path: str) -> tuple[str, str | int, bool, bool]:
    """The run folder, its current tag, whether that is `release`, and whether a checkpoint was found."""
    refuse_url(load_path)
    path = Path(load_path)
    if not RunFolder(path).tags() and not (any(path.glob("*.safetensors")) or any(path.glob("*.pt"))):
        return load_path, 0, False, False
    folder = locate(path)
    return str(folder.parent), folder.name, folder.name == RELEASE, True


class _Timer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._total = 0.0
        self._started: float | None = None

    def start(self) -> None:
        self._started = _now()

    def stop(self) -> None:
        self._total, self._started = self.elapsed(reset=False), None

    def elapsed(self, reset: bool = True) -> float:
        now = _now()
        total = self._total + (0 if self._started is None else now - self._started)
        if reset:
            self._total, self._started = 0.0, None if self._started is None else now
        return total


def _now() -> float:
    device.synchronize()
    return time.perf_counter()


class Timers:
    """Named stopwatches: `timers("forward").start()`."""

    def __init__(self) -> None:
        self._timers: dict[str, _Timer] = {}

    def __call__(self, name: str) -> _Timer:
        return self._timers.setdefault(name, _Timer())

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> None:
        times = (f"{name}: {self(name).elapsed(reset) * 1000 / normalizer:.2f}" for name in names)
        print_rank_0(" | ".join(["time (ms)", *times]))
