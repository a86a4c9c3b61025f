"""WiC: does a word have the same sense in two sentences?"""

from collections.abc import Sequence

from tasks.choices.dataset import Dataset
from tasks.choices.pattern import BLANK, SLOT, Cut


class WiC(Dataset):
    name = "WiC"
    key_fields = ("sentence1",)
    labels = ("false", "true")
    text_fields = {"s1": "sentence1", "s2": "sentence2", "w": "word"}
    text_pair = ("{w}: {s1}", "{s2}")
    patterns = (
        (SLOT, Cut('"{s1}" / "{s2}"'), SLOT, ' Similar sense of "{w}"?', SLOT, BLANK, "."),
        (Cut("{s1}"), SLOT, Cut(" {s2}"), SLOT, " Does {w} have the same meaning in both sentences?", SLOT, BLANK),
        (SLOT, "{w}", " .", SLOT, ' Sense (1) (a) "', Cut("{s1}"), '"', SLOT, " (", BLANK, ') "', "{s2}", '"'),
    )

    def label_words(self) -> Sequence[str]:
        return ("2", "b") if self.args.pattern_id == 2 else (" No", " Yes")
