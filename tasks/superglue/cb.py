"""CommitmentBank: RTE with a third, neutral label."""

from tasks.choices.pattern import BLANK, SLOT, Cut
from tasks.metrics import Metric
from tasks.superglue.rte import RTE


class CB(RTE):
    name = "CB"
    labels = ("entailment", "contradiction", "neutral")
    scored_by = (Metric.ACCURACY, Metric.MACRO_F1)
    patterns = (
        *RTE.patterns[:4],
        (SLOT, Cut("{p}"), SLOT, " question:", Cut(" {h}"), " true, false or neither?", SLOT, " answer:", BLANK),
    )
