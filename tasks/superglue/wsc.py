"""WSC: does the pronoun refer to this noun phrase?"""

from collections.abc import Iterable, Iterator

from arguments import Settings
from data_utils.readers.row import Row
from data_utils.tokenizer import fold_quotes
from mastercopy.runtime import ranks
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, SLOT, Cut

_MAX_CANDIDATES = 9
_QUESTION = " Question: In the passage above, what does the pronoun '*{pronoun}*' refer to?"


class WSC(Dataset):
    name = "WSC"
    key_fields = ("text",)
    labels = ("False", "True")
    own_flags = ("wsc_negative",)
    text_pair = ("{p}", "{referent}")
    patterns = (
        (SLOT, Cut("{p}"), SLOT, " The pronoun '*{pronoun}*' refers to", SLOT, BLANK, "."),
        (SLOT, Cut("{p}"), SLOT, " In the previous sentence, the pronoun '*{pronoun}*' refers to", SLOT, BLANK, "."),
        (SLOT, Cut("{p}"), SLOT, _QUESTION, SLOT, " Answer:", BLANK, "."),
    )

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        self.ranks_candidates = args.cloze_eval and args.wsc_negative
        self.has_own_choices = args.cloze_eval
        self.is_generative = args.cloze_eval and not args.wsc_negative

    def fingerprints(self) -> dict[str, str]:
        return {"--wsc-negative": str(self.ranks_candidates)}

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        left_out = 0
        for number, row in enumerate(rows):
            target = _target(row)
            label = self.label_of(row)
            referent, pronoun = fold_quotes(target.text("span1_text")), fold_quotes(target.text("span2_text"))
            fields = {"p": _mark_pronoun(row, pronoun), "pronoun": pronoun, "referent": referent}
            if training and self.args.cloze_eval and label == 0:
                left_out += 1
            elif not self.ranks_candidates:
                yield Example(row.where, index_of(row, number), fields, label, (referent,))
            else:
                for others in _candidate_groups(row, referent, training):
                    example_label = 0 if training and label is not None else label
                    yield Example(row.where, index_of(row, number), fields, example_label, (referent, *others))
        if left_out:
            ranks.log(f"Notice: cloze training on WSC uses only the True rows, and leaves out {left_out}.")


def _target(row: Row) -> Row:
    """Return the object with the pronoun and noun spans: `target`, or the row itself in Hugging Face's format."""
    return row if row.has("span1_text") else row.row("target")


def _mark_pronoun(row: Row, pronoun: str) -> str:
    """Return the text with asterisks around the pronoun, allowing for official indices that are off by one."""
    words = fold_quotes(row.text("text")).split()
    index = _target(row).integer("span2_index")
    near = [position for position in (index, index - 1, index + 1) if 0 <= position < len(words)]
    exact = [position for position in near if words[position] == pronoun]
    beginning = [position for position in near if words[position].lower().startswith(pronoun.lower())]
    if not (exact or beginning):
        raise row.error(f"the pronoun {pronoun!r} is not at or next to word {index} (span2_index) of the text")
    position = (exact or beginning)[0]
    words[position] = f"*{words[position][: len(pronoun)]}* {words[position][len(pronoun) :]}".rstrip()
    return " ".join(words)


def _candidate_groups(row: Row, referent: str, training: bool) -> list[list[str]]:
    """Return the candidate noun phrases other than `referent`, normally as a single group.

    In training, a longer list is split into groups of _MAX_CANDIDATES. The last group wraps around to the start.
    """
    listed = row.rows("candidates") if row.get("candidates") else []
    others = [text for text in dict.fromkeys(fold_quotes(each.text("text")) for each in listed) if text != referent]
    if not others:
        problem = "--wsc-negative needs other `candidates` in each row, and the official data has none"
        raise row.error(f"{problem}. Add them or drop the flag")
    if not training or len(others) <= _MAX_CANDIDATES:
        return [others]
    return [(others * 2)[start : start + _MAX_CANDIDATES] for start in range(0, len(others), _MAX_CANDIDATES)]
