"""ROUGE, by the `rouge-score` package."""

import importlib.util
import re
import statistics
from collections.abc import Sequence

from mastercopy import MastercopyError
from tasks.evaluation import stop_point
from tasks.metrics import Metric

KINDS = {Metric.ROUGE_1: "rouge1", Metric.ROUGE_2: "rouge2", Metric.ROUGE_L: "rougeLsum"}
# Matches one Chinese or Japanese character, or a whole word in another non-Latin script.
_OTHER_SCRIPTS = re.compile(r"([\u3040-\u9fff]|[^\W\x00-\u024f\u3040-\u9fff]+)")


def require_package() -> None:
    if importlib.util.find_spec("rouge_score") is None:
        raise MastercopyError("scoring a seq2seq task needs rouge-score. Install the 'seq2seq' extra.")


class Rouge:
    """A scorer that returns mean F-measures from 0 to 1, with stemming. ROUGE-L is the summary-level variant."""

    def __init__(self) -> None:
        require_package()
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer

        self._latin = DefaultTokenizer(use_stemmer=True)
        self._scorer = RougeScorer(list(KINDS.values()), tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        """Split a text into words like `rouge-score`, but keep non-Latin words, which that package drops."""
        parts = enumerate(_OTHER_SCRIPTS.split(text.lower()))
        return [word for index, part in parts for word in ([part] if index % 2 else self._latin.tokenize(part))]

    def __call__(self, references: Sequence[str], written: Sequence[str]) -> dict[str, float]:
        scores = []
        for pair in zip(references, written, strict=True):
            stop_point()  # allow interruption, since scoring a large split takes minutes
            scores.append(self._scorer.score(*map(_sentence_per_line, pair)))
        return {each.key: statistics.fmean(score[kind].fmeasure for score in scores) for each, kind in KINDS.items()}


def _sentence_per_line(text: str) -> str:
    return re.sub(r"\[SEP\]|(?<=[.?!])\s+", "\n", text)
