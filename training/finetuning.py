"""The finetuning job: running epochs, validating, picking the best weights and writing results."""

import codecs
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from arguments import Fact, Settings, report_lack
from arguments.inheriting import OBJECTIVE_FLAGS
from arguments.parser import with_values
from engines.microbatch import Division, Microbatch, global_batch_size
from mastercopy.checkpoint.source import Source
from mastercopy.errors import MastercopyError, did_you_mean
from mastercopy.runs.record import Best, Progress, RunRecord
from mastercopy.runtime import ranks
from mastercopy.storage.disk import checksum
from model.backbone import PromptConfig
from model.spec import ModelSpec
from tasks.evaluation import compare_with_majority
from tasks.metrics import Metric, merit
from tasks.recorded import check_trained_for
from tasks.registry import MakeTask
from tasks.task import DEV, TEST, TRAIN, Evaluation
from training.cadence import Cadence
from training.job import Job
from training.log_files import FINAL_RESULTS, PROVENANCE
from training.run_log import RunLog, format_metrics

_LOSS = Metric.LOSS.key


class Finetuning(Job):
    """Trains on a task. The constructor reads and checks all data, before the model is built."""

    def __init__(self, args: Settings, spec: ModelSpec, make_task: MakeTask, sources: Sequence[Source]) -> None:
        self._args = args
        self.trains = not args.only_scores
        record = RunRecord.of(sources[-1]) if sources else RunRecord()
        self._recorded_data = record.data or {}
        # Keep the pretraining objective's flags in the checkpoints, in case the model is pretrained further.
        self._objective = {name: value for name, value in record.flags.items() if name in OBJECTIVE_FLAGS}
        with ranks.all_or_fail():
            self.task = make_task(args, spec)
            self._metric = args.validation_metric or next(iter(self.task.metric_names), "")
            self._check_flags()
            self._check_sources(sources, record)
            self._validates = Cadence.ever_validates(args) and not args.no_validation and bool(self._metric)
            self._final_split = self._choose_final_split()
            self._size = self._load_splits().get(TRAIN, 0)
        self._cadence = Cadence(with_values(args, self.task.flag_values()), self._size, global_batch_size(args))
        if not self._validates:
            report_lack(args, Fact.VALIDATION)
        if not self._validates and self._final_split == TEST and "valid_data" in self.task.own_flags:
            report_lack(args, Fact.VALIDATION_SPLIT)
        if self.trains and not (self._metric or args.no_validation):
            report_lack(args, Fact.METRIC)
        self.task_file = self.task.task_file
        self.targets = self.task.recorded_targets()
        self.keeps_head = not self.trains or self.task.keeps_head(record)
        self.label_tokens = self.task.label_tokens
        self.task_flags = self.task.own_flags
        self.iterations = self._cadence.steps_left(Progress())

    def _check_flags(self) -> None:
        names = list(dict.fromkeys([*self.task.metric_names, *[_LOSS] * self.task.trains]))
        if self.task.trains and self._args.epochs is None and not self.trains:
            raise MastercopyError("--epochs is missing. Give the number of epochs, or 0 to only evaluate.")
        if self.trains and not self.task.trains:
            raise MastercopyError(f"--task {self._args.task} only evaluates. Give --epochs 0.")
        if self._metric and self._metric not in names:
            hint = did_you_mean(self._metric, names)
            raise MastercopyError(f"--validation-metric {self._metric} is not one of {', '.join(names)}.{hint}")

    def _check_sources(self, sources: Sequence[Source], record: RunRecord) -> None:
        task = self.task
        if not self.trains and sources:
            check_trained_for(sources[-1], task)
            return
        if not self.trains and task.num_classes:
            raise MastercopyError("there is no trained classifier head to evaluate. Add --cloze-eval, or train one.")
        keeps_prompt = task.prompt and task.prompt == PromptConfig.recorded(record.model or {})
        if keeps_prompt and (record.data or {}).get("--task", task.identity()) != task.identity():
            trained_with = f"--task {record.flags.get('task')} --pattern-id {record.flags.get('pattern_id')}"
            ranks.warn(f"the checkpoint's prompt was trained with {trained_with}, and this task or pattern differs.")
        if not sources:
            ranks.warn("the model starts from random weights. Give --load-pretrained to start from trained ones.")

    def _choose_final_split(self) -> str | None:
        """Choose the split for the final evaluation. Return None if a `--no-validation` run has no such split."""
        args = self._args
        if args.eval_valid:
            return DEV
        if self._is_there(TEST, args.test_data, "test_data"):
            return TEST
        if self.trains and args.no_validation and not self._is_there(DEV, args.valid_data, "valid_data"):
            return None
        if files := self.task.files(TEST):
            ranks.log(f"Notice: there is no {files[0]}, so the run ends with the validation split.")
        return DEV

    def _is_there(self, split: str, named: Sequence[str], flag: str) -> bool:
        return bool(named and flag in self.task.own_flags) or any(path.exists() for path in self.task.files(split))

    def _name_of(self, split: str) -> str:
        """Name a split by how its files were really used: "training", "validation" or "test"."""
        args = self._args
        is_chosen = args.few_superglue or args.test_data or args.valid_data
        is_share = split == DEV and self.task.holds_out
        if (is_chosen or is_share) and "test_data" in self.task.own_flags:
            own = {self._checksums[path] for path in self.task.files(split)}
            used = self.data if self.trains else self._recorded_data
            uses = [("training", TRAIN), ("validation", DEV)]
            # A share of the training files is unseen only if the run that trained on them held it out too.
            for name, other in reversed(uses) if is_share else uses:
                if own.intersection(used.get(f"the {other} data", "").split()):
                    return name
        return "validation" if split == DEV else "test"

    def flag_values(self) -> dict[str, Any]:
        return super().flag_values() | self._objective | self.task.flag_values()

    def _load(self, split: str) -> int:
        if split == DEV and self.trains and not self._is_there(DEV, self._args.valid_data, "valid_data"):
            other = ", give --valid-data" if "valid_data" in self.task.own_flags else ""
            if not self.task.files(DEV):
                raise MastercopyError("--eval-valid has nothing to score. Give --valid-data, or drop --no-validation.")
            problem = f"there is no validation split, such as {self.task.files(DEV)[0]}"
            remedy = "drop --eval-valid" if self._args.no_validation else "add --no-validation"
            raise MastercopyError(f"{problem}. Put one there{other}, or {remedy}.")
        return self.task.load(split)

    def _load_splits(self) -> dict[str, int]:
        """Read and fingerprint the splits that the run needs. Return each split's size."""
        task = self.task
        needed = {TRAIN: self.trains, DEV: self._validates, TEST: False}
        sizes = {split: self._load(split) for split in needed if needed[split] or split == self._final_split}
        task.fit_lengths()
        if self._validates and not task.is_labelled(DEV):
            raise MastercopyError(f"{task.files(DEV)[0]} has no labels to validate on. Add --no-validation.")
        paths = [Path(str(self._args.task)), *(path for split in sizes for path in task.files(split))]
        self._checksums = {path: checksum(path) for path in paths if path.is_file()}
        self.data = {"--task": task.identity()}
        encoding = codecs.lookup(self._args.data_encoding).name
        for split in (split for split in sizes if split != TEST):
            parts = [self._checksums[path] for path in task.files(split)]
            self.data[f"the {split} data"] = " ".join(parts if encoding == "utf-8" else [*parts, encoding])
            self.data |= task.fingerprints(split)
        return sizes

    def _stops_early(self, progress: Progress) -> bool:
        patience = self._args.early_stopping if self._validates else None
        return patience is not None and progress.validations_since_best >= patience

    def steps_left(self, progress: Progress) -> int:
        return 0 if self._stops_early(progress) else self._cadence.steps_left(progress)

    def fraction_done(self, progress: Progress) -> float | None:
        return self._cadence.fraction_done(progress)

    def next_batch(self, progress: Progress) -> tuple[int, list[Microbatch]]:
        epoch, start = divmod(progress.samples, self._size)
        examples = _order(self._args.seed, epoch, self._size)[start : start + global_batch_size(self._args)].tolist()
        shards = Division.of_step(self._args, len(examples)).balanced_local_shards(examples, self.task.training_length)
        return len(examples), [self.task.microbatch(shard, epoch) for shard in shards]

    def validation_is_due(self, progress: Progress) -> bool:
        return self._validates and self._cadence.validates_at(progress)

    def save_is_due(self, progress: Progress) -> bool:
        ends_without_best = self.is_finished(progress) and not progress.best
        return ends_without_best or self._cadence.saves_at(progress)

    def rolling_save_is_due(self, progress: Progress) -> bool:
        return self._args.resume and progress.samples % self._size == 0

    def validate(self, model: nn.Module, progress: Progress) -> tuple[str, dict[str, float]]:
        return f"Validation after {self._cadence.describe(progress)}", self._evaluate(model, DEV).metrics

    def _evaluate(self, model: nn.Module, split: str) -> Evaluation:
        """Score a split by the task's metrics, and by the loss too if that picks the best weights."""
        result = self.task.evaluate(model, split)
        if self._metric == _LOSS and _LOSS not in result.metrics and self.task.is_labelled(split):
            return result._replace(metrics=result.metrics | {_LOSS: self.task.mean_loss(model, split)})
        return result

    def new_best(self, metrics: dict[str, float], progress: Progress, has_skipped: bool) -> Best | None:
        if best := progress.best:
            # If overflows left the best weights untrained, any trained weights replace them, whatever the score.
            was_untrained = best.get("updates") == 0 and best["skipped"] and progress.updates > 0
            names = [self._metric, *(each.key for each in self.task.breaks_ties_by)]
            new, old = ([merit(name, each[name]) for name in names] for each in (metrics, best["metrics"]))
            if not (was_untrained or new > old):
                return None
        epoch = (progress.samples - 1) // self._size
        position = Best(metrics=metrics, epoch=epoch, iteration=progress.iteration)
        return position | {"updates": progress.updates, "skipped": has_skipped}

    def report(self, model: nn.Module, progress: Progress, log: RunLog) -> dict[str, float]:
        """Run the final evaluation on `model`, which holds the best weights, and write the result files.

        Return the best validation's metrics (or the only evaluation's), plus test metrics prefixed `test_`.
        """
        if self._stops_early(progress) and self._cadence.steps_left(progress):
            moment = self._cadence.name(progress.iteration, progress.samples // self._size)
            cause = f"the last {progress.validations_since_best} validation(s) did not beat the best {self._metric}"
            ranks.log(f"--early-stopping ended the run after {moment}: {cause}.")
        best = progress.best
        updates = best.get("updates", progress.updates) if best else progress.updates
        chosen = best and self._cadence.name(best["iteration"], best["epoch"] + 1)
        if best and progress.updates and not updates:
            ranks.warn(f"no later weights beat those of {chosen}, by which they had not yet changed.")
        split = self._final_split
        metrics, files, report = self._evaluate(model, split) if split else Evaluation({}, {})
        if self.task.has_report and self._validates and not report:
            ranks.log("The test rows have no labels, so the report is on the validation rows.")
            report = self._evaluate(model, DEV).report
        majority = self.task.majority_metrics(split) if split else {}
        log.write_files(lambda: files | (report.files() if report else {}))
        provenance = {
            "updates": updates if self.trains else None,
            "global_batch_size": global_batch_size(self._args) if self.trains else None,
            "data": self.data,
            "majority_class": {
                "validation": self.task.majority_metrics(DEV) if self._validates else {},
                "test": majority,
            },
            "files": {str(path.absolute()): value for path, value in self._checksums.items()},
        }
        log.write(PROVENANCE, json.dumps(provenance, indent=1) + "\n")
        used_as = self._name_of(split) if split else None
        # The 2021 codebase's tools expect the type "test" on the final evaluation, whatever its split.
        log.write(FINAL_RESULTS, json.dumps({**metrics, "type": "test", "split": used_as}) + "\n")
        if used_as is None:
            ranks.log("There is neither a test nor a validation split, so nothing is evaluated.")
            return {}
        log.final_evaluation(used_as, metrics)
        weights = f", with the weights of {chosen}" if best else ""
        ranks.log(f"Final evaluation on the {used_as} split{weights}: {format_metrics(metrics) or 'nothing to score'}.")
        for line in report.summary() if report else ():
            ranks.log(line)
        compare_with_majority(self._metric if self._validates else next(iter(metrics), ""), metrics, majority)
        ranks.log(f"Results and predictions are in {log.folder}")
        of_test = {f"test_{name}": value for name, value in metrics.items() if used_as == "test"}
        if self.trains and best:
            return best["metrics"] | of_test
        return (metrics if used_as == "validation" or not self.trains else {}) | of_test


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
