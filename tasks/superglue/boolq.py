"""BoolQ: a yes-or-no question about a passage."""

from collections.abc import Sequence

from tasks.choices.dataset import Dataset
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
    text_fields = {"p": "passage", "q": "question"}
    text_pair = ("{p}", "{q}")
    patterns = tuple(wording for wording in _WORDINGS for _ in range(2))  # each wording with No/Yes, then false/true

    def label_words(self) -> Sequence[str]:
        return (" false", " true") if self.args.pattern_id % 2 else (" No", " Yes")
