"""How a run starts: from random weights, from pretrained ones, or from a checkpoint. Only this module decides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import utils
from arguments import FINETUNE, GENERATE, TRAINING, Settings, flag_name
from engines import random_state
from engines.microbatch import global_batch_size
from engines.schedule import AnnealingLR
from mastercopy import MastercopyError, ranks
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import unwrap
from mastercopy.remote.url import Location, as_location
from mastercopy.run_record import Progress, RunRecord
from mastercopy.run_store import RunStore
from mastercopy.sources.base import Source
from mastercopy.tags import RunId
from model.initial_weights import load_initial_weights, start_prompt_from_words
from train_utils import UNUSED_OPTIMIZER, draw_weights
from training import run_history
from training.job import Job
from training.log_files import FINAL_RESULTS
from training.run_log import summary_folder

_NOT_WORTH_LISTING = {"local_rank", "resume", "overwrite", "load", "load_pretrained", "exit_interval", "finetune"}


class Mode(Enum):
    """The three ways in which a run can start."""

    NEW = auto()  # at iteration 0, with the weights of its sources, or with random ones
    LOAD = auto()  # where the checkpoint of --load stood
    RESUME = auto()  # where its own latest checkpoint stood, under --resume


@dataclass(frozen=True)
class RunStart:
    """What a run starts from. Every rank must call each method."""

    mode: Mode = Mode.NEW
    pretrained: Source | None = None
    loaded: Source | None = None  # applied over `pretrained`
    folder: RunStore | None = None  # of the run's own checkpoints, and locked if it saves any

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.pretrained, self.loaded) if source]

    @property
    def checkpoint(self) -> Source | None:
        """The checkpoint that the run continues, with its optimizer, schedule and data position. None if it is new."""
        return None if self.mode is Mode.NEW else self.loaded

    @property
    def checkpoint_folder(self) -> Location | None:
        return as_location(self.checkpoint.location) if self.checkpoint else None

    def check_and_read_progress(self, args: Settings, flags: dict[str, Any], job: Job) -> Progress:
        """Return the checkpoint's iteration and data position, or zeros for a new run.

        It refuses or warns if the data has changed since, and lists the `flags` that have.
        """
        if not self.checkpoint:
            return Progress()
        record = RunRecord.of(self.checkpoint)
        location = self.checkpoint.location
        if args.program == FINETUNE and "--task" not in (record.data or {}):
            problem = f"{location} is not a finetuning run of ours, and cannot be continued"
            raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
        if record.progress is None:  # a 2021 checkpoint or a script's, which counted only iterations
            updates = (record.schedule or {}).get("num_iters", 0)
            return Progress(record.iteration, record.iteration * global_batch_size(args), updates=updates)
        _check_data(record, location, job, refuse=self.mode is Mode.RESUME or args.program == FINETUNE)
        _report_flags(record, flags, args)
        if self.mode is Mode.RESUME and args.load_pretrained not in (None, record.flags.get("load_pretrained")):
            ranks.warn(f"--load-pretrained {args.load_pretrained} is unused: the resumed run did not start from it.")
        if self.mode is Mode.RESUME and args.load:
            ranks.log(f"Notice: --load {args.load} is unused: --resume continues this run's latest checkpoint.")
        return record.progress

    def load(self, state: utils.RunState, args: Settings, label_tokens: Sequence[int] = ()) -> None:
        """Set the weights, and for a continued run the rest of `state` too. Then close the sources.

        `label_tokens` are for `--prompt-init`.
        """
        config = unwrap(state.model).config
        if not self.sources:
            if config.lora:
                ranks.warn("LoRA freezes the model's random weights. Give --load-pretrained, or drop --lora-rank.")
            draw_weights(LiveState(state.model, state.optimizer), args.seed)
        for source in self.sources:
            if source is self.checkpoint and args.program != GENERATE:
                utils.load_run(state, source, args)
            else:
                load_initial_weights(LiveState(state.model, state.optimizer), source, args)
            if source is self.pretrained and source.has_optimizer and args.program in TRAINING:
                ranks.log(UNUSED_OPTIMIZER)
            source.close()
        if args.continuous_prompt and args.prompt_init and config.prompt and self.mode is Mode.NEW:
            start_prompt_from_words(LiveState(state.model, state.optimizer), label_tokens, args.seed)

    def adapt_schedule(self, schedule: AnnealingLR, args: Settings, job: Job, progress: Progress) -> None:
        """Warn if the global batch is not the checkpoint's, and spread the rest of the schedule over the steps left."""
        before = _saved_global_batch_size(self.checkpoint) if self.checkpoint else None
        now = global_batch_size(args)
        if self.checkpoint is None or before in (None, now):
            return
        change = f"the global batch changes from {before} to {now} samples."
        record = RunRecord.of(self.checkpoint)
        if record.schedule and not args.no_load_lr_scheduler:
            old_decay_iters = record.flags["lr_decay_iters"]
            old_length = max(1, old_decay_iters or record.flags["train_iters"]) + record.schedule.get("added_iters", 0)
            done = record.schedule["num_iters"] / old_length
            by_samples = job.fraction_done(progress)
            steps_left: float = job.steps_left(progress)
            if not args.lr_decay_iters:
                done = done if by_samples is None else by_samples
            elif by_samples is None or args.lr_decay_iters != old_decay_iters:
                steps_left = args.lr_decay_iters - progress.iteration
            else:  # the run's length is in samples, so the schedule's stays so too
                steps_left = (old_length - record.schedule["num_iters"]) * (before / now)
            if done < 1 and steps_left > 0:
                schedule.resume_at(done, min(args.warmup, 0.5), steps_left)
                change += " The rate goes on from where it was, and its schedule is spread over the steps left."
        ranks.warn(f"{change} To keep the batch, give --global-batch-size {before}.")

    def archive_other_checkpoints(self, args: Settings, job: Job) -> tuple[RunId | None, bool]:
        """Move aside the checkpoints in the run's folder that it does not descend from. Call it after `load`.

        It returns the run's identity, and whether the checkpoint that it continues is in that folder.
        """
        is_resumed = self.mode is Mode.RESUME
        folder = self.folder
        if not (folder and job.trains):
            return None, is_resumed
        archive = "damaged" if is_resumed else "superseded"
        result = run_history.archive_old_checkpoints(folder, self.checkpoint_folder, archive)
        if is_resumed and self.checkpoint_folder:
            run_history.check_best(
                folder, self.checkpoint_folder, partial(utils.open_source, base=args.load_pretrained)
            )
        return result


@contextmanager
def decide_start(args: Settings, saves: bool = True) -> Iterator[RunStart]:
    """Lock the run's folder for the length of the block, and yield what the run starts from.

    `--resume` takes the folder's latest checkpoint. If there is none, or without it, the loading flags decide.
    """
    own = utils.run_folder(args) if args.save else None
    folder = own if saves or args.resume else None
    with folder.locked(resuming=args.resume) if folder else nullcontext():
        if not (args.resume or args.overwrite or args.load):
            _refuse_used_folder(args, folder)
        open_own = partial(utils.open_source, base=args.load_pretrained)
        latest = run_history.latest_checkpoint(folder, open_own) if folder and args.resume else None
        start = RunStart(Mode.RESUME, loaded=latest) if latest else start_from_flags(args)
        try:
            yield replace(start, folder=own)
        finally:
            for source in start.sources:
                source.discard()


def start_from_flags(args: Settings) -> RunStart:
    """Open what `--load-pretrained` and `--load` name."""
    pretrained = utils.open_pretrained(args)
    loaded = utils.open_loaded(args) if args.load else None
    continues = loaded and not utils.loads_only_weights(args, loaded)
    return RunStart(Mode.LOAD if continues else Mode.NEW, pretrained, loaded)


def _refuse_used_folder(args: Settings, folder: RunStore | None) -> None:
    has_checkpoints = folder and ranks.run_on_rank_0(folder.tags)
    if has_checkpoints or ranks.run_on_rank_0((summary_folder(args) / FINAL_RESULTS).exists):
        used = folder.path if folder and has_checkpoints else summary_folder(args)
        raise MastercopyError(
            f"{used} holds an earlier run. Add --resume to continue it or --overwrite to start afresh "
            "(nothing is deleted), or change --experiment-name."
        )


def _check_data(record: RunRecord, location: str, job: Job, refuse: bool) -> None:
    """Warn if the job's data is not what the checkpoint was trained on, or `refuse` to go on."""
    recorded = record.data or {}
    if record.run is None:  # the first release took fewer fingerprints
        recorded = job.data | recorded
    if changed := ", ".join(name for name, fingerprint in job.data.items() if recorded.get(name) != fingerprint):
        problem = f"{changed.replace('--task', '--task (or its pattern)')} changed since {location} was saved."
        if refuse:
            raise MastercopyError(f"{problem} Restore that, or start a new run under another --experiment-name.")
        ranks.warn(problem)


def _report_flags(record: RunRecord, flags: dict[str, Any], args: Settings) -> None:
    """List the flags whose values differ from the checkpoint's, but not those that follow from others."""
    is_derived = {"train_iters": args.program == FINETUNE, "gradient_accumulation_steps": args.global_batch_size}
    listed = {name for name in flags.keys() - _NOT_WORTH_LISTING if not is_derived.get(name)}
    before = {name: value for name, value in record.flags.items() if name in listed and value != flags[name]}
    if changes := "; ".join(f"{flag_name(name)} {value} -> {flags[name]}" for name, value in before.items()):
        ranks.log(f"Notice: changed since the checkpoint: {changes}.")


def _saved_global_batch_size(source: Source) -> int | None:
    """Return the checkpoint's global batch. For the first release's, it follows from the flags and the layout."""
    record = RunRecord.of(source)
    if record.global_batch_size:
        return record.global_batch_size
    saved_rng = source.attachment(random_state.FILE_NAME) if record.progress else None
    if not saved_rng:
        return None
    per_rank = record.flags["batch_size"] * record.flags["gradient_accumulation_steps"]
    return per_rank * random_state.saved_data_parallel_size(saved_rng)
