"""RTE: does the premise entail the hypothesis?"""

from collections.abc import Sequence

from tasks.choices.dataset import Dataset
from tasks.choices.pattern import BLANK, SEGMENT, SLOT, Cut, Pattern


class RTE(Dataset):
    name = "RTE"
    key_fields = ("premise",)
    labels: Sequence[str] = ("entailment", "not_entailment")
    text_fields = {"p": "premise", "h": "hypothesis"}
    text_pair = ("{p}", "{h}")
    patterns: Sequence[Pattern] = (
        (SLOT, '"', Cut("{h-}"), '" ?', SEGMENT, SLOT, BLANK, ",", SLOT, ' "', Cut("{p}"), '"'),
        (SLOT, Cut("{h-}"), "?", SEGMENT, SLOT, BLANK, ",", SLOT, Cut(" {p}")),
        (SLOT, '"', Cut("{h-}"), '" ?', SEGMENT, SLOT, BLANK, '. "', SLOT, Cut("{p}"), '"'),
        (SLOT, Cut("{h-}"), "?", SEGMENT, SLOT, BLANK, ".", SLOT, Cut(" {p}")),
        (SLOT, Cut("{p}"), SLOT, " question:", Cut(" {h-}"), " True or False?", SLOT, " answer:", BLANK),
    )

    def label_words(self) -> Sequence[str]:
        words = (" true", " false", " neither") if self.args.pattern_id == 4 else (" Yes", " No", " Maybe")
        return words[: len(self.labels)]
