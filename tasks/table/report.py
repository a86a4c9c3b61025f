"""The report that a table's run ends with: scores beside their baseline, each class, the confusions, and a plot."""

import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mastercopy.errors import printable
from tasks.metrics import baseline_answer, format_score
from tasks.table.scores import LabelScores, NumberScores, Scores

_LOGGED_CLASSES, _LOGGED_CONFUSIONS = 12, 5
_LISTED_CONFUSIONS = 50
_DRAWN_CLASSES = 100
_CLASSES_WITH_COUNTS = 25  # a larger confusion matrix has no room for numbers
_LONGEST_DRAWN_LABEL = 40


@dataclass(frozen=True)
class TableReport:
    scores: Scores

    @cached_property
    def _content(self) -> dict[str, Any]:
        """The report as plain data, which is what report.json holds."""
        scores = self.scores
        content = {"metrics": scores.metrics(), "baseline": scores.baseline()}
        if isinstance(scores, NumberScores):
            return content
        classes = [
            {
                "label": scores.labels[label],
                "precision": its.precision,
                "recall": its.recall,
                "f1": its.f1,
                "rows": its.rows,
            }
            for label, its in scores.by_class().items()
        ]
        commonest = sorted(scores.confusions().items(), key=lambda item: (-item[1], item[0]))[:_LISTED_CONFUSIONS]
        confusions = [
            {"label": scores.labels[true], "taken for": scores.labels[predicted], "rows": count}
            for (true, predicted), count in commonest
        ]
        return content | {"classes": classes, "confusions": confusions}

    def _lines(self, most_classes: int | None, most_confusions: int | None) -> list[str]:
        content = self._content
        baseline = f"always {baseline_answer(next(iter(content['metrics'])))}"
        metrics = [
            {"metric": name, "model": value, baseline: content["baseline"].get(name, "")}
            for name, value in content["metrics"].items()
        ]
        lines = ["", *_aligned(metrics)]
        if classes := content.get("classes"):
            if most_classes and len(classes) > most_classes:
                lines += ["", f"The {most_classes} weakest of {len(classes):,} labels. report.txt has all."]
                classes = sorted(classes, key=lambda each: each["f1"])[:most_classes]
            lines += ["", *_aligned(classes)]
        if confusions := content.get("confusions"):
            lines += ["", *_aligned(confusions[:most_confusions])]
        return lines

    def summary(self) -> list[str]:
        return [*self._lines(_LOGGED_CLASSES, _LOGGED_CONFUSIONS), ""]

    def files(self) -> dict[str, str | bytes]:
        image = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # Matplotlib's font lacks some scripts
            self.figure().savefig(image, format="png", dpi=120)
        return {
            "report.txt": "\n".join(self._lines(None, None)[1:]) + "\n",
            "report.json": json.dumps(self._content, indent=1) + "\n",
            "report.png": image.getvalue(),
        }

    def figure(self) -> Any:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 6), layout="constrained")
        if isinstance(self.scores, NumberScores):
            _draw_scatter(figure, self.scores)
        else:
            _draw_confusions(figure, self.scores)
        scores = (f"{name} {format_score(value)}" for name, value in self._content["metrics"].items())
        figure.suptitle(",  ".join(scores), fontsize="medium")
        return figure


def _aligned(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Lay rows out under their keys, with names to the left and numbers to the right."""

    def cell(value: Any) -> str:
        return format_score(value) if isinstance(value, float) else printable(value)

    columns = []
    for name, first in rows[0].items():
        cells = [name, *(cell(row[name]) for row in rows)]
        width = max(map(len, cells))
        columns.append([each.ljust(width) if isinstance(first, str) else each.rjust(width) for each in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _draw_scatter(figure: Any, scores: NumberScores) -> None:
    axes = figure.subplots()
    axes.plot(scores.true, scores.predicted, ".", alpha=0.4)
    axes.axline((scores.true[0],) * 2, slope=1, color="gray", linestyle="--", label="no error")
    axes.set_xlabel(printable(scores.name), parse_math=False)
    axes.set_ylabel(f"predicted {printable(scores.name)}", parse_math=False)
    axes.legend(loc="upper left", frameon=False)


def _draw_confusions(figure: Any, scores: LabelScores) -> None:
    classes = scores.by_class()
    drawn = sorted(sorted(classes, key=lambda label: -classes[label].rows)[:_DRAWN_CLASSES]) or [0]
    pairs = scores.confusions()
    pairs.update({(label, label): its.hits for label, its in classes.items()})
    counts = np.array([[pairs[true, predicted] for predicted in drawn] for true in drawn])
    shares = counts / [[max(1, classes[label].rows if classes else 0)] for label in drawn]
    figure.set_size_inches(6.5 + 0.14 * len(drawn), 5.5 + 0.14 * len(drawn))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the label's rows", shrink=0.6)
    names = [printable(scores.labels[label][:_LONGEST_DRAWN_LABEL]) for label in drawn]
    text = {"parse_math": False, "fontsize": "medium" if len(drawn) <= _CLASSES_WITH_COUNTS else "small"}
    axes.set_xticks(range(len(drawn)), names, rotation=90, **text)
    axes.set_yticks(range(len(drawn)), names, **text)
    some = f" (the {len(drawn)} commonest)" if len(drawn) < len(classes) else ""
    axes.set(xlabel="prediction", ylabel=f"label{some}")
    for row, column in np.argwhere(counts) if len(drawn) <= _CLASSES_WITH_COUNTS else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center", fontsize="small")
