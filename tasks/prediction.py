"""Predicting on a user's rows in small batches, and scoring the rows that have labels."""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from arguments import Fact, report_lack
from data_utils.chat.conversations import KEY_FIELDS, conversation_of
from data_utils.readers.records import read_rows
from data_utils.readers.row import Row
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runtime import ranks
from tasks.chat.replying import request_for_reply
from tasks.chat.task import Chat
from tasks.choices.dataset import Example
from tasks.choices.row_task import REGRESSION, SINGLE_LABEL, nan_error
from tasks.choices.task import Choice, ChoiceTask
from tasks.evaluation import map_batches
from tasks.generation.decoder import Decoder, strategy_of
from tasks.seq2seq import rouge
from tasks.seq2seq.task import GenerationTask
from tasks.table.task import TableTask
from tasks.task import Task

PREDICTION, PROBABILITY = "prediction", "probability"
INPUT_CUT, PREDICTION_CUT = "input_truncated", "prediction_truncated"

Item = tuple[Row, Any]  # (input row, the task's parsed form of that row)


class Predictor(ABC):
    """Predicts a task's outputs for one file. Pass every row to `survey` before calling `columns`."""

    key_fields: Sequence[str]  # every row has one of these fields
    own_flags: Container[str]
    labelled = 0  # how many predictions had a label and were scored
    shortened = 0  # how many rows `survey` found too long; if any, the output gets `input_truncated`
    marks_every_row = False  # always add the `input_truncated` column, for callers that skip `survey`
    unfinished = 0  # how many generated texts hit the length limit

    def rows_of(self, path: Path, encoding: str) -> Iterator[Row]:
        return read_rows(path, *self.key_fields, encoding=encoding)

    @abstractmethod
    def read(self, rows: Iterable[Row]) -> Iterator[Item]:
        """Validate each row, and yield it with the parsed input that `predict` needs."""

    @abstractmethod
    def survey(self, items: Sequence[Item]) -> None:
        """Validate the rows before predicting, and count how many will be truncated."""

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """Return the names of the columns that `predict` adds, each with an example value of the right type."""

    @abstractmethod
    def predict(self, model: nn.Module, items: Sequence[Item]) -> list[dict[str, Any]]:
        """Predict the next rows, and return each row's new columns. Every rank must call this."""

    def metrics(self) -> dict[str, float]:
        """Return the metrics over the labelled rows so far. At least one row must have had a label."""
        return {}

    def majority_metrics(self) -> dict[str, float]:
        """Return the metrics of always predicting the commonest label, or {} if the task has no fixed labels."""
        return {}

    def _mark(self, is_shortened: bool) -> dict[str, bool]:
        return {INPUT_CUT: is_shortened} if self.shortened or self.marks_every_row else {}


def predictor_for(task: Task) -> Predictor:
    if isinstance(task, ChoiceTask):
        return _Choosing(task)
    if isinstance(task, TableTask):
        return _Labelling(task)
    if isinstance(task, Chat):
        return _Replying(task)
    assert isinstance(task, GenerationTask)  # other tasks refuse to be built for `predict`
    return _Writing(task)


class _Choosing(Predictor):
    def __init__(self, task: ChoiceTask) -> None:
        self._task = task
        self._dataset = task.dataset
        self.key_fields = task.dataset.key_fields
        self.own_flags = task.own_flags
        self._outcomes: Counter[Any] = Counter()
        self._first: Example | None = None
        self._has_lists = False  # whether rows may hold several examples, so that output cells are lists

    def read(self, rows: Iterable[Row]) -> Iterator[Item]:
        taken: deque[tuple[Row, list[Example]]] = deque()

        def noting_each() -> Iterator[Row]:
            for row in rows:
                self._has_lists |= self._dataset.is_nested(row)
                taken.append((row, []))
                yield row

        for example in self._dataset.examples(noting_each(), training=False):
            self._first = self._first or example
            taken[-1][1].append(example)
            while len(taken) > 1:
                yield taken.popleft()
        yield from taken
        if count := self._dataset.unknown_labels:
            _report_unknown(count, self._dataset.labels, self._dataset.first_unknown_label)

    def survey(self, items: Sequence[Item]) -> None:
        texts = iter(self._task.encoding.encode([example for _, of_row in items for example in of_row]))
        for _, of_row in items:
            own = list(islice(texts, len(of_row)))
            self.shortened += any(each.truncated for each in own)

    def columns(self) -> dict[str, Any]:
        if self._first is None:
            raise MastercopyError("the rows hold no question to answer.")
        return self._cells([self._values(self._first, (0, [1.0] * max(1, len(self._dataset.labels))), False)], [])

    def _values(self, example: Example, choice: Choice, is_cut: bool) -> dict[str, Any]:
        index, exact = choice
        probabilities = _rounded(exact)
        values = {PREDICTION: self._dataset.prediction(example, index), PROBABILITY: probabilities[index]}
        return values | _by_label(self._dataset.labels, probabilities) | self._mark(is_cut)

    def _cells(self, values: Sequence[dict[str, Any]], names: Iterable[str]) -> dict[str, Any]:
        if not self._has_lists:
            return values[0]
        return {name: [each[name] for each in values] for name in (values[0] if values else names)}

    def predict(self, model: nn.Module, items: Sequence[Item]) -> list[dict[str, Any]]:
        examples = [example for _, of_row in items for example in of_row]
        texts = self._task.encoding.encode(examples)
        choices = self._task.choose(model, examples, texts, with_probabilities=True)
        for example, (index, _) in zip(examples, choices, strict=True):
            if example.label is not None:
                self._outcomes[self._dataset.outcome(example, index)] += 1
                self.labelled += 1
        values = map(self._values, examples, choices, (each.truncated for each in texts))
        names = list(self.columns())
        return [self._cells([next(values) for _ in of_row], names) for _, of_row in items]

    def metrics(self) -> dict[str, float]:
        return self._dataset.score(self._outcomes)

    def majority_metrics(self) -> dict[str, float]:
        return self._dataset.majority_score(self._outcomes)


def _rounded(probabilities: Iterable[float]) -> list[float]:
    return [float(f"{each:.6g}") for each in probabilities]


def _by_label(labels: Iterable[object], probabilities: Iterable[float]) -> dict[str, float]:
    return {f"{PROBABILITY}_{label}": each for label, each in zip(labels, probabilities, strict=False)}


def _report_unknown(count: int, labels: Sequence[object], first: str) -> None:
    known = f"one of {some_of(map(str, labels), 30)}" if labels else "numbers"
    notice = f"{count:,} label(s) are not {known}, and are not scored"
    ranks.log(f"Notice: {notice}. The first is in {first}.")


class _Labelling(Predictor):
    """Predicts a table's label, labels or number."""

    def __init__(self, task: TableTask) -> None:
        self._task = task
        self._targets = task.targets
        self.key_fields = task.columns.texts
        self.own_flags = task.own_flags
        self._scores = task.targets.new_scores()
        self._trusts_labels = True

    def rows_of(self, path: Path, encoding: str) -> Iterator[Row]:
        for number, row in enumerate(self._task.columns.rows(path, needs_labels=False)):
            if not (number or row.is_table):
                report_lack(self._task.args, Fact.HEADERS)
            yield row

    def read(self, rows: Iterable[Row]) -> Iterator[Item]:
        cells = self._targets.cells(self._task.columns.labels)
        unknown, first_unknown = 0, ""
        for row in rows:
            self._task.columns.require_texts(row)
            (example,) = self._task.dataset.examples([row], training=False)
            try:
                target = self._targets.target_of(cells.read(row), row.where)
            except MastercopyError:
                target, unknown, first_unknown = None, unknown + 1, first_unknown or row.where
            has_text = any(map(str.strip, example.fields.values()))  # a run scores no other row either
            yield row, (example, target if has_text and self._trusts_labels else None)
        try:
            cells.check()
        except MastercopyError as error:
            self._trusts_labels = False
            ranks.log(f"Notice: the rows are not scored: {error}")
        if unknown:
            _report_unknown(
                unknown, [] if self._task.problem_type == REGRESSION else self._targets.labels, first_unknown
            )

    def survey(self, items: Sequence[Item]) -> None:
        self.shortened += sum(each.truncated for each in self._task.encoding.encode([pair[0] for _, pair in items]))

    def columns(self) -> dict[str, Any]:
        return self._cells([1.0] * len(self._targets.labels)) | self._mark(False)

    def _cells(self, outputs: Sequence[float]) -> dict[str, Any]:
        targets = self._targets
        cells = {PREDICTION: targets.shown(targets.decide(outputs))}
        if targets.problem_type == REGRESSION:
            return cells
        probabilities = _rounded(outputs)
        cells |= {PROBABILITY: max(probabilities)} if targets.problem_type == SINGLE_LABEL else {}
        return cells | _by_label(targets.labels, probabilities)

    def predict(self, model: nn.Module, items: Sequence[Item]) -> list[dict[str, Any]]:
        task = self._task
        texts = task.encoding.encode([example for _, (example, _) in items])
        outputs = map_batches(model, texts, task.eval_batch_size, lambda batch: task.outputs(model, batch).tolist())
        for (row, (_, target)), own in zip(items, outputs, strict=True):
            if not math.isfinite(sum(own)):
                raise nan_error(row.where)
            if target is not None:
                self._scores.add(target, self._targets.decide(own))
                self.labelled += 1
        return [self._cells(own) | self._mark(choices.truncated) for own, choices in zip(outputs, texts, strict=True)]

    def metrics(self) -> dict[str, float]:
        return self._scores.metrics()

    def majority_metrics(self) -> dict[str, float]:
        return self._scores.baseline()


class _Writing(Predictor):
    def __init__(self, task: GenerationTask) -> None:
        self._task = task
        if len(task.args.text_key) > 1:
            raise MastercopyError("--text-key names two fields, and this model reads one source. Name one.")
        self.key_fields = task.args.text_key or ["source"]
        self.own_flags = [*task.own_flags, "text_key"]
        self._sums: dict[str, float] = dict.fromkeys(task.metric_names, 0.0)
        self._done = 0

    def read(self, rows: Iterable[Row]) -> Iterator[Item]:
        has_targets = False
        for row in rows:
            target = row.text("target") if self._sums and row.has("target") else None
            if target and not has_targets:
                has_targets = True
                rouge.require_package()
            yield row, (row.text(self.key_fields[0]), target)

    def survey(self, items: Sequence[Item]) -> None:
        self.shortened += sum(each.is_shortened for each in self._task.requests([pair[0] for _, pair in items], 0))

    def columns(self) -> dict[str, Any]:
        return {PREDICTION: "", PREDICTION_CUT: False} | self._mark(False)

    def predict(self, model: nn.Module, items: Sequence[Item]) -> list[dict[str, Any]]:
        sources, targets = zip(*(pair for _, pair in items), strict=True)
        requests = self._task.requests(sources, self._done)
        written = self._task.write(model, sources, requests)
        texts = [each.text.strip() for each in written]
        self._done += len(items)
        self.unfinished += sum(each.truncated for each in written)
        if scored := [(target, text) for target, text in zip(targets, texts, strict=True) if target]:
            self.labelled += len(scored)
            for name, mean in self._task.score(*zip(*scored, strict=True)).items():
                self._sums[name] += mean * len(scored)
        return [
            {PREDICTION: text, PREDICTION_CUT: each.truncated} | self._mark(request.is_shortened)
            for text, each, request in zip(texts, written, requests, strict=True)
        ]

    def metrics(self) -> dict[str, float]:
        return {name: total / self.labelled for name, total in self._sums.items()}


class _Replying(Predictor):
    """Writes the assistant's next message. If a row ends with a reply, that is left out of the prompt."""

    key_fields = KEY_FIELDS

    def __init__(self, task: Chat) -> None:
        self._task = task
        self.own_flags = task.own_flags

    def read(self, rows: Iterable[Row]) -> Iterator[Item]:
        task = self._task
        for number, row in enumerate(rows):
            yield row, request_for_reply(task.template, conversation_of(row).unanswered(), number, task.args, task.spec)

    def survey(self, items: Sequence[Item]) -> None:
        self.shortened += sum(request.is_shortened for _, request in items)

    def columns(self) -> dict[str, Any]:
        return {PREDICTION: "", PREDICTION_CUT: False} | self._mark(False)

    def predict(self, model: nn.Module, items: Sequence[Item]) -> list[dict[str, Any]]:
        task = self._task
        requests = [request for _, request in items]
        decoder = Decoder(model, task.framing, task.args, strategy_of(task.args))
        outputs = map_batches(model, requests, task.eval_batch_size, decoder.generate)
        cells = [
            {PREDICTION: task.tokenizer.decode(spans[0]).strip(), PREDICTION_CUT: request.cuts(spans)}
            | self._mark(request.is_shortened)
            for request, spans in zip(requests, outputs, strict=True)
        ]
        self.unfinished += sum(each[PREDICTION_CUT] for each in cells)
        return cells
