"""RTE: does the premise entail the hypothesis?"""

from collections.abc import Iterable, Iterator, Sequence

from data_utils.row import Row
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, SEGMENT, SLOT, Cut, Pattern


class RTE(Dataset):
    name = "RTE"
    key_fields = ("premise",)
    labels: Sequence[str] = ("entailment", "not_entailment")
    text_pair = ("{p}", "{h}")
    patterns: Sequence[Pattern] = (
        (SLOT, '"', Cut("{h-}"), '" ?', SEGMENT, SLOT, BLANK, ",", SLOT, ' "', Cut("{p}"), '"'),
        (SLOT, Cut("{h-}"), "?", SEGMENT, SLOT, BLANK, ",", SLOT, Cut(" {p}")),
        (SLOT, '"', Cut("{h-}"), '" ?', SEGMENT, SLOT, BLANK, '. "', SLOT, Cut("{p}"), '"'),
        (SLOT, Cut("{h-}"), "?", SEGMENT, SLOT, BLANK, ".", SLOT, Cut(" {p}")),
        (SLOT, Cut("{p}"), SLOT, " question:", Cut(" {h-}"), " True or False?", SLOT, " answer:", BLANK),
    )

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        return self.plain_examples(rows, {"p": "premise", "h": "hypothesis"})

    def label_words(self) -> Sequence[str]:
        words = (" true", " false", " neither") if self.args.pattern_id == 4 else (" Yes", " No", " Maybe")
        return words[: len(self.labels)]
