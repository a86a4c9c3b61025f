"""A user's own classification task, described by a small JSON file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from arguments import Settings
from data_utils.readers.json_files import read_object
from data_utils.readers.row import Row, plain
from mastercopy.errors import did_you_mean
from tasks.choices.dataset import Dataset
from tasks.choices.pattern import BLANK, SLOT, Cut, Pattern
from tasks.metrics import Metric

_KEYS = ("fields", "pattern", "labels", "label_field")
_PLACEHOLDER = re.compile(r"( ?\{[^{}]+\}| ?\[MASK\])")


class TaskFile(Dataset):
    scored_by = (Metric.ACCURACY, Metric.MACRO_F1)
    numbers_labels = False

    def __init__(self, path: Path, args: Settings, content: dict[str, Any] | None = None) -> None:
        """Read the task file at `path`, or use `content`, the copy saved in a checkpoint."""
        super().__init__(args)
        self.name = path.name.partition(".")[0]
        self.task_file = content or read_object(path)
        self._spec = spec = Row.of(self.task_file, str(path))
        for key in map(plain, self.task_file):
            if key not in _KEYS:
                problem = f"{key!r} is not one of {', '.join(_KEYS)}.{did_you_mean(key, _KEYS)}"
                raise spec.error(problem.rstrip(".?"))
        words = spec.row("labels")
        written = sorted((label for label, _ in words.cells), key=lambda label: (plain(label), label.strip()))
        self.labels = [label.strip() for label in written]  # sorted, since a classifier head needs a fixed order
        self._words = [words.text(label).strip() for label in written]
        if len(set(self.labels)) < max(2, len(self.labels)) or not all([*self.labels, *self._words]):
            raise spec.error("'labels' must map two or more distinct labels to a word each")
        self.label_field = spec.text("label_field") if spec.get("label_field") else "label"
        pattern = spec.text("pattern")
        in_pattern = list(dict.fromkeys(re.findall(r"\{([^{}]+)\}", pattern)))
        self._fields = spec.texts("fields") if spec.get("fields") else in_pattern
        if not in_pattern or set(in_pattern) != set(self._fields):
            raise spec.error("the pattern must use each of the fields, written as {field}, and no other")
        for name in in_pattern:
            if f"{plain(name)}.".startswith(f"{plain(self.label_field)}."):
                raise spec.error(f"the pattern holds {{{name}}}, the label that the model is to find. Take it out")
        self.key_fields = self._fields[:1]
        self.text_fields = {f"field{index}": name for index, name in enumerate(self._fields)}
        self.patterns = (self._parse_pattern(pattern),)
        slots = [f"{{{name}}}" for name in self.text_fields]
        self.text_pair = slots[0], " ".join(slots[1:])

    def _parse_pattern(self, pattern: str) -> Pattern:
        """Split the user's pattern into pieces. A space before [MASK] is moved to the front of the label words."""
        if pattern.count(BLANK) != 1:
            raise self._spec.error(f"the pattern must hold {BLANK} once, where the label word goes")
        pieces: list[str] = [SLOT, SLOT]
        for index, part in enumerate(_PLACEHOLDER.split(pattern)):
            space = " " if part.startswith(" ") else ""
            name = part.removeprefix(" ")
            if index % 2 == 0:  # literal text between the placeholders
                pieces += [part.replace("{", "{{").replace("}", "}}")] if part else []
            elif name == BLANK:
                pieces += [SLOT, BLANK]
                self._words = [space + word for word in self._words]
            else:
                number = self._fields.index(name.strip("{}"))
                pieces.append(Cut(f"{space}{{field{number}}}"))
        return tuple(pieces)

    def fingerprints(self) -> dict[str, str]:
        return {
            "the task file's fields": json.dumps(list(map(plain, self._fields))),
            "the task file's label_field": plain(self.label_field),
        }

    def label_words(self) -> Sequence[str]:
        return self._words
