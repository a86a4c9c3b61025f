"""Upgrading checkpoint metadata from release 0.1.0, or from `save_checkpoint`, which omits some fields too."""

import json
from typing import Any

from arguments.inheriting import names_in
from arguments.settings import (
    Corpus,
    Decoding,
    Evaluation,
    Infilling,
    Precision,
    Settings,
    Task,
    Training,
    as_text_keys,
)
from mastercopy.checkpoint.source import Source

# Release 0.1.0 lacked these flags, and behaved as if they had these values.
_BEFORE_THE_FLAG = {"fold_quotes": True, "split_by": "documents", "document_end": "token"}
_ASKABLE = names_in(Task, Corpus, Infilling, Training, Evaluation, Precision, Decoding) | {"seed", "load_pretrained"}
# A run derives these flags, so a recorded value does not show that the user gave it.
_ASKABLE -= {"attend_padding", "src_seq_length", "seq_length", "hidden_dropout", "attention_dropout"}
_ASKABLE -= {"train_iters", "gradient_accumulation_steps"}


def upgrade_record(source: Source) -> Source:
    """Fill in the missing fields of `source.record` in memory, and return `source`."""
    record = source.record = dict(source.record)
    if "progress" in record:  # 0.1.0 held these two counts beside `progress`, or not at all
        updates = record.get("updates", record.get("schedule", {}).get("num_iters", 0))
        counts = {"updates": updates, "validations_since_best": record.get("validations_since_best", 0)}
        record["progress"] = counts | record["progress"]
    for name in ("flags", "asked"):
        if "text_key" in (record.get(name) or {}):
            record[name] = record[name] | {"text_key": as_text_keys(record[name]["text_key"])}
    if flags := record.get("flags"):
        record["global_batch_size"] = record.get("global_batch_size") or _global_batch_size(flags, source)
        record["presumed_flags"] = _BEFORE_THE_FLAG
        if record.get("asked") is None:
            defaults = Settings().flag_values()
            record["presumed_asked"] = {k: v for k, v in flags.items() if k in _ASKABLE and v != defaults[k]}
    return source


def _global_batch_size(flags: dict[str, Any], source: Source) -> int | None:
    """Work out the global batch from the flags, and from the layout that the random state records."""
    if flags.get("global_batch_size") or not (random_state := source.attachment("rng.json")):
        return flags.get("global_batch_size")
    world_size, model_parallel_size, _ = json.loads(random_state)["layout"]
    return flags["batch_size"] * flags["gradient_accumulation_steps"] * (world_size // model_parallel_size)
