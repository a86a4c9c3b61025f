"""Reading the (source, target) pairs of seq2seq tasks."""

import re
from pathlib import Path
from typing import NamedTuple

from data_utils.readers.files import nonblank_lines, read_lines
from data_utils.readers.json_files import read_object
from data_utils.readers.row import Row
from mastercopy import MastercopyError
from mastercopy.storage.manifest import is_plain_name

XSUM_SPLITS = "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json"
_ESCAPES = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "-lcb-": "{", "-rcb-": "}", "``": '"', "''": '"'}
_ESCAPE = re.compile("|".join(_ESCAPES), re.IGNORECASE)


class Pair(NamedTuple):
    source: str
    target: str | None
    line: int  # the source's line number; its generated text is written on the same output line


def read_aligned(sources: Path, targets: Path, needs_targets: bool, encoding: str = "utf-8") -> list[Pair]:
    """Pair the non-blank lines of two files. Without `needs_targets`, the file of targets may be missing."""
    source_lines = read_numbered(sources, encoding)
    if not needs_targets and not targets.exists():
        return [Pair(text, None, line) for line, text in source_lines.items()]
    target_lines = read_numbered(targets, encoding)
    # A blank line could be an empty text, and skipping it would misalign the pairs. Skipping is safe if both
    # files are blank on that line, or if the other file has as many texts and no blank lines.
    unmatched = source_lines.keys() ^ target_lines.keys()
    have_blanks = (any(not line.strip() for _, line in read_lines(path, encoding)) for path in (sources, targets))
    if unmatched and (len(source_lines) != len(target_lines) or all(have_blanks)):
        line = min(unmatched)
        lacking, other = (targets, sources) if line in source_lines else (sources, targets)
        last_line = max(target_lines if line in source_lines else source_lines)  # last text in `lacking`
        if line < last_line or len(source_lines) == len(target_lines):
            raise MastercopyError(f"{lacking}, line {line} is empty, but not in {other}. Fill it, or remove both.")
        counts = f"{sources} has {len(source_lines)} lines and {targets} has {len(target_lines)}"
        raise MastercopyError(f"{counts}. Each source needs one target.")
    return list(map(Pair, source_lines.values(), target_lines.values(), source_lines))


def read_numbered(path: Path, encoding: str) -> dict[int, str]:
    lines = {number: line.strip() for number, line in nonblank_lines(path, encoding)}
    if not lines:
        raise MastercopyError(f"{path} is empty. Put one text on each line.")
    return lines


def read_xsum(folder: Path, split: str, encoding: str = "utf-8") -> list[Pair]:
    """Read one split of XSum in its original form: a .summary file for each article, and a JSON list of the splits."""
    listing = folder / XSUM_SPLITS
    pairs: list[Pair] = []
    for name in Row.of(read_object(listing), str(listing)).texts(split):
        if not is_plain_name(name):
            raise MastercopyError(f"{listing} lists {name!r}, which is not an article of that folder.")
        path = folder / f"{name}.summary"
        parts = " ".join(line for _, line in read_lines(path, encoding)).split("[SN]")
        headed = zip(parts[1::2], parts[2::2], strict=False)  # the file is [SN]heading[SN]text, repeated
        sections = {heading: " ".join(text.split()) for heading, text in headed}
        if "RESTBODY" not in sections or not sections.get("FIRST-SENTENCE"):
            raise MastercopyError(f"{path} lacks its [SN]RESTBODY[SN] or [SN]FIRST-SENTENCE[SN] section.")
        pairs.append(Pair(sections["RESTBODY"], sections["FIRST-SENTENCE"], len(pairs) + 1))
    if not pairs:
        raise MastercopyError(f"{listing} lists no article for {split}.")
    return pairs


def without_treebank_escapes(text: str) -> str:
    """Undo Penn Treebank tokenisation of brackets, quotes and contractions, and turn <S_SEP> into [SEP]."""
    text = _ESCAPE.sub(lambda match: _ESCAPES[match[0].lower()], text)
    return re.sub(r" (n't|'(?:s|d|m|ll|re|ve))\b", r"\1", text).replace("<S_SEP>", "[SEP]")
