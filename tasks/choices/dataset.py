"""The base class that defines a multiple-choice dataset: its rows, patterns, metrics and predictions."""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from arguments import PREDICT, Settings
from data_utils.readers.row import Row, as_integer, parse_cell
from data_utils.tokenizer import fold_quotes
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from tasks.choices.pattern import Pattern
from tasks.metrics import Metric, accuracy, macro_f1


@dataclass(frozen=True)
class Example:
    """One question with its choices, as read from a file."""

    where: str  # the example's file and line, for error messages
    idx: Any
    fields: Mapping[str, str]
    label: int | None  # an index into the labels, or into `choices`
    choices: tuple[str, ...] = ()  # per-example choices, if any; each fills `{choice}` in a pattern
    gold: Any = None  # anything else that the metrics need, such as ReCoRD's answers


class Dataset:
    name: str
    labels: Sequence[Any] = ()  # the label values, as written in the prediction file
    numbers_labels = True  # whether a file may give a label's index in place of the label
    key_fields: Sequence[str]  # every row has one of these fields
    text_fields: Mapping[str, str] = {}  # pattern field -> input column, for one example per row
    patterns: Sequence[Pattern]
    text_pair: tuple[str, str]  # templates of the two texts that a classifier head reads
    scored_by: Sequence[Metric] = (Metric.ACCURACY,)
    has_own_choices = False
    ends_answers = True  # whether a GLM's score for an answer includes the answer's end token
    is_generative = False  # whether the label is True if greedy decoding reproduces the single choice
    ranks_candidates = False  # whether the label is True if the first choice outscores the others
    trains = True
    is_always_cloze = False  # whether to score by cloze even without --cloze-eval
    folds_quotes = True  # curly quotes become ASCII, as SuperGLUE's published scores need; task files use the flag
    own_flags: Sequence[str] = ()
    label_field = "label"
    task_file: dict[str, Any] | None = None  # the parsed JSON of a user-defined task, if any

    def __init__(self, args: Settings) -> None:
        self.args = args
        self.is_cloze = args.cloze_eval or self.is_always_cloze
        self.unknown_labels = 0
        self.first_unknown_label = ""  # file and line of the first unknown label

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        """Turn rows into examples. Unless `training`, yield all of a row's examples before reading the next row."""
        fold = fold_quotes if self.folds_quotes else str
        first_blank = None
        blanks = 0
        for number, row in enumerate(rows):
            texts = {name: fold(row.text(field)) for name, field in self.text_fields.items()}
            for field in (field for name, field in self.text_fields.items() if not texts[name].strip()):
                first_blank = first_blank or f"{field!r} in {row.where}"
                blanks += 1
            yield Example(row.where, self._index_of(row, number), texts, self.label_of(row))
        if blanks:
            ranks.log(f"Notice: {blanks:,} text(s) are empty, the first being {first_blank}.")

    def _index_of(self, row: Row, number: int) -> int | str:
        try:
            return index_of(row, number)
        except MastercopyError:
            if not self.task_file:
                raise
            return number  # user-defined tasks do not need a valid idx column

    def in_order(self, examples: Iterable[Example]) -> list[Example]:
        """Put a split's examples into the order in which they are batched."""
        return list(examples)

    def is_nested(self, row: Row) -> bool:
        """Return whether a row uses a nested format, which may hold several examples."""
        return False

    def use_prompt(self) -> None:
        """Adapt the dataset, such as its patterns, to a run with a continuous prompt."""

    def label_words(self) -> Sequence[str]:
        """Return the word that fills the pattern's blank for each label."""
        return ()

    def fingerprints(self) -> dict[str, str]:
        """Return named fingerprints of the settings that decide which examples a file yields."""
        return {}

    def answers(self, example: Example) -> Sequence[str]:
        """Return the text that fills the blank, for each choice."""
        return [f" {choice}" for choice in example.choices] if self.has_own_choices else self.label_words()

    def label_index(self, choice: int) -> int:
        """Convert the index of the model's chosen answer to a label index."""
        return int(choice == 0) if self.ranks_candidates else choice

    def label_probabilities(self, of_choices: Sequence[float]) -> Sequence[float]:
        return [sum(of_choices[1:]), of_choices[0]] if self.ranks_candidates else of_choices

    def prediction(self, example: Example, index: int) -> Any:
        """Return the value to write in the prediction file for label `index`."""
        return self.labels[index] if self.labels else index

    def outcome(self, example: Example, index: int) -> Hashable:
        """Summarise one prediction for `score`. With fixed labels, the tuple must end in (true, predicted)."""
        return example.label, index

    def score(self, outcomes: Counter[Any]) -> dict[str, float]:
        """Compute the metrics from counts of the values that `outcome` returned."""
        functions = {Metric.ACCURACY: accuracy, Metric.MACRO_F1: macro_f1}
        return {metric.key: functions[metric](outcomes) for metric in self.scored_by}

    def majority_score(self, outcomes: Counter[Any]) -> dict[str, float]:
        """Return the metrics of a baseline that always predicts the commonest true label in `outcomes`."""
        if not self.labels:
            return {}
        commonest = statistics.mode(outcome[-2] for outcome in outcomes.elements())
        return self.score(Counter((*outcome[:-1], commonest) for outcome in outcomes.elements()))

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        return self.score(Counter(map(self.outcome, examples, predicted)))

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        """Return the rows of the prediction file, in SuperGLUE's submission format."""
        pairs = zip(examples, predicted, strict=True)
        return [{"idx": example.idx, "label": self.prediction(example, index)} for example, index in pairs]

    def label_of(self, row: Row) -> int | None:
        """Return a row's label index, or None. The `predict` command counts unknown labels instead of raising."""
        try:
            return row.label(self.label_field, self.labels, self.numbers_labels)
        except MastercopyError:
            if self.args.program != PREDICT:
                raise
            self.unknown_labels += 1
            self.first_unknown_label = self.first_unknown_label or row.where
            return None


def has_parts(row: Row) -> bool:
    """Return whether a row's `idx` is an object, as in Hugging Face's MultiRC and ReCoRD."""
    return isinstance(parse_cell(row.get("idx")), dict)


def index_of(row: Row, default: int, part: str = "idx") -> int | str:
    """Return a row's `idx` (an int if possible), or `default`. If `idx` is an object, use its field `part`."""
    row, name = (row.row("idx"), part) if has_parts(row) else (row, "idx")
    if not row.has(name):
        return default
    value = as_integer(row.get(name))
    return int(value) if isinstance(value, int) else str(value)
