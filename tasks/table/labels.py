"""Finding a table's labels, and refusing those that no model should be trained on."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from data_utils.readers.row import DECIMAL, plain
from data_utils.readers.tables import listed
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from tasks.table.cells import NOT_APPLICABLE
from tasks.table.reading import Table

_WHOLE_FLOAT = re.compile(r"^(-?[0-9]+)\.0+$")
_FEW_LABELS = 20  # more than this many are taken for ids, if most rows have one of their own
_ID_NAME = re.compile(r"(.*[-_ .])?(id|ID|Id)|.*[a-z](Id|ID)|index|idx|Unnamed: 0")


def labels_of(table: Table) -> list[str]:
    """Return the table's labels: numbers in their order, and then names in that of the alphabet."""
    _refuse_lookalikes(table.spellings)
    labels = sorted(map(str.strip, table.spellings), key=_place)
    uses = len(table.targets.items)
    if len(labels) < 2:
        problem = f"{table.name}: the only label in {listed(table.columns.labels)} is {listed(labels)}"
        raise MastercopyError(f"{problem}. A model needs two or more to tell apart. Check --label-key.")
    if len(labels) == uses > 3 or len(labels) > max(_FEW_LABELS, 2 * uses / 3):
        raise table.id_error(f"{len(labels):,} different values in {len(table.usable_rows()):,} rows")
    _refuse_header(table)
    if len(labels) > _FEW_LABELS and all(map(DECIMAL.fullmatch, labels)) and "." in "".join(labels):
        ranks.log("Notice: the labels are decimal numbers, and each is taken as a class. See --task regress.")
    for label in (label for label in labels if plain(label) in NOT_APPLICABLE):
        ranks.log(f"Notice: {label!r} is taken as a label. If it stands for a missing one, empty those cells.")
    return labels


def _refuse_header(table: Table) -> None:
    """Under `--columns`, refuse a first row whose label is the only one that no other row has."""
    counts = np.bincount(table.targets.items.astype(int))
    first, where = next(iter(table.spellings.items()))
    is_alone = counts[0] == 1 and counts[1:].min() > 2 and where == table.where(0)
    if table.columns.names and table.has_header and is_alone:
        problem = f"{where} looks like a header: no other row has the label {first!r}"
        raise MastercopyError(f"{problem}. If it is one, leave --columns out. Otherwise move that row down.")


def _place(label: str) -> tuple[bool, float, str]:
    is_number = DECIMAL.fullmatch(label)
    return not is_number, float(label) if is_number else 0, label.casefold()


def _refuse_lookalikes(spellings: dict[str, str]) -> None:
    seen: dict[str, str] = {}
    for label, where in spellings.items():
        bare = "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
        other = seen.setdefault(_WHOLE_FLOAT.sub(r"\1", bare), label)
        if other != label:
            both = f"{other!r:.80} ({spellings[other]}) and {label!r:.80} ({where})"
            how = "in how the number is written" if DECIMAL.fullmatch(bare) else "in case, spaces or a full stop"
            raise MastercopyError(f"the labels {both} differ only {how}. Spell them alike, or rename one.")


def check_label_sets(table: Table, labels: Sequence[str]) -> None:
    keys = table.columns.labels
    if unused := [key for key in keys if len(keys) > 1 and key.strip() not in labels]:
        raise MastercopyError(f"{table.name}: no row has a 1 under {listed(unused)}. Take that out of --label-key.")
    if not table.is_labelled.all():
        ranks.log("Notice: a blank row counts as not labelled. Where no label applies, write [], or 0 in a column.")
    counts = np.bincount(table.targets.owners)
    if counts.sum() == len(labels) * len(table.usable_rows()):
        raise MastercopyError(f"{table.name}: every row has all of {listed(labels)}. List only the labels that apply.")
    if counts.max() == 1 and counts.sum() == len(table.usable_rows()):
        ranks.log("Notice: each row has one label, which suits --task classify. Several are separated by , or ; or |.")


def check_numbers(table: Table) -> None:
    (key,) = table.columns.labels
    values = np.sort(table.targets.items)
    if values[0] == values[-1]:
        problem = f"{table.name}: every number in {key!r} is {values[0]:g}"
        raise MastercopyError(f"{problem}, so there is nothing to learn. Check --label-key.")
    others, last = table.targets.items[:-1], table.targets.items[-1]
    if len(others) > 4 and abs(last) > np.abs(others).max() and math.isclose(last, others.sum(), rel_tol=1e-4):
        where = table.where(table.usable_rows()[-1])
        raise MastercopyError(f"{where}: {key!r} holds the sum of the rows above. Remove the row of totals.")
    steps = np.diff(values)
    are_distinct_integers = (values % 1 == 0).all() and steps.all()
    counts_rows = len(values) > _FEW_LABELS and (steps == 1).all()
    if are_distinct_integers and (counts_rows or _ID_NAME.fullmatch(key.strip())):
        raise table.id_error(f"another whole number in each row, from {values[0]:.0f} to {values[-1]:.0f}")
