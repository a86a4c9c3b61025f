"""MultiRC: is this one of the right answers to a question about a passage?"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from data_utils.files import fold_quotes
from data_utils.records import Row
from tasks.choices import metrics
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut


class MultiRC(Dataset):
    name = "MultiRC"
    labels = (0, 1)
    metric_names = ("f1a", "em", "acc")
    text_pair = ("{p}", "{q} Answer: {a}")
    patterns = (
        (Cut("{p-}"), ".", " Question:", " {q-}?", " Is it", " {a}", "?", BLANK, "."),
        (Cut("{p-}"), ".", " Question:", " {q-}", "?", ' Is the correct answer "', "{a}", '"?', BLANK, "."),
        (
            Cut("{p-}"),
            ". Based on the previous passage,",
            " {q-}",
            "?",
            ' Is "',
            "{a}",
            '" a correct answer?',
            BLANK,
            ".",
        ),
        (Cut("{p-}"), " {q-}", "- [", BLANK, "]", "{a}"),
        (Cut("{p-}"), ".", " Question:", " {q-}", "?", " {a}", "?", BLANK, "."),
    )

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        for number, row in enumerate(rows):
            passage = fold_quotes(row.row("passage").text("text")).rstrip()
            for question_number, question in enumerate(row.row("passage").rows("questions")):
                asked = fold_quotes(question.text("question")).rstrip()
                for answer_number, answer in enumerate(question.rows("answers")):
                    idx = index_of(row, number), index_of(question, question_number), index_of(answer, answer_number)
                    fields = {"p": passage, "q": asked, "a": fold_quotes(answer.text("text"))}
                    yield Example(row.where, idx, fields, self.label_of(answer))

    def label_words(self) -> Sequence[str]:
        return (" False", " True") if self.args.pattern_id == 3 else (" No", " Yes")

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        gold = [example.label for example in examples]
        questions = {example.idx[:2] for example in examples}
        missed = {example.idx[:2] for example, label in zip(examples, predicted, strict=True) if label != example.label}
        exact = (len(questions) - len(missed)) / len(questions)
        return {"f1a": metrics.f1(gold, predicted, 1), "em": exact, "acc": metrics.accuracy(gold, predicted)}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        passages: dict[Any, dict[Any, list[dict[str, Any]]]] = {}
        for example, label in zip(examples, predicted, strict=True):
            passage, question, answer = example.idx
            passages.setdefault(passage, {}).setdefault(question, []).append({"idx": answer, "label": label})
        return [
            {
                "idx": passage,
                "passage": {"questions": [{"idx": q, "answers": answers} for q, answers in questions.items()]},
            }
            for passage, questions in passages.items()
        ]
