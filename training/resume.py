"""Deciding whether a run starts from random weights, from pretrained weights or from a checkpoint."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import utils
from arguments import FINETUNE, GENERATE, PRETRAIN, TRAINING, Settings, flag_name
from arguments.inheriting import OBJECTIVE_FLAGS, completed, inherit, recorded_flags, with_fitted_schedule
from arguments.parser import starting_run
from engines.microbatch import global_batch_size
from engines.schedule import AnnealingLR
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.streaming import StreamedCheckpoint
from mastercopy.errors import DamagedCheckpoint
from mastercopy.functions import Result
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import unwrap
from mastercopy.runs.record import Progress, RunRecord
from mastercopy.runs.store import RunStore
from mastercopy.runs.tags import RunId
from mastercopy.runtime import ranks
from mastercopy.storage.location import Location, as_location
from model.backbone import LoraConfig
from model.initial_weights import load_initial_weights, start_prompt_from_words
from model.spec import ModelSpec, with_new_models_rate
from tasks.recorded import was_finetuned, with_recorded_task
from tasks.registry import with_task_defaults
from train_utils import UNUSED_OPTIMIZER, build_engine, draw_weights
from training import rerunning, run_history
from training.continuing import continued_settings, report_changes
from training.job import Job
from training.log_files import FINAL_RESULTS
from training.pretraining_data import recorded_corpus
from training.rerunning import AnotherRun
from training.run_log import summary_folder


class Mode(Enum):
    NEW = auto()  # starts at iteration 0, with its sources' weights or with random ones
    LOAD = auto()  # continues the checkpoint of --load
    RESUME = auto()  # continues the run's own latest checkpoint, under --resume


class DamagedOnLoading(DamagedCheckpoint):
    """Damage that showed only as the model was loaded. Nothing on the disk has been changed yet."""


@dataclass(frozen=True)
class RunStart:
    """The weights or checkpoint that a run starts from, and their loading. Every rank must call each method."""

    args: Settings  # the command's flags, plus those inherited from a checkpoint
    mode: Mode = Mode.NEW
    pretrained: Source | None = None
    loaded: Source | None = None  # from --load or --resume; loaded on top of `pretrained`
    folder: RunStore | None = None  # the run's checkpoint folder; locked if the run saves
    asked: dict[str, Any] = field(default_factory=dict)  # flags given by this and the run's earlier commands

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.pretrained, self.loaded) if source]

    @property
    def checkpoint(self) -> Source | None:
        """The checkpoint whose optimizer, schedule and data position the run continues. None for a new run."""
        return None if self.mode is Mode.NEW else self.loaded

    @property
    def checkpoint_folder(self) -> Location | None:
        return as_location(self.checkpoint.location) if self.checkpoint else None

    @property
    def record(self) -> RunRecord:
        """The metadata of the checkpoint being continued. Empty for a new run."""
        return RunRecord.of(self.checkpoint) if self.checkpoint else RunRecord()

    def started_from(self) -> str | None:
        """Return a fingerprint of the run's initial weights, or None if they were random."""
        if self.checkpoint or not self.sources:
            return self.record.started_from
        return ranks.run_on_rank_0(partial(rerunning.weights_fingerprint, self.sources))

    def check_and_read_progress(self, flags: dict[str, Any], job: Job) -> Progress:
        """Return the checkpoint's iteration and data position, or zeros for a new run.

        Raise or warn if the data has changed since the checkpoint, and log the `flags` that have changed.
        """
        args, record = self.args, self.record
        if not self.checkpoint:
            return Progress()
        if record.progress is None:  # checkpoints from the 2021 code or a user's script have only the iteration
            updates = (record.schedule or {}).get("num_iters", 0)
            return Progress(record.iteration, record.iteration * global_batch_size(args), updates=updates)
        if changed := ", ".join(job.changed_data(record)).replace("--task", "--task (or its pattern)"):
            problem = f"{changed} changed since {self.checkpoint.location} was saved."
            # A corpus that changed under the same name may be an accident, so it never starts a new run.
            is_renamed = list(args.train_data or args.data_path) != recorded_corpus(record)
            if args.resume_if_same and (args.program == FINETUNE or is_renamed):
                raise AnotherRun("task or data")
            if self.mode is Mode.RESUME or args.program == FINETUNE:
                raise MastercopyError(f"{problem} Restore that, or start a new run under another --experiment-name.")
            ranks.warn(problem)
        is_over = self.mode is Mode.RESUME and job.trains and job.is_finished(record.progress)
        report_changes(self.checkpoint, flags, args, is_over)
        if self.mode is Mode.RESUME and args.load and not args.resume_if_same:
            ranks.log(f"Notice: --load {args.load} is unused: --resume continues this run's latest checkpoint.")
        return record.progress

    def load(self, state: utils.RunState, label_tokens: Sequence[int] = (), keeps_head: bool = True) -> None:
        """Load or initialise the weights, and restore the rest of `state` for a continued run. Close the sources."""
        args = self.args
        config = unwrap(state.model).config
        if not self.sources:
            if config.lora:
                ranks.warn("LoRA freezes the model's random weights. Give --load-pretrained, or drop --lora-rank.")
            draw_weights(LiveState(state.model, state.optimizer), args.seed)
        for source in self.sources:
            try:
                with source.blaming_damage():
                    if source is self.checkpoint and args.program != GENERATE:
                        utils.load_run(state, source, args)
                    else:
                        load_initial_weights(LiveState(state.model, state.optimizer), source, args, keeps_head)
            except DamagedCheckpoint as error:
                raise DamagedOnLoading(str(error)) from error
            if source is self.pretrained and source.has_optimizer and args.program in TRAINING:
                ranks.log(UNUSED_OPTIMIZER)
            source.close()
        if args.continuous_prompt and args.prompt_init and config.prompt and self.mode is Mode.NEW:
            start_prompt_from_words(LiveState(state.model, state.optimizer), label_tokens, args)

    def model_for_inference(self, spec: ModelSpec) -> nn.Module:
        model = build_engine(self.args, spec, trains=False).model
        state = utils.RunState(model, None, None, None)
        try:
            self.load(state)
        except DamagedOnLoading:
            self._verified().load(state)
        return model

    def _verified(self) -> "RunStart":
        """Open the checkpoints again, verified and if possible mended. Weights of another format are already loaded."""

        def reopen(source: Source | None) -> Source | None:
            if not isinstance(source, StreamedCheckpoint):
                return None
            return utils.open_source(source.location, needs_optimizer=False, base=self.args.load_pretrained)

        return replace(self, pretrained=reopen(self.pretrained), loaded=reopen(self.loaded) or self.loaded)

    def adapt_schedule(self, schedule: AnnealingLR, job: Job, progress: Progress) -> None:
        """Refit a continued run's learning-rate schedule if the run is shorter or the global batch size changed."""
        args = self.args
        record = self.record
        before = record.global_batch_size
        now = global_batch_size(args)
        length = args.lr_decay_iters or job.iterations
        warmup = min(args.warmup, 0.5)
        if before in (None, now):
            if record.progress and length < (record.flags["lr_decay_iters"] or record.flags["train_iters"]):
                schedule.warmup_iter = min(schedule.warmup_iter, warmup * length)
                schedule.step(schedule.num_iters)
            return
        change = f"the global batch changes from {before} to {now} samples."
        if record.progress and record.schedule and not args.no_load_lr_scheduler:
            old_decay_iters = record.flags["lr_decay_iters"]
            old_length = max(1, old_decay_iters or record.flags["train_iters"]) + record.schedule.get("added_iters", 0)
            done = record.schedule["num_iters"] / old_length
            by_samples = job.fraction_done(progress)
            steps_left: float = job.steps_left(progress)
            if not args.lr_decay_iters:
                done = done if by_samples is None else by_samples
            elif by_samples is None or args.lr_decay_iters != old_decay_iters:
                steps_left = args.lr_decay_iters - progress.iteration
            else:  # the run is measured in samples, so the schedule keeps its length in samples
                steps_left = (old_length - record.schedule["num_iters"]) * (before / now)
            if done < 1 and steps_left > 0:
                schedule.resume_at(done, warmup, steps_left)
                change += " The rate goes on from where it was, and its schedule is spread over the steps left."
        ranks.log(f"Notice: {change}")

    def archive_other_checkpoints(self, job: Job) -> tuple[RunId | None, bool]:
        """Archive the checkpoints in the run's folder that are not part of this run's history. Call after `load`.

        Return the run's id, and whether the continued checkpoint is in the run's folder.
        """
        is_resumed = self.mode is Mode.RESUME
        folder = self.folder
        if not (folder and job.trains):
            return None, is_resumed
        archive = "damaged" if is_resumed else "superseded"
        archive_old = partial(run_history.archive_old_checkpoints, folder, self.checkpoint_folder, archive)
        run, is_here = ranks.run_on_rank_0(archive_old)
        if is_resumed and self.checkpoint_folder:
            run_history.check_best(folder, self.checkpoint_folder, self.args.load_pretrained)
        return RunId(*run), is_here


def run_from_start(run: Callable[[RunStart], Result], args: Settings) -> Result:
    """Call `run` with the run's start, whose checkpoints are read only once. Every rank must call this.

    If one turns out to be damaged, begin again and verify them first, so as to mend it or take an earlier one.
    """
    with suppress(DamagedOnLoading), decide_start(args, verifies_first=False) as start:
        return run(start)
    gc.collect()  # frees the first attempt's model
    ranks.log("Notice: a checksum did not match, so the run starts again and verifies its checkpoints first.")
    with decide_start(args) as start:
        return run(start)


@contextmanager
def decide_start(args: Settings, verifies_first: bool = True) -> Iterator[RunStart]:
    """Lock the run's folder for the duration of the block, and yield the `RunStart`.

    `--resume` takes the folder's latest checkpoint, if any. Otherwise `--load` and `--load-pretrained` decide.
    """
    own = utils.run_folder(args) if args.save else None
    saves = not with_task_defaults(args, has_lora=False).only_scores or (args.epochs is None and args.load)
    folder = own if saves or args.resume else None
    with folder.locked(resuming=args.resume) if folder else nullcontext():
        if "save" in args.explicit and not (args.no_save or args.resume or args.overwrite or args.load):
            _refuse_used_folder(args, folder)
        latest = None
        if folder and args.resume:
            latest = run_history.latest_checkpoint(folder, args.load_pretrained, verifies_first)
        start = RunStart(args, Mode.RESUME, loaded=latest) if latest else start_from_flags(args, verifies_first)
        try:
            asked = rerunning.asked_of(args)
            if latest:
                _check_same_run(args, latest)
                asked = (start.record.asked or {}) | asked
            yield replace(start, args=_completed(start, own), folder=own, asked=asked)
        finally:
            for source in start.sources:
                source.discard()


def _completed(start: RunStart, folder: RunStore | None) -> Settings:
    args = start.args
    origin = f"{folder.path} holds no run to resume." if folder and args.resume and not args.resume_if_same else ""
    if args.program == FINETUNE and not start.checkpoint:
        has_adapters = start.sources and LoraConfig.recorded(RunRecord.of(start.sources[-1]).model or {})
        args = with_task_defaults(args, bool(args.lora_rank if args.is_set("lora_rank") else has_adapters))
    if start.checkpoint:
        args = continued_settings(args, start.checkpoint, is_own=start.mode is Mode.RESUME)
    elif start.sources and args.program == FINETUNE:
        args = with_recorded_task(args, start.sources[-1])
    elif start.sources:  # further pretraining of a GLM inherits its objective
        recorded = recorded_flags(RunRecord.of(start.sources[-1]))
        args = inherit(args, recorded, OBJECTIVE_FLAGS) if recorded.get("block_lm") else args
    elif args.program == PRETRAIN:
        args = with_new_models_rate(args)
    elif origin and args.program == FINETUNE and not args.task:
        raise MastercopyError(f"--task is missing. {origin}")
    if args.inherited:
        origin = f"What the command leaves out comes from {start.sources[-1].location}."
    return completed(with_fitted_schedule(args, start.record.flags), origin)


def _check_same_run(args: Settings, latest: Source) -> None:
    """Refuse to resume a run that began with other weights or, under `--resume-if-same`, with other flags."""
    record = RunRecord.of(latest)
    if args.resume_if_same and (changed := rerunning.differences(args, record)):
        raise AnotherRun(", ".join(map(flag_name, changed)))
    if args.resume_if_same and (not record.has_optimizer or was_finetuned(latest) != (args.program == FINETUNE)):
        raise AnotherRun("kind of checkpoint")
    model = args.starting_model
    is_renamed = args.load_pretrained not in (None, record.flags.get("load_pretrained"))
    # Skip the check for a hub model (no new download), and for a model that this run has archived.
    is_at_hand = model and starting_run(args) != args.experiment_name and ranks.run_on_rank_0(Path(model).exists)
    may_differ = is_renamed or is_at_hand
    found = _starting_fingerprint(args, record.started_from) if record.started_from and may_differ else None
    is_other = found != record.started_from if found else is_renamed
    if is_other and args.resume_if_same:
        raise AnotherRun("starting model")
    if is_other and found:
        problem = f"{latest.location} did not start from the weights that are now in {model}"
        raise MastercopyError(f"{problem}. To go on, leave that flag out. Or replace --resume by --overwrite.")
    if is_other:
        ranks.warn(f"--load-pretrained {model} is unused: the resumed run did not start from it.")


def _starting_fingerprint(args: Settings, expected: str) -> str | None:
    """Fingerprint the starting weights that the flags name. Return None if they cannot be opened."""
    with suppress(MastercopyError), ExitStack() as opened:
        start = start_from_flags(args)
        for source in start.sources:
            opened.callback(source.discard)
        fingerprint = start.started_from()
        for source in start.sources if fingerprint != expected else ():
            source.verify()  # damaged weights are not another model
        return fingerprint
    return None


def start_from_flags(args: Settings, verifies_first: bool = False) -> RunStart:
    pretrained = utils.open_pretrained(args, verifies_first)
    loaded = utils.open_loaded(args, verifies_first) if args.load else None
    continues = loaded and not utils.loads_only_weights(args, loaded)
    return RunStart(args, Mode.LOAD if continues else Mode.NEW, pretrained, loaded)


def _refuse_used_folder(args: Settings, folder: RunStore | None) -> None:
    has_checkpoints = folder and ranks.run_on_rank_0(folder.tags)
    if has_checkpoints or ranks.run_on_rank_0((summary_folder(args) / FINAL_RESULTS).exists):
        used = folder.path if folder and has_checkpoints else summary_folder(args)
        raise MastercopyError(
            f"{used} holds an earlier run. Add --resume to continue it or --overwrite to start afresh "
            "(nothing is deleted), or change --experiment-name."
        )
