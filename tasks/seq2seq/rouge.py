"""ROUGE, by the `rouge-score` package."""

import re
import statistics
from collections.abc import Sequence

from mastercopy.errors import MastercopyError

KINDS = {"rouge-1": "rouge1", "rouge-2": "rouge2", "rouge-l": "rougeLsum"}


class Rouge:
    """Stemmed F-measures from 0 to 1. ROUGE-L is the summary-level one."""

    def __init__(self) -> None:
        try:
            from rouge_score.rouge_scorer import RougeScorer
        except ImportError as error:
            raise MastercopyError("seq2seq tasks need rouge-score. Install the 'seq2seq' extra.") from error
        self._scorer = RougeScorer(list(KINDS.values()), use_stemmer=True)

    def __call__(self, references: Sequence[str], written: Sequence[str]) -> dict[str, float]:
        scores = [self._scorer.score(*map(_a_sentence_a_line, pair)) for pair in zip(references, written, strict=True)]
        return {name: statistics.fmean(score[kind].fmeasure for score in scores) for name, kind in KINDS.items()}


def _a_sentence_a_line(text: str) -> str:
    return re.sub(r"\[SEP\]|(?<=[.?!])\s+", "\n", text)
