"""The definition of a choice task for `ChoiceTask`: its rows, patterns, metrics and predictions."""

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

    where: str  # file and line
    idx: Any
    fields: Mapping[str, str]
    label: int | None  # an index into the labels, or into `choices`
    choices: tuple[str, ...] = ()  # the example's own choices, if any; a pattern sees one as `{choice}`
    gold: Any = None  # anything else that the metrics need, such as ReCoRD's answers


class Dataset:
    name: str
    labels: Sequence[Any] = ()  # as the prediction file spells them
    numbers_labels = True  # whether a file may give a label's index in place of the label
    key_fields: Sequence[str]  # every row has one of these fields
    text_fields: Mapping[str, str] = {}  # each pattern field's column, if a row is one example
    patterns: Sequence[Pattern]
    text_pair: tuple[str, str]  # the classifier's two texts
    scored_by: Sequence[Metric] = (Metric.ACCURACY,)
    has_own_choices = False
    ends_answers = True  # whether a GLM's score for an answer includes the answer's end token
    is_generative = False  # whether an answer is right if the model would write the one choice
    ranks_candidates = False  # whether the answer is True if the first choice beats the others
    trains = True
    is_always_cloze = False  # even without --cloze-eval
    folds_quotes = True  # SuperGLUE's published scores need folding; a task file follows the run
    own_flags: Sequence[str] = ()
    label_field = "label"
    task_file: dict[str, Any] | None = None  # the content of the user's task file, if there is one

    def __init__(self, args: Settings) -> None:
        self.args = args
        self.is_cloze = args.cloze_eval or self.is_always_cloze
        self.unknown_labels = 0
        self.first_unknown_label = ""  # a file and line

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        """Turn the rows of a file into examples. Outside training, yield a row's before taking the next row."""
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
            return number  # a user's own task does not need the idx column

    def in_order(self, examples: Iterable[Example]) -> list[Example]:
        """Put a split's examples into the order in which they are batched."""
        return list(examples)

    def is_nested(self, row: Row) -> bool:
        """Return whether a row is of a form that holds any number of examples."""
        return False

    def use_prompt(self) -> None:
        """Change whatever differs in a run with a continuous prompt."""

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
        """Return the index of the label that the model gives by picking this choice."""
        return int(choice == 0) if self.ranks_candidates else choice

    def label_probabilities(self, of_choices: Sequence[float]) -> Sequence[float]:
        return [sum(of_choices[1:]), of_choices[0]] if self.ranks_candidates else of_choices

    def prediction(self, example: Example, index: int) -> Any:
        """Return a label as the prediction file spells it."""
        return self.labels[index] if self.labels else index

    def outcome(self, example: Example, index: int) -> Hashable:
        """Return what the metrics need. With fixed labels, that ends in (true, predicted)."""
        return example.label, index

    def score(self, outcomes: Counter[Any]) -> dict[str, float]:
        """Return the metrics, from how often each `outcome` occurred."""
        functions = {Metric.ACCURACY: accuracy, Metric.MACRO_F1: macro_f1}
        return {metric.key: functions[metric](outcomes) for metric in self.scored_by}

    def majority_score(self, outcomes: Counter[Any]) -> dict[str, float]:
        """Return the metrics that the same examples would get from always answering their commonest label."""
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
        """Return a row's label, if it has one. `predict` counts an unknown label, and treats it as missing."""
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
    """Return a row's `idx` as a number, or as text if it is not one. If `idx` is an object, return its field `part`."""
    row, name = (row.row("idx"), part) if has_parts(row) else (row, "idx")
    if not row.has(name):
        return default
    value = as_integer(row.get(name))
    return int(value) if isinstance(value, int) else str(value)
