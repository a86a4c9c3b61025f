"""A first pass over a table, which keeps of each row only its target, its place and a hash of its texts."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_utils.batching import Ids
from data_utils.readers.tables import listed
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from tasks.table.cells import Cells, text_in
from tasks.table.columns import Columns
from tasks.table.holding_out import key_of

MAX_LABELS = 10_000
_ID = re.compile(r"\s*([a-z]{0,12}[-_# ]?[0-9][-_.0-9]*|(?=.*[0-9])[-0-9a-f]{16,})\s*", re.IGNORECASE)
_FEWEST_IDS = 10
_ROWS_JUDGED = 200  # a text column is taken for ids by this many rows at its top


class Lists:
    """Many short lists of numbers, end to end in one array."""

    def __init__(self, typecode: str) -> None:
        self._items: Any = array(typecode)
        self._starts = array("q", [0])

    def append(self, items: Iterable[Any]) -> None:
        self._items.extend(items)
        self._starts.append(len(self._items))

    def __getitem__(self, index: int) -> Any:
        return self._items[self._starts[index] : self._starts[index + 1]]

    @property
    def items(self) -> NDArray[Any]:
        """All items, as an array through which they can be changed."""
        return np.asarray(self._items)

    @property
    def owners(self) -> Ids:
        """The index of each item's list."""
        return np.repeat(np.arange(len(self._starts) - 1), np.diff(self._starts))


class Table:
    """The rows of some files. Only a row with a text and a label has a target."""

    def __init__(
        self, paths: Sequence[Path], columns: Columns, make_cells: Callable[[Sequence[str]], Cells], needs_labels: bool
    ) -> None:
        self.name = ", ".join(map(str, paths))
        self.columns = columns
        self.has_header = False  # whether some file is of a format that has one
        self.spellings: dict[str, str] = {}  # each label as it is spelt, and where it first is
        # A row's number, or its labels. Those are indices into `spellings` until `Targets.adopt` has been called.
        self.targets = Lists("d")
        self._indices: dict[str, int] = {}
        self._wheres = Lists("B")
        keys, labelled, with_text = array("Q"), bytearray(), bytearray()
        first_texts: list[dict[str, str]] = []
        for path in paths:
            cells = make_cells(columns.labels)
            for row in columns.rows(path, needs_labels):
                texts = {key: text_in(row, key) for key in columns.texts}
                first_texts += [texts] * (len(keys) < _ROWS_JUDGED)
                found = cells.read(row)
                keys.append(key_of(texts.values()))
                with_text.append(any(map(str.strip, texts.values())))
                labelled.append(found is not None)
                self.targets.append(self._numbered(found, row.where) if found and with_text[-1] else ())
                self._wheres.append(row.where.encode(errors="backslashreplace"))
                self.has_header |= row.is_table
            cells.check()
        self.keys = np.asarray(keys)
        self.is_labelled, self.has_text = (np.frombuffer(each, bool) for each in (labelled, with_text))
        for key in columns.texts:
            self._refuse_ids(key, [texts[key] for texts in first_texts])

    def _refuse_ids(self, key: str, texts: Sequence[str]) -> None:
        if len(set(texts)) >= max(_FEWEST_IDS, 0.9 * len(texts)) and all(map(_ID.fullmatch, texts)):
            problem = f"{self.name}: the column {key!r} looks like an id, such as {texts[0]!r}, and not like text"
            raise MastercopyError(f"{problem}. Name another with --text-key.")

    def _numbered(self, found: Iterable[str | float], where: str) -> Iterable[float]:
        for value in dict.fromkeys(found):
            if isinstance(value, str) and value not in self._indices:
                if len(self._indices) == MAX_LABELS:
                    raise self.id_error(f"over {MAX_LABELS:,} different values")
                self._indices[value] = len(self._indices)
                self.spellings[value] = where
            yield self._indices[value] if isinstance(value, str) else value

    def id_error(self, evidence: str) -> MastercopyError:
        examples = f", such as {listed(list(self.spellings)[:3])}" if self.spellings else ""
        problem = f"{self.name}: the column {self.columns.labels[0]!r} looks like an id: it has {evidence}{examples}"
        other_task = ", or use --task regress for a quantity" if self.spellings else ""
        return MastercopyError(f"{problem}. Name another with --label-key{other_task}.")

    def where(self, row: int) -> str:
        return self._wheres[row].tobytes().decode()

    def usable_rows(self) -> Ids:
        return np.flatnonzero(self.is_labelled & self.has_text)

    def report_left_out(self) -> None:
        reasons = {"no label": ~self.is_labelled, "no text": self.is_labelled & ~self.has_text}
        for reason, is_left_out in reasons.items():
            if count := int(is_left_out.sum()):
                first = self.where(int(is_left_out.argmax()))
                ranks.log(f"Notice: {count:,} row(s) have {reason}, and are left out. The first is {first}.")
