"""Every metric of a table, against scikit-learn and SciPy."""

import io
import json

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils.class_weight import compute_class_weight

from tasks.table.report import TableReport
from tasks.table.targets import Classes, LabelSets, Numbers

NAMES = list("abcdefg")


def scored(targets, true, predicted):
    scores = targets.new_scores()
    for pair in zip(true, predicted, strict=True):
        scores.add(*pair)
    return scores


def by_class(scores):
    return np.array([[each.precision, each.recall, each.f1, each.rows] for each in scores.by_class().values()]).T


@pytest.mark.parametrize("seed", range(20))
def test_classes(seed):
    rng = np.random.default_rng(seed)
    true = rng.choice(7, 5 + 3 * seed, p=[0.6, *[0.08] * 5, 0])  # one class is only ever predicted
    predicted = np.where(rng.random(len(true)) < 0.5, true, rng.integers(7, size=len(true)))
    scores = scored(Classes(NAMES), true[:, None], predicted[:, None])

    def wanted(answers):
        f1 = metrics.f1_score(true, answers, average="macro")
        return pytest.approx({"f1-macro": f1, "accuracy": 100 * metrics.accuracy_score(true, answers)})

    assert scores.metrics() == wanted(predicted)
    assert scores.baseline() == wanted(DummyClassifier().fit(true, true).predict(true))
    each = metrics.precision_recall_fscore_support(true, predicted, zero_division=0)
    assert by_class(scores) == pytest.approx(np.array(each))
    matrix = metrics.confusion_matrix(true, predicted, labels=range(7))
    assert scores.confusions() == {(i, j): matrix[i, j] for i, j in np.argwhere(matrix) if i != j}


@pytest.mark.parametrize("seed", range(20))
def test_label_sets(seed):
    rng = np.random.default_rng(seed)
    true = rng.random((5 + 3 * seed, 7)) < 0.25
    predicted = true ^ (rng.random(true.shape) < 0.1)
    scores = scored(LabelSets(NAMES), map(np.flatnonzero, true), map(np.flatnonzero, predicted))

    def wanted(answers):
        f1s = {
            f"f1-{how}": metrics.f1_score(true, answers, average=how, zero_division=np.nan)
            for how in ("macro", "micro")
        }
        return pytest.approx(f1s | {"accuracy": 100 * metrics.accuracy_score(true, answers)})

    assert scores.metrics() == wanted(predicted)
    assert scores.baseline() == wanted(np.eye(7, dtype=bool)[[true.sum(0).argmax()] * len(true)])
    occurring = np.flatnonzero((true | predicted).any(0))
    each = metrics.precision_recall_fscore_support(true, predicted, labels=occurring, zero_division=0)
    assert by_class(scores) == pytest.approx(np.array(each))


@pytest.mark.parametrize("seed", range(20))
def test_numbers(seed):
    rng = np.random.default_rng(seed)
    true = rng.integers(6, size=8 + 3 * seed) * 10.0 ** (seed - 10)  # many are tied
    predicted = true + rng.integers(3, size=len(true)) * true.std()
    scores = scored(Numbers(["x"]), true[:, None], predicted[:, None])

    def errors(answers):
        return {
            "rmse": metrics.root_mean_squared_error(true, answers),
            "mae": metrics.mean_absolute_error(true, answers),
        }

    correlations = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    assert scores.metrics() == pytest.approx(errors(predicted) | correlations, rel=1e-9, abs=0)
    assert scores.baseline() == pytest.approx(errors(DummyRegressor().fit(true, true).predict(true)), rel=1e-9, abs=0)


def test_a_constant_prediction_has_no_correlation():
    found = scored(Numbers(["x"]), [[1], [2]], [[3], [3]]).metrics()
    assert (found["pearson"], found["spearman"]) == (0, 0)


def test_losses_and_balanced_weights():
    rng = np.random.default_rng(0)
    true, logits = np.array([0] * 9 + [1, 1, 2]), torch.from_numpy(rng.normal(size=(12, 3)))
    classes, sets = Classes(NAMES[:3]), LabelSets(NAMES[:3])
    weights = classes.balancing_weights(true, 12)
    assert weights.numpy() == pytest.approx(compute_class_weight("balanced", classes=np.arange(3), y=true))
    loss = classes.losses(logits, classes.as_tensor(true[:, None]), weights).mean()
    assert loss == pytest.approx(metrics.log_loss(true, logits.softmax(1), sample_weight=weights[true]))
    loss = sets.losses(logits, sets.as_tensor(true[:, None])).mean()
    assert loss == pytest.approx(metrics.log_loss(np.eye(3)[true].flatten(), logits.sigmoid().flatten()))
    assert sets.balancing_weights(true, 12).tolist() == pytest.approx([3 / 9, 10 / 2, 11])


def test_the_report_lists_and_draws_the_confusions_and_keeps_labels_as_text():
    labels = ["$a_$", "\x1b[2Jb", "\u597d"]
    report = TableReport(scored(Classes(labels), [[0], [0], [0], [1], [2]], [[0], [1], [1], [1], [0]]))
    files = report.files()
    assert json.loads(files["report.json"])["confusions"][0] == {"label": "$a_$", "taken for": labels[1], "rows": 2}
    assert "\x1b" not in files["report.txt"] + "".join(report.summary())
    assert files["report.txt"].splitlines()[2].split() == ["accuracy", "40.0000", "60.0000"]
    assert imread(io.BytesIO(files["report.png"])).shape[0] > 500
    drawn = report.figure().axes[0].images[0].get_array()
    assert drawn.flatten().tolist() == pytest.approx([1 / 3, 2 / 3, 0, 0, 1, 0, 1, 0, 0])
    points = TableReport(scored(Numbers(["x"]), [[1], [2]], [[3], [5]])).figure().axes[0].lines[0]
    assert points.get_xydata().tolist() == [[1, 3], [2, 5]]
