"""WiC: does a word have the same sense in two sentences?"""

from collections.abc import Iterable, Iterator, Sequence

from data_utils.row import Row
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, SLOT, Cut


class WiC(Dataset):
    name = "WiC"
    key_fields = ("sentence1",)
    labels = ("false", "true")
    text_pair = ("{w}: {s1}", "{s2}")
    patterns = (
        (SLOT, Cut('"{s1}" / "{s2}"'), SLOT, ' Similar sense of "{w}"?', SLOT, BLANK, "."),
        (Cut("{s1}"), SLOT, Cut(" {s2}"), SLOT, " Does {w} have the same meaning in both sentences?", SLOT, BLANK),
        (SLOT, "{w}", " .", SLOT, ' Sense (1) (a) "', Cut("{s1}"), '"', SLOT, " (", BLANK, ') "', "{s2}", '"'),
    )

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        return self.plain_examples(rows, {"s1": "sentence1", "s2": "sentence2", "w": "word"})

    def label_words(self) -> Sequence[str]:
        return ("2", "b") if self.args.pattern_id == 2 else (" No", " Yes")
