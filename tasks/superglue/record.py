"""ReCoRD: which entity of a news passage fills the query's gap?"""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from data_utils.readers.row import Row
from data_utils.tokenizer import fold_quotes
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut
from tasks.metrics import Metric, answer_words, word_f1

_MAX_DISTRACTORS = 9
_Query = tuple[int | str, str, list[str]]  # (idx, query text, correct answers)


class ReCoRD(Dataset):
    name = "ReCoRD"
    key_fields = ("passage",)
    has_own_choices = True
    scored_by = (Metric.RECORD_EXACT, Metric.RECORD_F1)
    text_pair = ("{p}", "{before} {choice}{after}")
    patterns = ((Cut("{p}"), " {before}", BLANK, "{after}"),)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        shuffler = random.Random(42)
        for number, row in enumerate(rows):
            read = (_read_nested_row if self.is_nested(row) else _read_flat_row)(row, number)
            yield from _passage_examples(row, *read, training, shuffler)

    def in_order(self, examples: Iterable[Example]) -> list[Example]:
        return sorted(examples, key=lambda example: len(example.choices))

    def is_nested(self, row: Row) -> bool:
        return not row.has("query")

    def prediction(self, example: Example, index: int) -> str:
        return example.choices[index]

    def outcome(self, example: Example, index: int) -> Hashable:
        given = example.choices[index]
        is_exact = answer_words(given) in map(answer_words, example.gold)
        return is_exact, max(word_f1(answer, given) for answer in example.gold)

    def score(self, outcomes: Counter[Any]) -> dict[str, float]:
        exact, overlap = (sum(each[part] * count for each, count in outcomes.items()) for part in (0, 1))
        return {"EM": 100.0 * exact / outcomes.total(), "F1": 100.0 * overlap / outcomes.total()}


def _read_flat_row(row: Row, number: int) -> tuple[str, list[str], list[_Query]]:
    """Return the passage, entities and query of a row in Hugging Face's format, which has a row for each query."""
    answers = row.texts("answers") if row.has("answers") else []
    query = index_of(row, number, "query"), row.text("query"), answers
    return row.text("passage"), row.texts("entities"), [query]


def _read_nested_row(row: Row, number: int) -> tuple[str, list[str], list[_Query]]:
    """Return the passage, entities and queries of a row in the official format."""
    text = row.row("passage").text("text")
    entities = [text[each.integer("start") : each.integer("end") + 1] for each in row.row("passage").rows("entities")]
    queries = []
    for query in row.rows("qas"):
        answers = [answer.text("text") for answer in query.rows("answers")] if query.has("answers") else []
        queries.append((index_of(query, number), query.text("query"), answers))
    return text, entities, queries


def _passage_examples(
    row: Row, text: str, named: list[str], queries: list[_Query], training: bool, shuffler: random.Random
) -> Iterator[Example]:
    """Yield one example per query. In training, yield one per correct answer, with that answer as choice 0."""
    entities = sorted(set(map(fold_quotes, named)))
    if not entities or not all(entities):
        raise row.error("the passage has no entities, or one that is outside its text")
    passage = fold_quotes(text).replace("@highlight\n", "- ")
    for idx, query, given in queries:
        before, gap, after = fold_quotes(query).partition("@placeholder")
        if not gap:
            raise row.error("a query has no @placeholder")
        fields = {"p": passage, "before": before.rstrip(), "after": after}
        answers = sorted(set(map(fold_quotes, given)))
        if not (training and answers):
            yield Example(row.where, idx, fields, 0 if answers else None, tuple(entities), answers)
            continue
        for answer in answers:
            distractors = [entity for entity in entities if entity not in answers]
            if len(distractors) > _MAX_DISTRACTORS:
                shuffler.shuffle(distractors)
            yield Example(row.where, idx, fields, 0, (answer, *distractors[:_MAX_DISTRACTORS]), answers)
