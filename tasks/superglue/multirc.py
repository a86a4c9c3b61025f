"""MultiRC: is this one of the right answers to a question about a passage?"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from data_utils.readers.row import Row
from data_utils.tokenizer import fold_quotes
from tasks.choices.dataset import Dataset, Example, has_parts, index_of
from tasks.choices.pattern import BLANK, SLOT, Cut
from tasks.metrics import Metric, accuracy, f1

_PASSAGE = Cut("{p-}")
_IS_CORRECT = ' Is the correct answer "'
_BASED_ON = ". Based on the previous passage,"


class MultiRC(Dataset):
    name = "MultiRC"
    key_fields = ("paragraph", "passage")
    labels = (0, 1)
    scored_by = (Metric.MULTIRC_F1, Metric.MULTIRC_EXACT, Metric.MULTIRC_ACCURACY)
    text_pair = ("{p}", "{q} Answer: {a}")
    patterns = (
        (_PASSAGE, ".", SLOT, " Question:", " {q-}?", SLOT, " Is it", " {a}", "?", SLOT, BLANK, "."),
        (_PASSAGE, ".", SLOT, " Question:", " {q-}", "?", SLOT, _IS_CORRECT, "{a}", '"?', SLOT, BLANK, "."),
        (_PASSAGE, _BASED_ON, SLOT, " {q-}", "?", SLOT, ' Is "', "{a}", '" a correct answer?', SLOT, BLANK, "."),
        (SLOT, _PASSAGE, SLOT, " {q-}", "- [", BLANK, "]", SLOT, "{a}"),
        (_PASSAGE, ".", SLOT, " Question:", " {q-}", "?", SLOT, " {a}", "?", SLOT, BLANK, "."),
    )

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        numbers: dict[int, int] = {}  # text hash -> id, for passages and questions in rows without an idx
        for number, row in enumerate(rows):
            if not self.is_nested(row):  # Hugging Face has a row for each answer
                texts = row.text("paragraph"), row.text("question"), row.text("answer")
                idx: tuple[Any, ...] = (*(numbers.setdefault(hash(text), len(numbers)) for text in texts[:2]), number)
                if has_parts(row):
                    parts = zip(idx, ("paragraph", "question", "answer"), strict=True)
                    idx = tuple(index_of(row, default, part) for default, part in parts)
                yield self._example(row, idx, *texts)
                continue
            passage = row.row("passage")
            for question_number, question in enumerate(passage.rows("questions")):
                for answer_number, answer in enumerate(question.rows("answers")):
                    idx = index_of(row, number), index_of(question, question_number), index_of(answer, answer_number)
                    texts = passage.text("text"), question.text("question"), answer.text("text")
                    yield self._example(answer, idx, *texts)

    def _example(self, labelled: Row, idx: Any, passage: str, question: str, answer: str) -> Example:
        fields = {"p": fold_quotes(passage).rstrip(), "q": fold_quotes(question).rstrip(), "a": fold_quotes(answer)}
        return Example(labelled.where, idx, fields, self.label_of(labelled))

    def label_words(self) -> Sequence[str]:
        return (" False", " True") if self.args.pattern_id == 3 else (" No", " Yes")

    def is_nested(self, row: Row) -> bool:
        return not row.has("paragraph")

    def outcome(self, example: Example, index: int) -> Hashable:
        return example.idx[:2], example.label, index

    def score(self, outcomes: Counter[Any]) -> dict[str, float]:
        tally = Counter((gold, predicted) for _, gold, predicted in outcomes.elements())
        questions = {question for question, _, _ in outcomes}
        missed = {question for question, gold, predicted in outcomes if gold != predicted}
        exact = (len(questions) - len(missed)) / len(questions)
        return {"f1a": f1(tally, 1), "em": exact, "acc": accuracy(tally)}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        passages: dict[Any, dict[Any, list[dict[str, Any]]]] = {}
        for example, label in zip(examples, predicted, strict=True):
            passage, question, answer = example.idx
            passages.setdefault(passage, {}).setdefault(question, []).append({"idx": answer, "label": label})
        lines = []
        for passage, questions in passages.items():
            answered = [{"idx": question, "answers": answers} for question, answers in questions.items()]
            lines.append({"idx": passage, "passage": {"questions": answered}})
        return lines
