"""Printing a model's kind, shape and task, one per line, for the shell scripts to read."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError, printable
from mastercopy.storage import manifest


def describe(model: str) -> tuple[str, str, str]:
    """Return (kind, shape, task). The kind is "2021", "encoder" or "other"; shape is "layers width heads tokenizer"."""
    path = Path(model)
    if path.is_file() or any(path.glob("mp_rank_*")) or any(path.glob("*/mp_rank_*")):
        return "2021", "", ""
    if not path.exists():
        return "encoder" if "bert" in model and "://" not in model else "other", "", ""
    with suppress(MastercopyError, OSError, ValueError, AttributeError):  # training reports a bad model later
        record = _record(path)
        config = record.get("model") or {}
        is_encoder = _is_encoder(config.get("encoder") or config)
        shape = [config.get(name) for name in ("num_layers", "hidden_size", "num_attention_heads")]
        shape.append((record.get("tokenizer") or {}).get("type", "*"))
        task = record.get("flags", {}).get("task") or ""
        return "encoder" if is_encoder else "other", " ".join(map(str, shape)), task.lower()
    return "other", "", ""


def _is_encoder(config: dict[str, Any]) -> bool:
    """Judge by a config.json, without importing Transformers. One that a checkpoint records may say so itself."""
    by_name = "bert" in str(config.get("model_type")) and "decoder" not in config["model_type"]
    return config.get("mastercopy", {}).get("is_encoder", by_name or "MaskedLM" in str(config.get("architectures")))


def _record(path: Path) -> dict[str, Any]:
    """Read a checkpoint's or run folder's record. For a Hugging Face folder, wrap its config.json as a record."""
    is_model = (path / "config.json").is_file()  # a Trainer's folder has one, and a checkpoint of ours inside
    for folder in () if is_model else (path, path / "best", *sorted(path.iterdir())):
        with suppress(MastercopyError):
            return manifest.read(folder)["record"]
    return {"model": json.loads((path / "config.json").read_bytes())}


if __name__ == "__main__":
    print(*map(printable, describe(sys.argv[1])), sep="\n")
