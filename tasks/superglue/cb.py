"""CommitmentBank: RTE with a third, neutral label."""

from tasks.choices.pattern import BLANK, SLOT, Cut
from tasks.superglue.rte import RTE


class CB(RTE):
    name = "CB"
    labels = ("entailment", "contradiction", "neutral")
    metric_names = ("accuracy", "f1-macro")
    patterns = (
        *RTE.patterns[:4],
        (SLOT, Cut("{p}"), SLOT, " question:", Cut(" {h}"), " true, false or neither?", SLOT, " answer:", BLANK),
    )
