"""Telling the shell scripts about the model that a user has named: its kind, its shape and its task, a line each."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError, printable
from mastercopy.storage import manifest


def describe(model: str) -> tuple[str, str, str]:
    """Return "2021", "encoder" or "other"; the layers, width, heads and tokenizer; and the task, in lower case."""
    path = Path(model)
    if path.is_file() or any(path.glob("mp_rank_*")) or any(path.glob("*/mp_rank_*")):
        return "2021", "", ""
    if not path.exists():
        return "encoder" if "bert" in model and "://" not in model else "other", "", ""
    with suppress(MastercopyError, OSError, ValueError, AttributeError):  # the program reports what is wrong with it
        record = _record(path)
        config = record.get("model") or {}
        is_encoder = (config.get("encoder") or config).get("model_type") in ("bert", "roberta")
        shape = [config.get(name) for name in ("num_layers", "hidden_size", "num_attention_heads")]
        shape.append((record.get("tokenizer") or {}).get("type", "*"))
        task = record.get("flags", {}).get("task") or ""
        return "encoder" if is_encoder else "other", " ".join(map(str, shape)), task.lower()
    return "other", "", ""


def _record(path: Path) -> dict[str, Any]:
    """Return the record of a checkpoint or of a run's, or one that holds a Hugging Face folder's config."""
    for folder in (path, path / "best", *sorted(path.iterdir())):
        with suppress(MastercopyError):
            return manifest.read(folder)["record"]
    return {"model": json.loads((path / "config.json").read_bytes())}


if __name__ == "__main__":
    print(*map(printable, describe(sys.argv[1])), sep="\n")
