"""Setting up a `Trainer`. The run's folders change only after its model has been built and loaded."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from arguments import report_unused_flags
from engines.microbatch import global_batch_size
from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.runs.locating import run_at
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.spec import ModelSpec, check_same_tuning
from train_utils import build_engine, build_schedule
from training import determinism, signals
from training.batches import Batches
from training.checkpointer import Checkpointer
from training.job import Job
from training.loop import Trainer
from training.resume import DamagedOnLoading, RunStart
from training.run_log import RunLog
from utils import RunState


@contextmanager
def build_trainer(spec: ModelSpec, job: Job, start: RunStart) -> Iterator[Trainer]:
    """Yield a trainer loaded from `start`. On exit, finish any background save and close the logs."""
    args = start.args
    flags = spec.flag_values(args) | job.flag_values()
    report_unused_flags(args.program, args.explicit, flags, job.task_flags)
    progress = start.check_and_read_progress(flags, job)
    if start.checkpoint:  # checked this late because the task decides the prompt's length
        check_same_tuning(args, spec.config, start.checkpoint)
    is_finished = job.is_finished(progress) and not progress.owes_validation
    last_iteration = job.iterations if job.is_finished(progress) else progress.iteration + job.steps_left(progress)
    hardware = determinism.prepare(args, start.record) if job.trains else None
    with closing(RunLog(args, progress, last_iteration)) as log:
        engine = build_engine(args, spec, job.trains)
        schedule = build_schedule(engine.optimizer, args, job.iterations) if job.trains else None
        state = RunState(engine.model, engine.optimizer, schedule, engine.scaler)
        record = RunRecord(has_optimizer=True, data=job.data, flags=flags, attend_padding=spec.attend_padding)
        record.global_batch_size = global_batch_size(args)
        record.task_file = job.task_file
        record.targets = job.targets
        record.blend = job.blend
        record.hardware = hardware
        record.asked = start.asked
        record.started_from = start.started_from() if job.trains and args.save else None  # this reads weights
        try:
            start.load(state, job.label_tokens, job.keeps_head)
        except DamagedOnLoading:
            engine.close()  # the run will build another
            raise
        if schedule and not is_finished:
            start.adapt_schedule(schedule, job, progress)

        run, continues_here = start.archive_other_checkpoints(job)
        log.begin(flags, run, keep_history=continues_here, is_finished=is_finished)
        checkpointer = Checkpointer(args, state, progress, record, run, start.folder)
        continued = start.checkpoint if continues_here and isinstance(start.checkpoint, OwnCheckpoint) else None
        if continued:
            checkpointer.share_files_of(continued)
        if start.folder and run:
            start.folder.begin(continued)
        if continues_here and is_finished:
            checkpointer.saved_iteration = progress.iteration
        if start.checkpoint_folder:
            if is_finished:
                limits = "--train-iters and --epochs count from the run's start"
                limits += ", and --early-stopping from its best epoch" if args.early_stopping else ""
                ranks.log(f"Notice: nothing is left to train. {limits}.")
            checkpointer.carry_over_best(run_at(start.checkpoint_folder.parent))
            log.best_results()
        if signals.is_listening():  # leave the garbage collector alone in a user's own process
            gc.freeze()  # scanning the libraries and the data would stall a step by 0.1 s
        try:
            yield Trainer(args, spec, job, Batches(job, spec), engine, schedule, progress, checkpointer, log)
        except BaseException:
            with suppress(Exception):  # let a background save finish, even after an error
                checkpointer.wait()
            raise
        finally:
            if signals.is_listening():
                gc.unfreeze()
            checkpointer.discard_unsaved_best()
        checkpointer.wait()
