"""Reading sources and targets."""

import re
from pathlib import Path
from typing import NamedTuple

from data_utils.files import filled_lines, fold_quotes, read_lines
from data_utils.json_files import read_object
from data_utils.row import Row
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.manifest import is_plain_name

XSUM_SPLITS = "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json"
_ESCAPES = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "-lcb-": "{", "-rcb-": "}", "``": '"', "''": '"'}
_ESCAPE = re.compile("|".join(_ESCAPES), re.IGNORECASE)


class Pair(NamedTuple):
    source: str
    target: str | None


def read_aligned(sources: Path, targets: Path, needs_targets: bool) -> list[Pair]:
    texts = filled_lines(sources)
    if not needs_targets and not targets.exists():
        if blank := max(texts) - len(texts):
            ranks.log(f"Notice: {blank:,} blank line(s) of {sources} get no line in what is written.")
        return [Pair(text, None) for text in texts.values()]
    wanted = filled_lines(targets)
    # A blank line may stand for an empty text, unless both files have it or the other has none at all.
    unmatched = texts.keys() ^ wanted.keys()
    if unmatched and (len(texts) != len(wanted) or all(map(_has_blank_lines, (sources, targets)))):
        line = min(unmatched)
        lacking, other, its_lines = (targets, sources, wanted) if line in texts else (sources, targets, texts)
        if line < max(its_lines) or len(texts) == len(wanted):
            raise MastercopyError(f"{lacking}, line {line} is empty, but not in {other}. Fill it, or remove both.")
        raise MastercopyError(
            f"{sources} has {len(texts)} lines and {targets} has {len(wanted)}. Each source needs one target."
        )
    return list(map(Pair, texts.values(), wanted.values()))


def _has_blank_lines(path: Path) -> bool:
    return any(not line.strip() for _, line in read_lines(path))


def read_xsum(folder: Path, split: str) -> list[Pair]:
    pairs = []
    for name in Row(read_object(folder / XSUM_SPLITS), str(folder / XSUM_SPLITS)).texts(split):
        if not is_plain_name(name):
            raise MastercopyError(f"{folder / XSUM_SPLITS} lists {name!r}, which is not an article of that folder.")
        path = folder / f"{name}.summary"
        parts = " ".join(line for _, line in read_lines(path)).split("[SN]")
        sections = {
            key: " ".join(fold_quotes(text).split()) for key, text in zip(parts[1::2], parts[2::2], strict=False)
        }
        if "RESTBODY" not in sections or not sections.get("FIRST-SENTENCE"):
            raise MastercopyError(f"{path} lacks its [SN]RESTBODY[SN] or [SN]FIRST-SENTENCE[SN] section.")
        pairs.append(Pair(sections["RESTBODY"], sections["FIRST-SENTENCE"]))
    if not pairs:
        raise MastercopyError(f"{folder / XSUM_SPLITS} lists no article for {split}.")
    return pairs


def without_treebank_escapes(text: str) -> str:
    text = _ESCAPE.sub(lambda match: _ESCAPES[match[0].lower()], text)
    return re.sub(r" (n't|'(?:s|d|m|ll|re|ve))\b", r"\1", text).replace("<S_SEP>", "[SEP]")
