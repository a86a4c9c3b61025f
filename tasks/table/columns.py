"""The columns that a table's task reads, and the errors for a file that lacks them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from arguments import Settings
from data_utils.readers.records import read_rows
from data_utils.readers.row import Row, plain
from data_utils.readers.tables import NoHeader, listed
from data_utils.tokenizer import fold_quotes
from mastercopy import MastercopyError
from tasks.choices.dataset import Dataset, Example
from tasks.table.cells import text_in


@dataclass(frozen=True)
class Columns:
    texts: Sequence[str]
    labels: Sequence[str]
    names: Sequence[str]  # of all columns, if the files have no header
    encoding: str

    @staticmethod
    def of(args: Settings) -> "Columns":
        names = args.columns[0].split(",") if len(args.columns) == 1 else args.columns
        columns = Columns(args.text_key or ("text",), args.label_key or ("label",), names, args.data_encoding)
        keys = list(map(plain, (*columns.texts, *columns.labels)))
        if "" in keys:
            raise MastercopyError("--text-key or --label-key is empty. Is a shell variable unset?")
        for key in (key for key in keys if keys.count(key) > 1):
            raise MastercopyError(f"--text-key and --label-key name the column {key!r} twice. Name each once.")
        return columns

    def rows(self, path: Path, needs_labels: bool) -> Iterator[Row]:
        """Yield a file's rows. Raise if it lacks a column. Without `needs_labels`, it may lack all of the labels'."""
        wanted = [*self.texts, *self.labels] if needs_labels else self.texts
        seen: dict[str, None] = {}
        try:
            for row in read_rows(path, *wanted, encoding=self.encoding, columns=self.names):
                has_all_fields = row.is_table or row.arrow  # a JSON row may leave some out
                if not (seen and has_all_fields):
                    seen |= dict.fromkeys(name for name, _ in row.cells)
                    if has_all_fields:
                        self._check(path, list(seen), needs_labels)
                yield row
        except NoHeader as error:
            raise self._lacking(path, wanted[0], error.cells, may_lack_header=True) from error
        if not seen:
            raise MastercopyError(f"{path} holds no rows.")
        self._check(path, list(seen), needs_labels)

    def _check(self, path: Path, names: Sequence[str], needs_labels: bool) -> None:
        present = set(map(plain, names))
        has_labels = needs_labels or not present.isdisjoint(map(plain, self.labels))  # an absent one would read as 0
        for key in (*self.texts, *(self.labels if has_labels else ())):
            if plain(key) not in present:
                raise self._lacking(path, key, names)

    def require_texts(self, row: Row) -> None:
        names = [name for name, _ in row.cells]
        for key in (key for key in self.texts if plain(key) not in map(plain, names)):
            raise self._lacking(row.where, key, names)

    def _lacking(self, where: object, key: str, names: Sequence[str], may_lack_header: bool = False) -> MastercopyError:
        problem = f"{where}: there is no column {key!r}. The columns are {listed(filter(None, map(str.strip, names)))}"
        remedy = f"Give the right name to {'--text-key' if key in self.texts else '--label-key'}"
        remedy += ", with spaces between several names" * ("," in key)
        remedy += ". If the file has no header, name all its columns with --columns" * may_lack_header
        return MastercopyError(f"{problem}. {remedy}.")


class TextColumns(Dataset):
    """A table's one or two texts, in the form that `Encoding` and an export take."""

    def __init__(self, args: Settings, name: str, keys: Sequence[str], labels: Sequence[str], folds: bool) -> None:
        super().__init__(args)
        self.is_cloze = False
        self.name = name
        self.labels = labels
        self.folds_quotes = folds
        self.text_fields = {f"field{index}": key for index, key in enumerate(keys)}
        self.text_pair = "{field0}", "{field1}" if len(keys) > 1 else ""

    def examples(self, rows: Iterable[Row], training: bool) -> Iterator[Example]:
        fold = fold_quotes if self.folds_quotes else str
        for row in rows:
            texts = {field: fold(text_in(row, key)) for field, key in self.text_fields.items()}
            yield Example(row.where, None, texts, None)
