"""`--task multichoice`: zero-shot evaluation in which each row supplies a text and its choices."""

from collections.abc import Iterable, Iterator, Sequence

from arguments import FINETUNE, Settings
from data_utils.readers.row import Row
from mastercopy import MastercopyError
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut


class MultiChoice(Dataset):
    name = "multichoice"
    key_fields = ("inputs_pretokenized",)
    patterns = ((Cut("{before}"), BLANK, Cut("{after}")),)
    has_own_choices = is_always_cloze = True
    ends_answers = trains = folds_quotes = False

    def __init__(self, args: Settings) -> None:
        if args.program == FINETUNE and not args.test_data:
            raise MastercopyError("--task multichoice needs --test-data, the files to evaluate.")
        super().__init__(args)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        for number, row in enumerate(rows):
            text = row.text("inputs_pretokenized")
            choices = tuple(row.texts("choices_pretokenized"))
            before, blank, after = text.rpartition(BLANK)
            if not choices:
                raise row.error("choices_pretokenized is empty")
            label = row.label("label", range(len(choices)))
            fields = {"before": before.rstrip(), "after": after} if blank else {"before": text, "after": ""}
            yield Example(row.where, index_of(row, number), fields, label, choices)

    def answers(self, example: Example) -> Sequence[str]:
        return example.choices
