"""COPA: which of two sentences is the premise's cause, or its effect?"""

import string
from collections.abc import Iterable, Iterator, Sequence

from data_utils.readers.row import Row
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, SLOT, Cut, Pattern

_PREDICTING_THE_LINK = ('"', "{c1-}", '" or "', "{c2-}", '"?', Cut("{p-}"), BLANK, " {choice-}")
_WITH_PROMPT = (SLOT, '"', "{c1-}", '" or "', "{c2-}", '"', SLOT, Cut(" {p-}"), "{link}", BLANK, ".", SLOT)


class COPA(Dataset):
    name = "COPA"
    key_fields = ("premise",)
    labels = (0, 1)
    has_own_choices = True
    folds_quotes = False
    text_pair = ("{p-}{link}", "{choice}")
    patterns: Sequence[Pattern] = (
        (SLOT, '"', "{c1-}", '" or "', "{c2-}", '"?', SLOT, Cut(" {p-}"), "{link}", SLOT, BLANK, "."),
        (SLOT, "{c1-}", " or", " {c2-}", "?", SLOT, Cut(" {p-}"), "{link}", SLOT, BLANK, "."),
        _PREDICTING_THE_LINK,
    )

    def use_prompt(self) -> None:
        self.patterns = (*self.patterns[:2], _WITH_PROMPT)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        mirrored = []
        for number, row in enumerate(rows):
            first, second = (text[:1].lower() + text[1:] for text in (row.text("choice1"), row.text("choice2")))
            premise = row.text("premise")
            link = " because" if row.choice("question", ("cause", "effect")) == 0 else ", so"
            idx = index_of(row, number)
            label = self.label_of(row)
            fields = {"p": premise, "link": link, "c1": first, "c2": second}
            yield Example(row.where, idx, fields, label, (first, second))
            if training and label is not None:  # train on the choices in the other order too
                swapped = fields | {"c1": second, "c2": first}
                mirrored.append(Example(row.where, idx, swapped, 1 - label, (second, first)))
        yield from mirrored

    def answers(self, example: Example) -> Sequence[str]:
        if "{link}" not in self.patterns[self.args.pattern_id]:  # the blank is "because" or "so"
            return [example.fields["link"].removeprefix(",")] * 2
        return [f" {choice.rstrip(string.punctuation)}" for choice in example.choices]
