"""Reading a table's cells as texts, labels or numbers, however a person or a program spelt them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from data_utils.readers.row import Row, parse_cell, plain
from mastercopy import MastercopyError

# How pandas, databases and spreadsheets write a cell that has no value.
_NO_LABEL = {"", "nan", "<na>", "null", "\\n", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!"}
NOT_APPLICABLE = {"na", "n/a", "none", "-"}  # among numbers these are missing ones, but among names they may be labels
_MARKS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True)
_MARKS |= dict.fromkeys(("0", "0.0", "false", "no", "n"), False)
_SEPARATOR = re.compile(r"[,;|\n]")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?")
_MAY_GROUP_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_COLLECTION = re.compile(r"""\s*(?:[\[{]|\((?=['")])|set\()(.*)[\]})]\s*""", re.DOTALL)  # a list, set or tuple
_LARGEST = 1e100  # its square must still be a number
_BITS = {"0", "1", "0.0", "1.0", "true", "false"}


def text_in(row: Row, key: str) -> str:
    """Return a cell as text. Null and NaN count as empty."""
    value = row.get(key)
    return "" if value is None or value != value else row.text(key)


def _label_in(row: Row, key: str) -> str | None:
    text = text_in(row, key)
    is_unlabelled = text == "-1" and row.classes(key)  # how Hugging Face's `datasets` marks that
    return None if is_unlabelled or plain(text) in _NO_LABEL else text


class Cells(ABC):
    """Reads the label columns of one file's rows."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._first: dict[str, str] = {}  # where each way of writing a cell was first met

    @abstractmethod
    def read(self, row: Row) -> list[Any] | None:
        """Return a row's labels as they are spelt, or its number. Return None if it has not been labelled."""

    def check(self) -> None:  # noqa: B027
        """After the last row, raise if the cells could have been meant otherwise than they were read."""


class LabelCells(Cells):
    def read(self, row: Row) -> list[Any] | None:
        (key,) = self._keys
        if isinstance(parse_cell(row.get(key)), list):
            raise row.error(f"{key!r} holds a list. Use --task multilabel")
        label = _label_in(row, key)
        return None if label is None else [label]


class LabelSetCells(Cells):
    """Reads a list of labels from one column, or a 0 or 1 from each of several."""

    def read(self, row: Row) -> list[Any] | None:
        if len(self._keys) > 1:
            return self._marked(row)
        (key,) = self._keys
        if isinstance(row.get(key), list):
            labels = row.texts(key)
        elif (text := _label_in(row, key)) is None:
            return None
        elif collection := _COLLECTION.fullmatch(text):
            items = parse_cell(f"[{collection[1]}]")
            if not isinstance(items, list):
                raise row.error(f'{key!r} holds {text!r:.60}, which is no list. Write it as ["a", "b"], or as a; b')
            labels = Row([(key, items)], row.where).texts(key)
        else:
            for separator in _SEPARATOR.findall(text.strip()):
                self._first.setdefault(separator, row.where)
            labels = _SEPARATOR.split(text)
        labels = [label.strip() for label in labels if label.strip()]
        if len(set(labels)) < len(labels) and _BITS.issuperset(map(plain, labels)):
            raise row.error(f"{key!r} holds a 0 or 1 for each label. List the labels' names, or give each a column")
        return labels

    def _marked(self, row: Row) -> list[str] | None:
        cells = {key: _label_in(row, key) for key in self._keys}
        for key, cell in cells.items():
            if cell is not None and plain(cell) not in _MARKS:
                raise row.error(f"{key!r} holds {cell!r:.60}. Each of several label columns must hold 0 or 1")
        marked = [key.strip() for key, cell in cells.items() if cell is not None and _MARKS[plain(cell)]]
        return marked if any(cells.values()) else None

    def check(self) -> None:
        if len(self._first) > 1:
            both = " and ".join(f"{separator!r} ({where})" for separator, where in self._first.items())
            remedy = 'Use one of them, or write each cell as a list such as ["a, b", "c"]'
            raise MastercopyError(f"the labels in {self._keys[0]!r} may be separated by {both}. {remedy}.")


class NumberCells(Cells):
    def read(self, row: Row) -> list[Any] | None:
        (key,) = self._keys
        cell = _label_in(row, key)
        text = plain(cell).replace("\u2212", "-")
        if cell is None or text in NOT_APPLICABLE:
            return None
        if not _NUMBER.fullmatch(text) or abs(value := float(text.replace(",", "."))) > _LARGEST:
            remedy = "Write it without units or thousands separators, or use --task classify"
            raise row.error(f"{key!r} holds {cell!r:.60}, which is not a number. {remedy}")
        mark = "." if "." in text else "," if "," in text else ""
        if mark or abs(value) >= 100:
            style = f"{mark}000" if _MAY_GROUP_THOUSANDS.fullmatch(text) else mark
            self._first.setdefault(style, f"{row.where}: {key!r} holds {text}")
        return [value]

    def check(self) -> None:
        """Refuse 1,200 unless other cells show that commas mark decimals, and refuse 1.200 beside only 950."""
        styles = self._first.keys()
        has_points = not styles.isdisjoint((".", ".000"))
        doubt = None
        if "," not in styles or has_points:
            doubt = self._first.get(",000") or self._first.get(",")
        if "" in styles and "." not in styles:
            doubt = doubt or self._first.get(".000")
        if doubt:
            remedy = "Write all numbers with a decimal point, and no thousands separators"
            raise MastercopyError(f"{doubt}, whose mark may be of decimals or thousands. {remedy}.")
