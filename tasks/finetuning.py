"""Finetuning on any task: epochs, validation, the best checkpoint and the result files."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np

from arguments import Settings
from arguments.settings import flag_name
from data_utils.tokenizer import Tokenizer
from mastercopy import publishing, ranks
from mastercopy.disk import checksum
from mastercopy.errors import CheckpointError, MastercopyError, did_you_mean
from mastercopy.live.state import LiveState
from mastercopy.loading import load_weights
from mastercopy.runfolder import RunFolder
from mastercopy.saving import Save
from mastercopy.sources.base import Source
from mastercopy.sources.native import NativeCheckpoint
from mastercopy.tags import BEST
from tasks.registry import TASK_SPECIFIC_FLAGS
from tasks.task import DEV, TEST, TRAIN, Task
from training.job import Job, Pass, Progress, global_batch_size, own_balanced_shares
from training.log_files import FINAL_RESULTS, PROVENANCE, RESULTS
from training.loop import Trainer
from training.origin import Origin, run_folder, summary_folder
from training.run_log import describe


class Finetuning(Job):
    def __init__(
        self, args: Settings, make_task: Callable[[Settings, Tokenizer], Task], tokenizer: Tokenizer, origin: Origin
    ) -> None:
        self._args = args
        self._continued = origin.continued
        with ranks.all_or_fail():
            self.task = task = make_task(args, tokenizer)
            self._check_flags()
            self._check_sources([source for source in (origin.pretrained, origin.loaded) if source])
            self._epochs = args.epochs or 0
            self._validates = self._epochs >= args.eval_epoch and not args.no_validation and bool(task.metric_names)
            self._final_split = self._choose_final_split()
            splits = dict.fromkeys([*[TRAIN] * bool(self._epochs), *[DEV] * self._validates, self._final_split])
            sizes = {split: task.load(split) for split in splits}
            if self._validates and not task.is_labelled(DEV):
                raise MastercopyError(f"{task.files(DEV)[0]} has no labels to validate on. Add --no-validation.")
            self.data = {"--task": task.identity()}
            read = [Path(str(args.task)), *(path for split in splits for path in task.files(split))]
            self._checksums = {path: checksum(path) for path in read if path.is_file()}
            for split in (split for split in splits if split != TEST):
                self.data[f"the {split} data"] = " ".join(self._checksums[path] for path in task.files(split))
                self.data |= task.fingerprints(split)
        self._size = sizes.get(TRAIN, 0)
        self.iterations = self._epochs * math.ceil(self._size / global_batch_size(args))
        # Without --save the best weights still have to be somewhere until the final evaluation.
        self._best = run_folder(args).path / BEST if args.save else summary_folder(args) / ".best"

    def _check_flags(self) -> None:
        args, task = self._args, self.task
        if task.trains and args.epochs is None:
            raise MastercopyError("--epochs is missing. Give the number of epochs, or 0 to only evaluate.")
        if args.epochs and not task.trains:
            raise MastercopyError(f"--task {args.task} only evaluates. Give --epochs 0.")
        self._metric = args.validation_metric or next(iter(task.metric_names), "")
        if self._metric and self._metric not in task.metric_names:
            raise MastercopyError(
                f"--validation-metric {self._metric} is not among the task's: {', '.join(task.metric_names)}."
                + did_you_mean(self._metric, task.metric_names)
            )
        if idle := [
            flag_name(name) for name in TASK_SPECIFIC_FLAGS if name in args.explicit and name not in task.own_flags
        ]:
            ranks.log(f"Notice: no effect on this task: {', '.join(idle)}.")

    def _check_sources(self, sources: list[Source]) -> None:
        args, task = self._args, self.task
        from_2021 = any(source.record.get("from_2021") for source in sources)
        if from_2021 and "attend_padding" in task.own_flags and not args.attend_padding:
            ranks.log("Notice: models finetuned in 2021 attended to padding. --attend-padding restores that.")
        heads = {info.shape for source in sources if (info := source.tensors.get("multichoice_head.bias"))}
        if task.num_classes and not args.epochs and (task.num_classes,) not in heads:
            raise MastercopyError("there is no trained classifier head to evaluate. Add --cloze-eval, or train one.")
        if not sources:
            ranks.warn("the model starts from random weights. Give --load-pretrained to start from trained ones.")

    def _choose_final_split(self) -> str:
        if self._args.eval_valid:
            return DEV
        files = self.task.files(TEST)
        named = self._args.test_data and "test_data" in self.task.own_flags
        if files and (named or any(path.exists() for path in files)):
            return TEST
        if files:
            ranks.log(f"Notice: there is no {files[0]}, so the run ends with the validation split.")
        return DEV

    def begin(self, trainer: Trainer) -> None:
        """A continued run keeps its best, wherever that checkpoint is still to be had."""
        best = trainer.progress.best
        if best and self._continued and not ranks.run_on_rank_0(lambda: self._holds_best(best["iteration"])):
            try:
                self._copy_best(trainer, RunFolder(self._continued.parent), best["iteration"])
            except CheckpointError as error:
                ranks.warn(f"the best so far ({describe(best['metrics'])}) is forgotten: {error}")
                trainer.progress.best = None
        self._write_best_results(trainer)

    def _holds_best(self, iteration: int) -> bool:
        present = run_folder(self._args).describe(BEST) if self._args.save else None
        if present and present.iteration != iteration:
            raise CheckpointError(
                f"{self._best} holds iteration {present.iteration}, but this run's best is that of {iteration}. "
                "Put that one back, or move this one out of the folder."
            )
        return present is not None

    def _copy_best(self, trainer: Trainer, folder: RunFolder, iteration: int) -> None:
        def names() -> list[str]:
            run = folder.identity()
            own = [tag for tag in folder.checkpoints() if tag.name == BEST or tag.belongs_to(run)]
            return [tag.name for tag in own if tag.iteration == iteration]

        if not (found := ranks.run_on_rank_0(names)):
            raise CheckpointError(f"{folder.path} no longer holds its iteration, {iteration}.")
        source = NativeCheckpoint(folder.folder(BEST if BEST in found else found[-1]))
        record = source.record | {"run": trainer.run and trainer.run._asdict(), "tag": BEST, "rolling": False}
        Save(self._best, source, record, source.attachments()).now()

    def is_finished(self, progress: Progress) -> bool:
        return progress.samples >= self._epochs * self._size

    def steps_left(self, progress: Progress) -> int:
        if self.is_finished(progress):
            return 0
        epoch, start = divmod(progress.samples, self._size)
        size = global_batch_size(self._args)
        return math.ceil((self._size - start) / size) + (self._epochs - epoch - 1) * math.ceil(self._size / size)

    def share_done(self, progress: Progress) -> float:
        return progress.samples / (self._epochs * self._size)

    def next_step(self, progress: Progress) -> tuple[int, list[Pass]]:
        epoch, start = divmod(progress.samples, self._size)
        examples = _order(self._args.seed, epoch, self._size)[start : start + global_batch_size(self._args)]
        shares = own_balanced_shares(examples, self.task.training_length, self._args.gradient_accumulation_steps)
        return len(examples), [self.task.training_pass(share, epoch) for share in shares]

    def after_step(self, trainer: Trainer) -> None:
        args, (epochs, into_epoch) = self._args, divmod(trainer.progress.samples, self._size)
        if into_epoch:
            return
        if self._validates and epochs % args.eval_epoch == 0:
            self._validate(trainer, epochs - 1)
        last_without_best = epochs == self._epochs and not trainer.progress.best
        if epochs % args.save_epoch == 0 or last_without_best:
            trainer.save()
        elif args.resume:
            trainer.save(rolling=True)

    def _validate(self, trainer: Trainer, epoch: int) -> None:
        metrics, progress = self.task.evaluate(trainer.model, DEV).metrics, trainer.progress
        trainer.log.validation(f"Validation after epoch {epoch + 1} of {self._epochs}", metrics)
        if best := progress.best:
            # Weights that overflows kept untrained give way to the first that are trained, whatever their score.
            was_untrained = best.get("updates") == 0 and best["skipped"] and trainer.updates > 0
            if not (was_untrained or metrics[self._metric] > best["metrics"][self._metric]):
                return
        progress.best = {"metrics": metrics, "epoch": epoch, "iteration": progress.iteration}
        progress.best |= {"updates": trainer.updates, "skipped": trainer.schedule.num_iters < progress.iteration}
        if self._args.save:
            trainer.save(BEST)
        else:
            Save(self._best, LiveState(trainer.model, trainer.optimizer), {}, with_optimizer=False).now()
        self._write_best_results(trainer)

    @staticmethod
    def _write_best_results(trainer: Trainer) -> None:
        if best := trainer.progress.best:
            trainer.log.write(
                RESULTS, json.dumps({**best["metrics"], "type": "validation", "epoch": best["epoch"]}) + "\n"
            )

    def evaluate_best(self, trainer: Trainer) -> None:
        best = trainer.progress.best
        trainer.wait_for_save()
        if best and best["iteration"] != trainer.progress.iteration:
            load_weights(LiveState(trainer.model, trainer.optimizer), NativeCheckpoint(self._best))
        if best and best.get("updates") == 0 and trainer.updates:
            ranks.warn(f"no later epoch beat epoch {best['epoch'] + 1}, by which the weights had not yet changed.")
        if best and not self._args.save:
            ranks.run_on_rank_0(lambda: publishing.remove(self._best))
        metrics, files = self.task.evaluate(trainer.model, self._final_split)
        for name, text in files.items():
            trainer.log.write(name, text)
        provenance = {
            "updates": (best or {}).get("updates", trainer.updates) if self._epochs else None,
            "global_batch_size": global_batch_size(self._args) if self._epochs else None,
            "data": self.data,
            "files": {str(path.absolute()): value for path, value in self._checksums.items()},
        }
        trainer.log.write(PROVENANCE, json.dumps(provenance, indent=1) + "\n")
        trainer.log.write(FINAL_RESULTS, json.dumps({**metrics, "type": "test"}) + "\n")
        split = "test" if self._final_split == TEST else "validation"
        weights = f", with the weights of epoch {best['epoch'] + 1}" if best else ""
        ranks.log(f"Final evaluation on the {split} split{weights}: {describe(metrics) or 'nothing to score'}.")
        ranks.log(f"Results and predictions are in {trainer.log.folder}")


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
