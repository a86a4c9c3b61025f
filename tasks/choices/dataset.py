"""The definition of a choice task: its rows, patterns, metrics and prediction format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from arguments import Settings
from data_utils.files import fold_quotes
from data_utils.row import Row
from mastercopy import ranks
from tasks.choices import metrics
from tasks.choices.pattern import Pattern


@dataclass(frozen=True)
class Example:
    """One question with its choices, as read from a file."""

    where: str  # file and line
    idx: Any
    fields: Mapping[str, str]
    label: int | None  # an index into the labels, or into `choices`
    choices: tuple[str, ...] = ()  # where each example has its own; a pattern sees one as `{choice}`
    gold: Any = None  # whatever else the metrics need


class Dataset(ABC):
    """A choice task, such as one of SuperGLUE's. `ChoiceTask` trains and evaluates on it."""

    name: str
    labels: Sequence[Any] = ()  # as the prediction file spells them
    numbers_labels = True  # whether a file may give that index in place of the label
    key_fields: Sequence[str]  # every row has one of them
    patterns: Sequence[Pattern]
    text_pair: tuple[str, str]  # the classifier's two texts
    metric_names: Sequence[str] = ("accuracy",)
    has_own_choices = False
    ends_answers = True  # whether an answer's score includes that of its end
    is_generative = False  # trained on the tokens of its one choice, and right if the model would write them
    trains = True
    is_always_cloze = False  # even without --cloze-eval
    own_flags: Sequence[str] = ()

    def __init__(self, args: Settings) -> None:
        self.args = args
        self.is_cloze = args.cloze_eval or self.is_always_cloze

    @abstractmethod
    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        """Turn the rows of a file into examples."""

    def use_prompt(self) -> None:  # noqa: B027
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

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        gold = [example.label for example in examples]
        functions = {"accuracy": metrics.accuracy, "f1-macro": metrics.macro_f1}
        return {name: functions[name](gold, predicted) for name in self.metric_names}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        """Return the rows of the prediction file, in SuperGLUE's submission format."""
        labels = [self.labels[index] for index in predicted] if self.labels else predicted
        return [{"idx": example.idx, "label": label} for example, label in zip(examples, labels, strict=True)]

    def label_of(self, row: Row, field: str = "label") -> int | None:
        return row.label(field, self.labels, self.numbers_labels)

    def plain_examples(self, rows: Iterable[Row], fields: Mapping[str, str], label: str = "label") -> Iterator[Example]:
        """Yield one example for each row. `fields` maps a pattern's field names to the row's."""
        blank = []
        for number, row in enumerate(rows):
            texts = {name: fold_quotes(row.text(field)) for name, field in fields.items()}
            blank += [f"{field!r} in {row.where}" for name, field in fields.items() if not texts[name].strip()]
            yield Example(row.where, index_of(row, number), texts, self.label_of(row, label))
        if blank:
            ranks.log(f"Notice: {len(blank):,} text(s) are empty, the first being {blank[0]}.")


def index_of(row: Row, default: int, part: str = "idx") -> int | str:
    """Return a row's `idx` as a number, or as text if it is not one. If `idx` is an object, return its field `part`."""
    row, name = (row.row("idx"), part) if row.is_object("idx") else (row, "idx")
    if not row.has(name):
        return default
    return row.text(name) if isinstance(row.get(name), str) and not row.is_integer(name) else row.integer(name)
