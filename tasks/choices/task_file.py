"""A user's own classification task, described by a small JSON file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from arguments import Settings
from data_utils.json_files import read_object
from data_utils.row import Row, plain
from mastercopy.errors import did_you_mean
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, Cut, Pattern

_KEYS = ("fields", "pattern", "labels", "label_field")
_PLACEHOLDER = re.compile(r"( ?\{[^{}]+\}| ?\[MASK\])")


class TaskFile(Dataset):
    metric_names = ("accuracy", "f1-macro")
    numbers_labels = False

    def __init__(self, path: Path, args: Settings) -> None:
        super().__init__(args)
        self.name = path.name.partition(".")[0]
        self._described = described = Row(read_object(path), str(path))
        for key in described.names():
            if key not in _KEYS:
                raise described.error(
                    f"{key!r} is not one of {', '.join(_KEYS)}.{did_you_mean(key, _KEYS)}".rstrip(".?")
                )
        words = described.row("labels")
        self.labels = sorted(words.spellings(), key=plain)  # a head depends on the order, and JSON has none
        self._words = [words.text(label).strip() for label in self.labels]
        if len(words.names()) < max(2, len(self.labels)) or not all(self._words):
            raise described.error("'labels' must map two or more distinct labels to a word each")
        self._label_field = described.text("label_field") if described.get("label_field") else "label"
        pattern = described.text("pattern")
        in_pattern = list(dict.fromkeys(re.findall(r"\{([^{}]+)\}", pattern)))
        self._fields = described.texts("fields") if described.get("fields") else in_pattern
        if not in_pattern or set(in_pattern) != set(self._fields):
            raise described.error("the pattern must use each of the fields, written as {field}, and no other")
        self.key_fields = self._fields[:1]
        self.patterns = (self._pieces(pattern),)
        slots = [f"{{field{index}}}" for index in range(len(self._fields))]
        self.text_pair = slots[0], " ".join(slots[1:])

    def _pieces(self, pattern: str) -> Pattern:
        if pattern.count(BLANK) != 1:
            raise self._described.error(f"the pattern must hold {BLANK} once, where the label word goes")
        pieces: list[str] = []
        for index, part in enumerate(_PLACEHOLDER.split(pattern)):
            space, name = " " * part.startswith(" "), part.removeprefix(" ")
            if index % 2 == 0:
                pieces += [part.replace("{", "{{").replace("}", "}}")] if part else []
            elif name == BLANK:
                pieces.append(BLANK)
                self._words = [space + word for word in self._words]
            else:
                pieces.append(Cut(f"{space}{{field{self._fields.index(name[1:-1])}}}"))
        return tuple(pieces)

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        return self.plain_examples(rows, {f"field{i}": name for i, name in enumerate(self._fields)}, self._label_field)

    def fingerprints(self) -> dict[str, str]:
        return {
            "the task file's fields": json.dumps(list(map(plain, self._fields))),
            "the task file's label_field": plain(self._label_field),
        }

    def label_words(self) -> Sequence[str]:
        return self._words
