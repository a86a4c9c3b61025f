"""Opening, saving and loading a run's checkpoints. The 2021 codebase's API is at the end."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

import mastercopy
from arguments import Settings, as_settings
from arguments.old_records import upgrade_record
from engines import random_state
from fp16 import FP16_Optimizer, LossScaler
from mastercopy.checkpoint import values
from mastercopy.checkpoint.frozen_files import SharedFiles
from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.param_groups import RATE_KEYS
from mastercopy.checkpoint.reading import check_model_sizes
from mastercopy.checkpoint.saving import CheckpointWriter
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError, printable
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from mastercopy.formats.imports.opening import HUGGING_FACE, OURS, downloaded_unless_ours, identify, open_identified
from mastercopy.live.loading import load_weights
from mastercopy.live.notes import notes
from mastercopy.live.optimizer_loading import check_optimizer_fits, load_optimizer
from mastercopy.live.state import LiveState
from mastercopy.runs.locating import locate, locate_remote, run_at
from mastercopy.runs.record import RunRecord
from mastercopy.runs.store import RunStore
from mastercopy.runs.tags import RELEASE, RunId
from mastercopy.runtime import device, ranks
from mastercopy.runtime.hub import pinned
from mastercopy.storage.location import Location, Url, as_location
from mastercopy.storage.manifest import is_plain_name
from model.backbone import Backbone, ModelConfig, Origin, origin_of
from model.initial_weights import check_heads, load_initial_weights
from model.mending import mend_shared_files
from model.registry import open_huggingface

# Flags set these keys of the optimizer's parameter groups, so loading a checkpoint does not overwrite them.
_SET_BY_FLAGS = ("betas", "eps", "weight_decay", "decoupled_weight_decay", "lr_scale")


class RunState(NamedTuple):
    """The live objects that a checkpoint is saved from and loaded into. All but the model may be None."""

    model: nn.Module
    optimizer: Any
    schedule: Any
    scaler: LossScaler | None


def run_folder(args: Settings) -> RunStore:
    """Return the folder of this run's checkpoints, `<save>/<experiment name>`."""
    if not args.save:
        raise MastercopyError("--save is missing. Give the folder for the checkpoints.")
    save = as_location(args.save, "--save")
    place = save / args.experiment_name
    return run_at(as_location(str(place), "--save with --experiment-name") if isinstance(place, Url) else place)


def open_source(
    path: str,
    prefer_best: bool = False,
    needs_optimizer: bool = True,
    base: str | None = None,
    is_split: bool = False,
    verifies_first: bool = True,
) -> Source:
    """Open any checkpoint or Hugging Face model, with mastercopy's tensor names. Every rank must call this.

    A damaged file of frozen weights is rebuilt from the run's starting model, which `base` may name.
    `is_split` says that the model is for tensor parallelism.
    Without `verifies_first` the load verifies the checksums, so it may raise `DamagedCheckpoint` halfway.
    """
    open_it = partial(_open_as_it_is, path, prefer_best, needs_optimizer, is_split, verifies_first)
    return opened_or_mended(open_it, path, prefer_best, base)


def opened_or_mended(open_it: Callable[[], Source], path: str, prefer_best: bool, base: str | None = None) -> Source:
    """Call `open_it`. If the checkpoint is damaged, try to repair it and call again. Every rank must call this."""

    def mend() -> bool:
        kind, where = identify(path, prefer_best)
        open_base = partial(_open_as_it_is, prefer_best=True, needs_optimizer=False)
        return kind == OURS and mend_shared_files(as_location(where), open_base, base)

    try:
        return upgrade_record(open_it())
    except DamagedCheckpoint:
        if not ranks.run_on_rank_0(mend):
            raise
    return upgrade_record(open_it())


def _open_as_it_is(
    path: str, prefer_best: bool, needs_optimizer: bool, is_split: bool = False, verifies_first: bool = True
) -> Source:
    local = downloaded_unless_ours(path, prefer_best)
    if local == path:
        kind, where = ranks.run_on_rank_0(lambda: identify(path, prefer_best))
        if kind == HUGGING_FACE:  # the nodes' caches may hold different commits
            where = ranks.run_on_rank_0(partial(pinned, where))
    else:
        with ranks.all_or_fail():  # each node has downloaded its own copy
            kind, where = identify(local, prefer_best)
    if kind == OURS:
        return open_native(as_location(where), needs_optimizer, verifies_first)
    with ranks.all_or_fail():
        source = open_identified(kind, where)
        source = open_huggingface(source, is_split) if isinstance(source, HuggingFaceFiles) else source
        check_model_sizes(source)
        return source


def open_pretrained(args: Settings, verifies_first: bool = True) -> Source | None:
    """Open what `--load-pretrained` or `--pretrained-bert` names, if anything."""
    name = args.load_pretrained
    if args.pretrained_bert and not name and not args.load:
        name = args.tokenizer_model_type or "bert-base-uncased"
    is_split = args.model_parallel_size > 1
    if not name:
        return None
    return open_source(name, prefer_best=True, needs_optimizer=False, is_split=is_split, verifies_first=verifies_first)


def open_loaded(args: Settings, verifies_first: bool = True) -> Source:
    """Open the checkpoint of `--load`. If `--load` equals `--save`, look in this run's subfolder first."""
    if not args.load:
        raise MastercopyError("--load is missing. Give the folder of a checkpoint.")
    is_parent = args.save and as_location(args.load).resolve() == as_location(args.save).resolve()
    own_tags = ranks.run_on_rank_0(run_folder(args).tags) if is_parent else []
    path = str(run_folder(args).path) if own_tags else args.load
    return open_source(path, base=args.load_pretrained, verifies_first=verifies_first)


def loads_only_weights(args: Settings, source: Source) -> bool:
    """Return whether `--load` takes only the weights of `source`, and so begins a new run."""
    is_release = RunRecord.of(source).weights_only or Path(source.location).name == RELEASE
    return args.finetune or is_release or args.epochs == 0


def save_run(
    folder: RunStore,
    state: RunState,
    record: RunRecord,
    args: Settings,
    run: RunId | None,
    keep_last: int | None,
    background: bool,
    shared: SharedFiles | None = None,
) -> tuple[Location, Future[None] | None]:
    """Save the checkpoint `record.tag`, update the tracker file, and prune old saves. Every rank must call this.

    Return the checkpoint's location, and a future if `background`. The future raises any error on all ranks.
    """
    live = LiveState(state.model, state.optimizer)
    # A user's script passes no `run`, so its checkpoint takes the run id that the folder already has.
    name, identity = ranks.run_on_rank_0(lambda: (folder.prepare(str(record.tag), run), run or folder.identity()))
    run = RunId(*identity) if identity else None
    record, files = describe_run(replace(record, tag=name, run=run._asdict() if run else None), state, live, args)
    draft = folder.new_draft(name)
    writer = CheckpointWriter(draft, live, record.to_json(), files, record.has_optimizer, shared)
    writer.check_and_plan()

    def save() -> None:
        with draft.opened():
            writer.write()
            draft.submit(publish_and_prune)  # runs now for a folder, and after the upload for a bucket
            writer.remember_shared_files()

    def publish_and_prune() -> None:
        draft.on_rank_0(folder.make_room, name, run)
        draft.publish()
        draft.on_rank_0(folder.track, name)
        draft.on_rank_0(folder.prune, keep_last, name)

    if not background:
        save()
        return draft.place, None
    writer.take_snapshot()
    draft.channel = ranks.BACKGROUND
    thread = ThreadPoolExecutor(1, "mastercopy-save")
    future = thread.submit(save)
    thread.shutdown(wait=False)
    return draft.place, future


def describe_run(
    record: RunRecord, state: RunState, live: LiveState, args: Settings
) -> tuple[RunRecord, dict[str, bytes]]:
    """Add the model's config, schedule and loss scale to `record`. Return it with the RNG and tokenizer files."""
    has_random_state = not (args.no_save_rng or args.is_rank_invariant)
    files = {random_state.FILE_NAME: random_state.capture()} if has_random_state else {}
    if isinstance(getattr(live.module, "config", None), ModelConfig):  # a PEFT-wrapped model passes too
        origin = live.module.origin if isinstance(live.module, Backbone) else Origin()
        record = replace(record, model=live.module.config.record())
        record = replace(record, base_model=origin.base_model, revision=origin.revision)
        if tokenizer := live.module.tokenizer:
            record = replace(record, tokenizer=tokenizer.record())
            files |= tokenizer.files()
    libraries = ["torch", "safetensors", "tokenizers", *(["deepspeed"] if args.deepspeed else [])]
    record = replace(
        record,
        has_optimizer=record.has_optimizer and state.optimizer is not None and not args.no_save_optim,
        schedule=None if state.schedule is None else values.pack(state.schedule.state_dict()),
        loss_scale=state.scaler.state_dict() if state.scaler else None,
        versions={"mastercopy": mastercopy.__version__} | {each: metadata.version(each) for each in libraries},
    )
    return record, files


def load_run(state: RunState, source: Source, args: Settings, optimizer: bool = True, rng: bool = True) -> None:
    """Restore a run exactly: masters, optimizer, loss scale, schedule and random state. Every rank must call this."""
    record = RunRecord.of(source)
    live = LiveState(state.model, state.optimizer)
    with_optimizer = optimizer and state.optimizer is not None and not args.no_load_optim
    if with_optimizer and not record.has_optimizer:
        raise CheckpointError(
            f"{source.location} holds no optimizer state, so it cannot be continued exactly. Add --no-load-optim "
            "to continue with a new optimizer, or give it to --load-pretrained."
        )
    saved_with = record.flags.get("optimizer") if record.progress else None
    if with_optimizer and saved_with not in (None, args.optimizer):
        problem = f"{source.location} holds the state of --optimizer {saved_with}, which {args.optimizer} cannot use"
        raise CheckpointError(f"{problem}. Add --no-load-optim to continue with a new optimizer.")
    with_schedule = state.schedule is not None and record.schedule and not args.no_load_lr_scheduler
    # AnnealingLR takes the learning rate from the flags. PyTorch's schedulers need the groups' saved rate.
    keep: tuple[str, ...] = (
        _SET_BY_FLAGS if with_schedule and isinstance(state.schedule, LRScheduler) else _SET_BY_FLAGS + RATE_KEYS
    )
    if with_schedule and getattr(state.schedule, "cycle_momentum", False):
        keep = tuple(key for key in keep if key != "betas")
    check_heads(live, source)
    if with_optimizer:
        check_optimizer_fits(live, source, keep)
    origin = origin_of(live.module) or Origin()
    load_weights(live, source, may_lack=origin.loaded)
    origin.base_model = record.base_model
    origin.revision = record.revision
    if with_optimizer:
        load_optimizer(live, source, keep)
        if state.scaler:
            state.scaler.load_state_dict(record.loss_scale or {})
    if with_schedule:
        schedule = dict(values.unpack(record.schedule))
        if record.flags.get("warmup", args.warmup) != args.warmup:
            schedule.pop("warmup_iter", None)
        state.schedule.load_state_dict(schedule)
    reads_rng = rng and not args.no_load_rng and ranks.rank() == 0
    saved_rng = source.attachment(random_state.FILE_NAME) if reads_rng else None
    random_state.restore(saved_rng, args.seed, record.iteration)
    ranks.log(f"Continuing {source.location} ({source.kind}) after iteration {record.iteration}.")


# The functions below keep the 2021 codebase's API for users' scripts. mastercopy's commands do not call them.


def _script_state(model: nn.Module, optimizer: Any, schedule: Any) -> RunState:
    if isinstance(optimizer, FP16_Optimizer):
        return RunState(model, optimizer, schedule, optimizer.loss_scaler)
    engine = None if optimizer is None else notes(optimizer).get("engine")
    return RunState(model, optimizer, schedule, engine and engine.scaler)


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
) -> None:
    """Write a checkpoint to `<save>/<experiment name>/<tag>`. Every rank must call this.

    A save is always complete, synchronised across ranks and in one format for every engine, so `barrier`,
    `only_changed_parameters` and `no_deepspeed` change nothing.
    """
    args = as_settings(args)
    tag = str(iteration if tag is None else tag)
    if not is_plain_name(tag):
        raise CheckpointError(f"the tag {tag!r} is not the name of a folder.")
    flags = args.flag_values()
    record = RunRecord(iteration, not no_save_optim, attend_padding=flags["attend_padding"], flags=flags, tag=tag)
    state = _script_state(model, optimizer, lr_scheduler)
    folder = run_folder(args)
    with folder.locked() if folder.saves_in_background else nullcontext():  # held until the upload ends
        save_run(folder, state, record, args, None, args.keep_last or None, background=False)


def load_checkpoint(
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    args: Settings | Namespace,
    no_deepspeed: bool = False,
    no_load_optim: bool = False,
    no_load_rng: bool = False,
) -> int:
    """Continue from `args.load`, and return the iteration reached. With `args.finetune`, take only its weights."""
    args = as_settings(args)
    source = open_loaded(args)
    if loads_only_weights(args, source):
        load_initial_weights(LiveState(model, optimizer), source, args)
        return 0
    load_run(_script_state(model, optimizer, lr_scheduler), source, args, not no_load_optim, not no_load_rng)
    return RunRecord.of(source).iteration


def get_checkpoint_iteration(load_path: str) -> tuple[str, str | int, bool, bool]:
    """Return the run folder, its current tag, whether that is `release`, and whether a checkpoint was found."""
    path = as_location(load_path)
    folder: Location | None
    if isinstance(path, Url):
        folder = locate_remote(path)
    else:
        is_used = run_at(path).tags() or any(path.glob("*.safetensors")) or any(path.glob("*.pt"))
        folder = locate(path) if is_used else None
    if folder is None:
        return load_path, 0, False, False
    return str(folder.parent), folder.name, folder.name == RELEASE, True


def print_rank_0(message: object) -> None:
    if ranks.rank() == 0:
        print(printable(message, keep="\n\t"), flush=True)


class _Timer:
    _total = 0.0
    _started: float | None = None

    def reset(self) -> None:
        self._total = 0.0
        self._started = None

    def start(self) -> None:
        self._started = _now()

    def stop(self) -> None:
        self._total = self.elapsed(reset=False)
        self._started = None

    def elapsed(self, reset: bool = True) -> float:
        now = _now()
        total = self._total + (0 if self._started is None else now - self._started)
        if reset:
            self._total = 0.0
            self._started = None if self._started is None else now
        return total


def _now() -> float:
    device.synchronize()
    return time.perf_counter()


class Timers:
    """Named stopwatches: `timers("forward").start()`."""

    def __init__(self) -> None:
        self._timers: dict[str, _Timer] = defaultdict(_Timer)

    def __call__(self, name: str) -> _Timer:
        return self._timers[name]

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> None:
        times = (f"{name}: {self(name).elapsed(reset) * 1000 / normalizer:.2f}" for name in names)
        print_rank_0(" | ".join(["time (ms)", *times]))
