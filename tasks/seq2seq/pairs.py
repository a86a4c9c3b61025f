"""Reading sources and targets."""

import re
from pathlib import Path
from typing import NamedTuple

from data_utils.files import aligned_lines, fold_quotes, read_lines
from data_utils.records import Row, read_object
from mastercopy.errors import MastercopyError

XSUM_SPLITS = "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json"
_ESCAPES = {"-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]", "-lcb-": "{", "-rcb-": "}", "``": '"', "''": '"'}
_ESCAPE = re.compile("|".join(_ESCAPES), re.IGNORECASE)


class Pair(NamedTuple):
    source: str
    target: str | None


def read_aligned(sources: Path, targets: Path, needs_targets: bool) -> list[Pair]:
    texts = aligned_lines(sources)
    if not needs_targets and not targets.exists():
        return [Pair(text, None) for text in texts]
    wanted = aligned_lines(targets)
    if len(wanted) != len(texts):
        raise MastercopyError(
            f"{sources} has {len(texts)} lines and {targets} has {len(wanted)}. Each source needs one target."
        )
    return list(map(Pair, texts, wanted))


def read_xsum(folder: Path, split: str) -> list[Pair]:
    pairs = []
    for name in Row(read_object(folder / XSUM_SPLITS), str(folder / XSUM_SPLITS)).texts(split):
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
