"""ReCoRD: which entity of a news passage fills the query's gap?"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from data_utils.files import fold_quotes
from data_utils.records import Row
from tasks.choices import metrics
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut

_MOST_DISTRACTORS = 9


class ReCoRD(Dataset):
    name = "ReCoRD"
    has_own_choices = True
    metric_names = ("EM", "F1")
    text_pair = ("{p}", "{before} {choice}{after}")
    patterns = ((Cut("{p}"), " {before}", BLANK, "{after}"),)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        shuffler = random.Random(42)
        examples = [
            example for number, row in enumerate(rows) for example in _of_passage(row, number, training, shuffler)
        ]
        return iter(sorted(examples, key=lambda example: len(example.choices)))

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        pairs = [(example.gold, example.choices[index]) for example, index in zip(examples, predicted, strict=True)]
        exact = sum(metrics.answer_words(given) in map(metrics.answer_words, answers) for answers, given in pairs)
        overlap = sum(max(metrics.word_f1(answer, given) for answer in answers) for answers, given in pairs)
        return {"EM": 100.0 * exact / len(pairs), "F1": 100.0 * overlap / len(pairs)}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        return [{"idx": e.idx, "label": e.choices[index]} for e, index in zip(examples, predicted, strict=True)]


def _of_passage(row: Row, number: int, training: bool, shuffler: random.Random) -> Iterator[Example]:
    text = fold_quotes(row.row("passage").text("text"))
    entities = sorted({text[e.integer("start") : e.integer("end") + 1] for e in row.row("passage").rows("entities")})
    if not entities or not all(entities):
        raise row.error("the passage has no entities, or one that lies outside its text")
    passage = text.replace("@highlight\n", "- ")
    for query in row.rows("qas"):
        before, gap, after = fold_quotes(query.text("query")).partition("@placeholder")
        if not gap:
            raise row.error("a query has no @placeholder")
        idx, fields = index_of(query, number), {"p": passage, "before": before.rstrip(), "after": after}
        answers = (
            sorted({fold_quotes(answer.text("text")) for answer in query.rows("answers")})
            if query.get("answers")
            else []
        )
        if not (training and answers):
            yield Example(row.where, idx, fields, 0 if answers else None, tuple(entities), answers)
            continue
        for answer in answers:
            distractors = [entity for entity in entities if entity not in answers]
            if len(distractors) > _MOST_DISTRACTORS:
                shuffler.shuffle(distractors)
            yield Example(row.where, idx, fields, 0, (answer, *distractors[:_MOST_DISTRACTORS]), answers)
