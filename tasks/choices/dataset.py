"""What sets one choice task apart from another: its rows, patterns, metrics and prediction format."""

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
    where: str  # file and line
    idx: Any
    fields: Mapping[str, str]
    label: int | None  # an index into the labels, or into `choices`
    choices: tuple[str, ...] = ()  # where each example has its own; a pattern sees one as `{choice}`
    gold: Any = None  # whatever else the metrics need


class Dataset(ABC):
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
    own_flags: Sequence[str] = ()

    def __init__(self, args: Settings) -> None:
        self.args = args

    @abstractmethod
    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]: ...

    def label_words(self) -> Sequence[str]:
        return ()

    def fingerprints(self) -> dict[str, str]:
        """Of the settings that decide which examples a file gives."""
        return {}

    def answers(self, example: Example) -> Sequence[str]:
        """What fills the blank, for each choice."""
        return [f" {choice}" for choice in example.choices] if self.has_own_choices else self.label_words()

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        gold, plain = (
            [example.label for example in examples],
            {"accuracy": metrics.accuracy, "f1-macro": metrics.macro_f1},
        )
        return {name: plain[name](gold, predicted) for name in self.metric_names}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        return [
            {"idx": e.idx, "label": self.labels[p] if self.labels else p}
            for e, p in zip(examples, predicted, strict=True)
        ]

    def label_of(self, row: Row, field: str = "label") -> int | None:
        return row.label(field, self.labels, self.numbers_labels)

    def plain_examples(self, rows: Iterable[Row], fields: Mapping[str, str], label: str = "label") -> Iterator[Example]:
        """One example for each row. `fields` maps a pattern's names to the row's."""
        blank = []
        for number, row in enumerate(rows):
            texts = {name: fold_quotes(row.text(field)) for name, field in fields.items()}
            blank += [f"{field!r} in {row.where}" for name, field in fields.items() if not texts[name].strip()]
            yield Example(row.where, index_of(row, number), texts, self.label_of(row, label))
        if blank:
            ranks.log(f"Notice: {len(blank):,} text(s) are empty, the first being {blank[0]}.")


def index_of(row: Row, default: int, part: str = "idx") -> int | str:
    """A number, however it is spelt, or else a name. Where `idx` is an object, it is its `part`."""
    row, name = (row.row("idx"), part) if row.is_object("idx") else (row, "idx")
    if not row.has(name):
        return default
    return row.text(name) if isinstance(row.get(name), str) and not row.is_integer(name) else row.integer(name)
