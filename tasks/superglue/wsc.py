"""WSC: does the pronoun refer to this noun phrase?"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from arguments import Settings
from data_utils.files import fold_quotes
from data_utils.row import Row
from mastercopy import ranks
from tasks.choices import metrics
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut

_MOST_CANDIDATES = 9


class WSC(Dataset):
    name = "WSC"
    key_fields = ("text",)
    labels = ("False", "True")
    own_flags = ("wsc_negative",)
    text_pair = ("{p}", "{referent}")
    patterns = (
        (Cut("{p}"), " The pronoun '*{pronoun}*' refers to", BLANK, "."),
        (Cut("{p}"), " In the previous sentence, the pronoun '*{pronoun}*' refers to", BLANK, "."),
        (
            Cut("{p}"),
            " Question: In the passage above, what does the pronoun '*{pronoun}*' refer to?",
            " Answer:",
            BLANK,
            ".",
        ),
    )

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        self._ranks_candidates = args.cloze_eval and args.wsc_negative
        self.has_own_choices = args.cloze_eval
        self.is_generative = args.cloze_eval and not args.wsc_negative

    def fingerprints(self) -> dict[str, str]:
        return {"--wsc-negative": str(self._ranks_candidates)}

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        left_out = 0
        for number, row in enumerate(rows):
            target, label = _target(row), self.label_of(row)
            referent, pronoun = fold_quotes(target.text("span1_text")), fold_quotes(target.text("span2_text"))
            fields = {"p": _marked(row, pronoun), "pronoun": pronoun, "referent": referent}
            if training and self.args.cloze_eval and label == 0:
                left_out += 1
            elif not self._ranks_candidates:
                yield Example(row.where, index_of(row, number), fields, label, (referent,))
            else:
                for others in _candidates(row, referent, training):
                    aim = 0 if training and label is not None else label
                    yield Example(row.where, index_of(row, number), fields, aim, (referent, *others))
        if left_out:
            ranks.log(f"Notice: cloze training on WSC uses only the True rows, and leaves out {left_out}.")

    def _verdicts(self, predicted: Sequence[int]) -> Sequence[int]:
        return [int(choice == 0) for choice in predicted] if self._ranks_candidates else predicted

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        return {"accuracy": metrics.accuracy([example.label for example in examples], self._verdicts(predicted))}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        return super().prediction_lines(examples, self._verdicts(predicted))


def _target(row: Row) -> Row:
    """Hugging Face's rows have its fields at the top."""
    return row if row.has("span1_text") else row.row("target")


def _marked(row: Row, pronoun: str) -> str:
    """The text with asterisks around the pronoun. The official indices are sometimes off by one."""
    words, index = fold_quotes(row.text("text")).split(), _target(row).integer("span2_index")
    near = [place for place in (index, index - 1, index + 1) if 0 <= place < len(words)]
    exact = [place for place in near if words[place] == pronoun]
    beginning = [place for place in near if words[place].lower().startswith(pronoun.lower())]
    if not (exact or beginning):
        raise row.error(f"the pronoun {pronoun!r} is not at or next to word {index} (span2_index) of the text")
    place = (exact or beginning)[0]
    words[place] = f"*{words[place][: len(pronoun)]}* {words[place][len(pronoun) :]}".rstrip()
    return " ".join(words)


def _candidates(row: Row, referent: str, training: bool) -> list[list[str]]:
    listed = row.rows("candidates") if row.get("candidates") else []
    others = [text for text in dict.fromkeys(fold_quotes(each.text("text")) for each in listed) if text != referent]
    if not others:
        raise row.error(
            "--wsc-negative needs other `candidates` in each row, and the official data has none. "
            "Add them or drop the flag"
        )
    if not training or len(others) <= _MOST_CANDIDATES:
        return [others]
    return [(others * 2)[start : start + _MOST_CANDIDATES] for start in range(0, len(others), _MOST_CANDIDATES)]
