"""`--task classify`, `regress` and `multilabel`: training a head on the rows of a user's table."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from arguments import FINETUNE, Fact, Settings, report_lack
from arguments.parser import with_values
from data_utils.batching import Ids
from data_utils.readers.tables import listed
from engines.microbatch import Microbatch, empty_microbatch, global_batch_size
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.runtime.device import to_device
from model.backbone import ModelOutput
from model.spec import ModelSpec
from tasks.choices.encoding import Text, choose_encoding
from tasks.choices.row_task import MULTI_LABEL, REGRESSION, RowTask, nan_error
from tasks.evaluation import map_batches, run_model
from tasks.given_files import GivenFiles
from tasks.metrics import Metric
from tasks.table.columns import Columns, TextColumns
from tasks.table.holding_out import held_out
from tasks.table.reading import Table
from tasks.table.report import TableReport
from tasks.table.scores import Target
from tasks.table.targets import LabelSets, Targets
from tasks.table.tokens import RowTokens, cached_tokens
from tasks.task import DEV, TEST, TRAIN, Evaluation, default_batch

_GLOBAL_BATCH, _EVAL_BATCH = 16, 64
_EPOCHS = 3
_HEAD_RATE = 1e-3
_FEWEST_STEPS, _MOST_EPOCHS = 300, 21  # a small table gets more epochs, to come near this many steps
_MAX_UNKNOWN_SHARE = 0.02
_FLAGS = ("text_key", "label_key", "columns", "fold_quotes", "pool_token")
_TRAINING_FLAGS = ("train_data", "valid_data", "test_data", "cache_dir", "output_dropout", "head_lr_scale")


@dataclass(frozen=True)
class Split:
    """Some rows of a table."""

    table: Table
    tokens: RowTokens
    rows: Ids

    @property
    def is_labelled(self) -> bool:
        return bool(self.table.is_labelled[self.rows[0]])

    def values(self) -> np.ndarray:
        """Return the labels or numbers of all these rows, end to end."""
        return self.table.targets.items[np.isin(self.table.targets.owners, self.rows)]

    def in_own_order(self) -> "Split":
        """Sort the rows by their content, so that sorting the file otherwise does not change the model."""
        targets = self.table.targets
        sums = np.bincount(targets.owners, targets.items, len(self.tokens))
        return replace(self, rows=self.rows[np.lexsort((sums[self.rows], self.table.keys[self.rows]))])


class TableTask(RowTask):
    breaks_ties_by = (Metric.LOSS,)
    has_report = True

    def __init__(
        self, kind: type[Targets], args: Settings, spec: ModelSpec, recorded: dict[str, Any] | None = None
    ) -> None:
        """`recorded` is the `recorded_targets` of a model that is only to be used. Otherwise the table decides."""
        super().__init__(with_values(args, {"truncation": "longest"}), spec)
        self._kind = kind
        self.problem_type, self.scored_by = kind.problem_type, kind.scored_by
        self.own_flags = [*_FLAGS, *_TRAINING_FLAGS] + ["class_weights"] * (kind.problem_type != REGRESSION)
        self.columns = Columns.of(args)
        if len(self.columns.labels) > 1 and kind.problem_type != MULTI_LABEL:
            remedy = "Put quotation marks around a name with spaces, or use --task multilabel"
            raise MastercopyError(f"--task {kind.name} takes one --label-key. {remedy}.")
        self._given = GivenFiles(args, "table")
        self.holds_out = self._given.holds_out
        self._tables: dict[str, Table] = {}
        self.targets = self._recorded(recorded) if recorded else self._from_the_table()
        self.num_classes = len(self.targets.labels)
        self.dataset = TextColumns(self.args, kind.name, self.columns.texts, self.targets.labels, spec.fold_quotes)
        self.encoding = choose_encoding(self.dataset, spec)
        self.splits: dict[str, Split] = {}
        self._weights: Tensor | None = None

    def _recorded(self, recorded: dict[str, Any]) -> Targets:
        if recorded["texts"] != len(self.columns.texts):
            raise MastercopyError(f"this model reads {recorded['texts']} text column(s). Give --text-key as many.")
        return self._kind(recorded["labels"], recorded["mean"], recorded["scale"])

    def _from_the_table(self) -> Targets:
        if self.args.program != FINETUNE or self.args.only_scores:
            problem = f"this model does not record a training with --task {self._kind.name}"
            raise MastercopyError(f"{problem}. Give the checkpoint of one, and call an export as its README.md says.")
        return self._kind(self._kind.labels_of(self._table(TRAIN)))

    def recorded_targets(self) -> dict[str, Any]:
        targets = self.targets
        of_head = {"labels": targets.labels, "mean": targets.mean, "scale": targets.scale}
        return {"task": targets.name, "texts": len(self.columns.texts), **of_head}

    def keeps_head(self, start: RunRecord) -> bool:
        """Another head's outputs may stand for other labels, or for numbers that are not standardised."""
        return bool(start.targets) and all(
            (start.targets or {})[name] == self.recorded_targets()[name] for name in ("task", "labels")
        )

    def identity(self) -> str:
        targets = self.targets
        return json.dumps([targets.name, self.encoding.pattern, targets.labels, [targets.mean, targets.scale]])

    @staticmethod
    def defaults(args: Settings, has_lora: bool) -> dict[str, Any]:
        rate = 3e-4 if has_lora else _HEAD_RATE if args.freeze_transformer and not args.tune_prefix_layers else 5e-5
        defaults = {"epochs": _EPOCHS, "lr": rate, "warmup": 0.1, "lr_decay_ratio": 0.0, "log_interval": 50}
        if args.is_set("lr"):
            rate = args.lr
        if str(args.task).lower() == LabelSets.name and 0 < rate < _HEAD_RATE:
            # Each output must pass 0.5 by itself. At the model's rate, a new head is too slow to get there.
            defaults["head_lr_scale"] = round(_HEAD_RATE / rate, 2)
        sizes = {} if args.is_set("batch_size") else {"batch_size": _GLOBAL_BATCH, "eval_batch_size": _EVAL_BATCH}
        return defaults | sizes | default_batch(args, _GLOBAL_BATCH)

    def flag_values(self) -> dict[str, Any]:
        """Give a small table a multiple of the usual epochs, and as few checkpoints as those have."""
        if self.args.is_set("epochs") or TRAIN not in self.splits:
            return {}
        steps = _EPOCHS * math.ceil(len(self.splits[TRAIN].rows) / global_batch_size(self.args))
        factor = min(math.ceil(_FEWEST_STEPS / steps), _MOST_EPOCHS // _EPOCHS)
        return {"epochs": factor * _EPOCHS} | ({} if self.args.is_set("save_epoch") else {"save_epoch": factor})

    def files(self, split: str) -> list[Path]:
        return self._given.paths(split)

    def _table(self, split: str) -> Table:
        if split not in self._tables:
            table = Table(self.files(split), self.columns, self._kind.cells, needs_labels=split != TEST)
            if not (len(table.usable_rows()) or (split == TEST and not table.is_labelled.any())):
                problem = f"no row of {table.name} has both a text in {listed(self.columns.texts)} and a label"
                raise MastercopyError(f"{problem} in {listed(self.columns.labels)}. Check --text-key and --label-key.")
            self._tables[split] = table
        return self._tables[split]

    def _whole(self, split: str) -> Split:
        """Read all usable rows of a split's files. Of a test file without labels, every row is used."""
        table = self._table(split)
        self.targets.adopt(table)
        rows = table.usable_rows()
        if len(rows):
            table.report_left_out()
        else:
            rows = np.arange(len(table.keys))
            under = listed(self.columns.labels)
            ranks.log(f"Notice: {table.name} has no labels under {under}, so its rows are predicted but not scored.")
        tokens = cached_tokens(self.files(split), self.columns, split != TEST, self.encoding)
        if len(tokens) != len(table.keys):
            raise MastercopyError(f"{table.name} changed while it was read. Run the command again.")
        cut = f"{tokens.count_truncated(rows):,} shortened to {self.spec.seq_length} tokens"
        ranks.log(f"{self._given.name(split)}: {len(rows):,} rows, {cut}.")
        if (share := tokens.share_of(self.tokenizer.unknown_id)) > _MAX_UNKNOWN_SHARE:
            problem = f"{share:.0%} of the tokens of {table.name} are unknown to this model, and it cannot read them"
            ranks.warn(f"{problem}. Try one for that language, or FacebookAI/xlm-roberta-base.")
        return Split(table, tokens, rows)

    @cached_property
    def _divided(self) -> dict[str, Split]:
        whole = self._whole(TRAIN)
        is_held_out = held_out(whole.table.keys[whole.rows], self.targets.strata(whole.table))
        if not is_held_out.any():
            problem = f"{whole.table.name} has too few distinct texts for some to be held out"
            raise MastercopyError(f"{problem}. Give --valid-data, or add --no-validation.")
        ranks.log(f"Held out {int(is_held_out.sum()):,} of the rows for validation. --valid-data names others.")
        return {TRAIN: replace(whole, rows=whole.rows[~is_held_out]), DEV: replace(whole, rows=whole.rows[is_held_out])}

    def load(self, split: str) -> int:
        is_share = self.holds_out and split != TEST
        self.splits[split] = loaded = self._divided[split] if is_share else self._whole(split)
        if split == TRAIN:
            self._prepare_training(loaded)
        elif TRAIN in self.splits:
            trained = self.splits[TRAIN]
            if count := int(np.isin(loaded.table.keys[loaded.rows], trained.table.keys[trained.rows]).sum()):
                ranks.warn(f"{count:,} row(s) of {loaded.table.name} have a training row's text, which flatters it.")
        return len(loaded.rows)

    def _prepare_training(self, split: Split) -> None:
        self.splits[TRAIN] = split.in_own_order()
        targets, values = self.targets, split.values()
        targets.fit(values)
        if targets.problem_type == REGRESSION:
            spread = f"a mean of {targets.mean:.6g} and a standard deviation of {targets.scale:.6g}"
            ranks.log(f"{targets.labels[0]!r} has {spread} in the training rows.")
            return
        counts = np.bincount(values.astype(int), minlength=len(targets.labels))
        rarest = f"The rarest, {targets.labels[counts.argmin()]!r}, has {counts.min():,} training row(s)"
        ranks.log(f"There are {len(counts):,} labels: {some_of(map(repr, targets.labels))}. {rarest}.")
        if self.args.class_weights == "balanced":
            self._weights = targets.balancing_weights(values, len(split.rows))

    def fit_lengths(self) -> None:
        if not any(table.has_header for table in self._tables.values()):
            report_lack(self.args, Fact.HEADERS)

    def fingerprints(self, split: str) -> dict[str, str]:
        own = self.splits[split]
        digest = xxhash.xxh3_128(own.tokens.file.fingerprint.encode())
        for part in (own.rows, own.table.targets.items, own.table.targets.owners):
            digest.update(part.tobytes())
        return {f"the {split} rows (their columns, length or split)": digest.hexdigest()}

    def is_labelled(self, split: str) -> bool:
        return self.splits[split].is_labelled

    def majority_metrics(self, split: str) -> dict[str, float]:
        own, scores = self.splits[split], self.targets.new_scores()
        if not own.is_labelled:
            return {}
        for row in own.rows:
            scores.add(own.table.targets[row], own.table.targets[row])
        return scores.baseline()

    def training_length(self, example: int) -> int:
        return self.splits[TRAIN].tokens.length(self.splits[TRAIN].rows[example])

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        if not examples:
            return empty_microbatch()
        own = self.splits[split]
        rows = own.rows[list(examples)]
        batch, _ = self.batch([[own.tokens[row]] for row in rows])
        targets = self.targets.as_tensor([own.table.targets[row] for row in rows])

        def summed_loss(output: ModelOutput) -> Tensor:
            assert output.logits is not None
            device = output.logits.device
            weights = None if self._weights is None else to_device(self._weights, device)
            return self.targets.losses(output.logits, to_device(targets, device), weights).sum()

        return Microbatch(batch, summed_loss, len(rows))

    def _logits(self, model: nn.Module, texts: Sequence[Sequence[Text]]) -> Tensor:
        return run_model(model, self.batch(texts)[0]).logits.cpu()

    def outputs(self, model: nn.Module, texts: Sequence[Sequence[Text]]) -> Tensor:
        """Return each row's probabilities or number, as [rows, outputs]."""
        return self.targets.outputs(self._logits(model, texts))

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        own, targets = self.splits[split], self.targets
        table = own.table

        def judge(rows: Sequence[int]) -> list[tuple[Target | None, float]]:
            """Return each row's prediction, or None if it is not a number, and its loss."""
            logits = self._logits(model, [[own.tokens[row]] for row in rows])
            losses = logits.new_zeros(len(rows))
            if own.is_labelled:
                losses = targets.losses(logits, targets.as_tensor([table.targets[row] for row in rows]))
            pairs = zip(targets.outputs(logits).tolist(), losses.tolist(), strict=True)
            return [(targets.decide(each) if math.isfinite(sum(each) + loss) else None, loss) for each, loss in pairs]

        # Rows of like length share a batch, since some models are padded.
        by_length = sorted(own.rows.tolist(), key=lambda row: (own.tokens.length(row), table.keys[row]))
        results = dict(zip(by_length, map_batches(model, by_length, self.eval_batch_size, judge), strict=True))
        scores = targets.new_scores()
        lines = []
        for row, (predicted, _) in sorted(results.items()):
            if predicted is None:
                raise nan_error(table.where(row))
            line = {"row": table.where(row), "prediction": targets.shown(predicted)}
            if own.is_labelled:
                scores.add(table.targets[row], predicted)
                line["label"] = targets.shown(table.targets[row])
            lines.append(json.dumps(line) + "\n")
        files = {f"{targets.name}-{split}.jsonl": "".join(lines)}
        if not own.is_labelled:
            return Evaluation({}, files)
        mean_loss = math.fsum(loss for _, loss in results.values()) / len(results)
        return Evaluation(scores.metrics() | {Metric.LOSS.key: mean_loss}, files, TableReport(scores))
