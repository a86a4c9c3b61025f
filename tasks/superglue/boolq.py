"""BoolQ: a yes-or-no question about a passage."""

from collections.abc import Iterable, Iterator, Sequence

from data_utils.row import Row
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, SLOT, Cut

_WORDINGS = (
    (SLOT, Cut("{p}"), SLOT, " Question:", Cut(" {q}"), "? Answer:", SLOT, BLANK, "."),
    (SLOT, Cut("{p}"), " Based on the previous passage,", SLOT, Cut(" {q}"), "?", SLOT, BLANK, "."),
    ("Based on the following passage", SLOT, Cut(" {q}"), "?", SLOT, BLANK, ".", SLOT, Cut(" {p}")),
)


class BoolQ(Dataset):
    name = "BoolQ"
    key_fields = ("passage",)
    labels = ("false", "true")
    text_pair = ("{p}", "{q}")
    patterns = tuple(wording for wording in _WORDINGS for _ in range(2))  # once with each pair of words

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        return self.plain_examples(rows, {"p": "passage", "q": "question"})

    def label_words(self) -> Sequence[str]:
        return (" false", " true") if self.args.pattern_id % 2 else (" No", " Yes")
