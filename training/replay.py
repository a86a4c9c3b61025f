"""Training a `--deterministic` run again from a checkpoint, and comparing it with what the run logged and saved."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arguments import FINETUNE, flag_name
from arguments.config_file import ORIGIN
from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.saving import CheckpointWriter, save_to
from mastercopy.errors import DamagedCheckpoint, MastercopyError
from mastercopy.live.state import LiveState
from mastercopy.runs.locating import run_at
from mastercopy.runs.record import RunRecord
from mastercopy.runs.tags import RunId
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.atomic_folder import FolderDraft
from mastercopy.storage.disk import CHECKSUM
from mastercopy.storage.location import Location, as_location
from model.spec import ModelSpec, resolve_model_spec
from tasks.recorded import task_maker
from train_utils import build_engine, build_schedule
from training import determinism
from training.batches import Batches
from training.checkpointer import Checkpointer, new_shared_files
from training.finetuning import Finetuning
from training.job import Job
from training.log_files import DIGESTS, DigestLog, digest_logs
from training.loop import Trainer
from training.pretraining import Pretraining
from training.process import configure_process
from training.rerunning import UPKEEP_FLAGS
from training.resume import RunStart
from training.run_log import RunLog
from utils import RunState, describe_run

_CHANGING_BITS = {"deterministic", "zero_stage", "model_parallel_size", "compile", "reference_kernels"}
_HARMLESS_FLAGS = UPKEEP_FLAGS - _CHANGING_BITS | {"load", "load_pretrained", "finetune", "gradient_accumulation_steps"}


class _UnwrittenLog(RunLog):
    def _on_disk(self, action: Callable[[], None], is_claimed: bool = True) -> None:
        """Write nothing. The log still prints, and keeps the sums that a checkpoint records."""


class _NoSaves(Checkpointer):
    def save_best(self) -> None:
        """Keep no weights. A replay ends before the final evaluation, which would need them."""


@dataclass(frozen=True)
class Replay:
    """Replays the steps from a checkpoint up to `last`. It writes nothing but `output`."""

    last: int
    logs: Path  # the run's summary folder
    output: Location | None

    def run(self, start: RunStart) -> None:
        """Raise at the first difference from the run. Every rank must call this."""
        record = start.record
        log = DigestLog(*ranks.run_on_rank_0(lambda: self._log_of(record)))
        digests = dict(log.digests)
        saved = ranks.run_on_rank_0(lambda: self._saved(start))
        if not (digests or saved or self.output):
            problem = f"the run has no checkpoint of step {self.last}, and {log.path} has none of these steps"
            raise MastercopyError(f"there is nothing to compare: {problem}. Give --summary-dir, or --output.")
        trainer = self._trainer(start)
        progress = trainer.progress
        if progress.owes_validation:
            trainer.validate()
        while progress.iteration < self.last:
            self._require_steps_left(trainer.job.steps_left(progress), progress.iteration)
            trainer.step()
            if (logged := digests.get(progress.iteration, progress.digest)) != progress.digest:
                found = f"its gradients' digest is {progress.digest}, and {log.path} has {logged}"
                cause = _changed_settings(record, log.config | log.config.get(ORIGIN, {}))
                raise MastercopyError(f"step {progress.iteration} is the first that differs: {found}.{cause}")
            trainer.validate_and_save()
        if digests:
            ranks.log(f"The digests of {len(digests)} step(s) are those in {log.path}.")
        if unlogged := self.last - record.iteration - len(digests):
            problem = f"{unlogged} step(s) were not compared, as {log.path} lacks them"
            ranks.warn(f"{problem}. If the log has moved, give --summary-dir.")
        if saved:
            self._compare(trainer, record, *saved)
        if self.output:
            self._write(trainer, record, self.output)

    def _log_of(self, record: RunRecord) -> DigestLog:
        """Return the run's log, with only the steps to replay.

        Runs of one name share a summary folder, and a run that was set back has a log of each history.
        """
        assert record.progress
        name = (record.run or {}).get("name")
        for log in digest_logs(self.logs):
            is_own = log.config.get(ORIGIN, {}).get("run", name) == name
            wanted = [(step, digest) for step, digest in log.digests if record.iteration < step <= self.last]
            if is_own and wanted and dict(log.digests).get(record.iteration) == record.progress.digest:
                return log._replace(digests=wanted)
        return DigestLog(str(self.logs / DIGESTS), [], {})

    def _saved(self, start: RunStart) -> tuple[str, dict[str, Any]] | None:
        """Return the place and the manifest of the run's own checkpoint of the last step, if it has one."""
        assert start.checkpoint_folder
        folder = run_at(start.checkpoint_folder.parent)
        for tag in reversed(folder.checkpoints()):
            if tag.has_manifest and tag.iteration == self.last and tag.run == RunId.of(start.record.run):
                return str(folder.path / tag.name), manifest.read(folder.folder(tag.name))
        return None

    def _trainer(self, start: RunStart) -> Trainer:
        args = start.args
        configure_process(args)
        spec, job = _job(start)
        if changed := ", ".join(Job.changed_data(job, start.record)):  # pretraining's own would allow other weights
            raise MastercopyError(f"{changed} changed since the checkpoint was saved. Restore that, or give its path.")
        progress = start.record.progress
        assert progress
        self._require_steps_left(job.steps_left(progress), progress.iteration)
        determinism.prepare(args, start.record)
        engine = build_engine(args, spec)
        schedule = build_schedule(engine.optimizer, args, job.iterations)
        state = RunState(engine.model, engine.optimizer, schedule, engine.scaler)
        start.load(state)
        checkpointer = _NoSaves(args, state, progress, start.record, run=None, folder=None)
        log = _UnwrittenLog(args, progress, self.last)
        return Trainer(args, spec, job, Batches(job, spec), engine, schedule, progress, checkpointer, log)

    def _require_steps_left(self, steps_left: int, iteration: int) -> None:
        if iteration + steps_left < self.last:
            problem = f"by the checkpoint's settings, the run ends at step {iteration + steps_left}"
            raise MastercopyError(f"{problem}. Lower --to. If the run was made longer, replay a checkpoint after that.")

    def _compare(self, trainer: Trainer, record: RunRecord, place: str, saved: dict[str, Any]) -> None:
        """Compare the weights and moments with the checksums of a saved checkpoint, and verify its files."""
        live = LiveState(trainer.engine.model, trainer.engine.optimizer)
        writer = CheckpointWriter(FolderDraft(Path(str(self.last))), live, {}, shared=new_shared_files())
        writer.check_and_plan()
        stored = {name: entry[CHECKSUM] for name, entry in saved["files"].items()}
        differing = [name for name, checksum in writer.checksums().items() if stored.get(name) != checksum]
        if differing:
            problem = f"step {self.last} differs from the run's checkpoint {place}, in {', '.join(differing)}"
            later = saved["record"]["flags"] | {"global_batch_size": saved["record"]["global_batch_size"]}
            cause = _changed_settings(record, later) or " No digest that was compared differs."
            raise MastercopyError(f"{problem}.{cause}")
        try:
            verified_record(place)
        except DamagedCheckpoint as error:
            problem = f"the replay gives what {place} was saved with, but that has since been damaged: {error}"
            if not self.output:
                raise MastercopyError(f"{problem} Add --output to bring it back.") from error
            ranks.warn(problem)
        else:
            ranks.log(f"The weights and moments are those of {place}, byte for byte.")

    def _write(self, trainer: Trainer, started: RunRecord, output: Location) -> None:
        """Write the checkpoint that the run would have saved. It records the run's flags, and not the replay's."""
        live = LiveState(trainer.engine.model, trainer.engine.optimizer)
        record = replace(started, iteration=self.last, progress=trainer.progress, rolling=False, tag=str(self.last))
        record = replace(record, presumed_flags=None, presumed_asked=None)
        record, files = describe_run(record, trainer.checkpointer.state, live, trainer.args)
        save_to(output, live, record.to_json(), files, shared=new_shared_files())
        ranks.log(f"Saved {output}")


def verified_record(place: str) -> RunRecord:
    """Verify a checkpoint, and return its record. Unlike a run's start, this mends no file. Every rank must call it."""
    with closing(open_native(as_location(place), verifies_first=False)) as source:
        source.verify()
        return RunRecord.of(source)


def _changed_settings(record: RunRecord, later: Mapping[str, Any]) -> str:
    """Return a sentence on the flags that the run changed after this checkpoint, or "" if none can change a bit."""
    before = record.flags | {"global_batch_size": record.global_batch_size}
    names = [name for name in before if name not in _HARMLESS_FLAGS and later.get(name, before[name]) != before[name]]
    changes = "; ".join(f"{flag_name(name)} {before[name]} -> {later[name]}" for name in names)
    return changes and f" The run later changed its settings ({changes}), so replay a checkpoint from after that."


def _job(start: RunStart) -> tuple[ModelSpec, Job]:
    spec = resolve_model_spec(start.args, start.sources, start.checkpoint)
    if start.args.program != FINETUNE:
        return spec, Pretraining(start.args, spec, start.record)
    job = Finetuning(start.args, spec, task_maker(start.args, start.sources), start.sources)
    return job.task.model_spec, job
