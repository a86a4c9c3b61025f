"""ReCoRD: which entity of a news passage fills the query's gap?"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from data_utils.files import fold_quotes
from data_utils.row import Row
from tasks.choices import metrics
from tasks.choices.dataset import Dataset, Example, index_of
from tasks.choices.pattern import BLANK, Cut

_MAX_DISTRACTORS = 9


class _Query(NamedTuple):
    idx: int | str
    text: str
    answers: list[str]


class ReCoRD(Dataset):
    name = "ReCoRD"
    key_fields = ("passage",)
    has_own_choices = True
    metric_names = ("EM", "F1")
    text_pair = ("{p}", "{before} {choice}{after}")
    patterns = ((Cut("{p}"), " {before}", BLANK, "{after}"),)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        shuffler = random.Random(42)
        examples: list[Example] = []
        for number, row in enumerate(rows):
            examples += _passage_examples(row, number, training, shuffler)
        return iter(sorted(examples, key=lambda example: len(example.choices)))

    def metrics(self, examples: Sequence[Example], predicted: Sequence[int]) -> dict[str, float]:
        pairs = [(example.gold, example.choices[index]) for example, index in zip(examples, predicted, strict=True)]
        exact = sum(metrics.answer_words(given) in map(metrics.answer_words, answers) for answers, given in pairs)
        overlap = sum(max(metrics.word_f1(answer, given) for answer in answers) for answers, given in pairs)
        return {"EM": 100.0 * exact / len(pairs), "F1": 100.0 * overlap / len(pairs)}

    def prediction_lines(self, examples: Sequence[Example], predicted: Sequence[int]) -> list[dict[str, Any]]:
        return [{"idx": e.idx, "label": e.choices[index]} for e, index in zip(examples, predicted, strict=True)]


def _read_flat_row(row: Row, number: int) -> tuple[str, list[str], list[_Query]]:
    """Return the passage, entities and query of a row in Hugging Face's format, which has a row for each query."""
    answers = row.texts("answers") if row.has("answers") else []
    query = _Query(index_of(row, number, "query"), row.text("query"), answers)
    return row.text("passage"), row.texts("entities"), [query]


def _read_nested_row(row: Row, number: int) -> tuple[str, list[str], list[_Query]]:
    """Return the passage, entities and queries of a row in the official format."""
    text = row.row("passage").text("text")
    entities = [text[each.integer("start") : each.integer("end") + 1] for each in row.row("passage").rows("entities")]
    queries = []
    for query in row.rows("qas"):
        answers = [answer.text("text") for answer in query.rows("answers")] if query.has("answers") else []
        queries.append(_Query(index_of(query, number), query.text("query"), answers))
    return text, entities, queries


def _passage_examples(row: Row, number: int, training: bool, shuffler: random.Random) -> Iterator[Example]:
    """Yield an example for each query or, in training, for each right answer, placed first among some wrong ones."""
    text, named, queries = (_read_flat_row if row.has("query") else _read_nested_row)(row, number)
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
