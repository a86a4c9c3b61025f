"""The `record` of a manifest, as our trainer writes it: what a checkpoint says about its run."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, NotRequired, TypedDict

from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError

# The sizes in each part of a recorded model that are at most the length of some tensor's side.
_DIMENSIONS = {
    "model": ("hidden_size", "num_attention_heads", "vocab_size", "num_classes"),
    "encoder": ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"),
    "lora": ("rank",),
    "prompt": ("prefix", "in_slots"),
}
_TABLE_ROWS = ("max_position_embeddings", "vocab_size", "type_vocab_size")  # so are these, unless positions are rotary


class Best(TypedDict):
    """The best validation so far. The first release recorded neither `updates` nor `skipped`."""

    metrics: dict[str, float]
    epoch: int  # from 0
    iteration: int
    updates: NotRequired[int]
    skipped: NotRequired[bool]  # whether any step until then was skipped


@dataclass
class Progress:
    """Where a run stands. It counts over all ranks, so it means the same under any layout."""

    iteration: int = 0
    samples: int = 0
    best: Best | None = None
    unlogged: dict[str, float] = field(default_factory=dict)  # sums since the last line of the log
    updates: int = 0  # steps that changed the weights: not skipped, and at a rate above 0
    validations_since_best: int = 0
    owes_validation: bool = False  # whether a signal interrupted the validation that follows this iteration


@dataclass
class RunRecord:
    """What a checkpoint records beside its tensors. A field that is None is absent from the JSON."""

    iteration: int = 0
    has_optimizer: bool = False
    progress: Progress | None = None  # this and the next three come from our programs, and not from a script
    data: dict[str, str] | None = None  # fingerprints of the training and validation data
    rolling: bool | None = None  # whether the next numbered checkpoint replaces this one
    global_batch_size: int | None = None
    task_file: dict[str, Any] | None = None  # the content of the file that --task named
    model: dict[str, Any] | None = None  # the fields of `ModelConfig`; another format may lack some
    tokenizer: dict[str, Any] | None = None  # the fields of `TokenizerSpec`
    base_model: str | None = None  # the Hugging Face model that a LoRA run's frozen weights are
    schedule: dict[str, Any] | None = None
    loss_scale: dict[str, Any] | None = None
    attend_padding: bool = False
    flags: dict[str, Any] = field(default_factory=dict)
    asked: dict[str, Any] | None = None  # the flags that the run's commands gave, with the values as given
    started_from: str | None = None  # a fingerprint of the weights of --load-pretrained
    blend: dict[str, Any] | None = None  # the fields of `BlendPosition`
    versions: dict[str, str] | None = None
    tag: str | None = None
    run: dict[str, Any] | None = None  # the fields of `RunId`
    usual_tokenizer: dict[str, Any] | None = None  # this and the next two come from the readers of other formats
    weights_only: bool | None = None
    from_2021: bool | None = None

    @staticmethod
    def of(source: Source) -> "RunRecord":
        """Read a source's record. Keys that this release does not know are left out."""
        known = {each.name: source.record[each.name] for each in fields(RunRecord) if each.name in source.record}
        if "progress" in known:
            # Checkpoints of 0.1.0 hold these two beside `progress`, or lack them.
            updates = source.record.get("updates", known.get("schedule", {}).get("num_iters", 0))
            beside = {"updates": updates, "validations_since_best": source.record.get("validations_since_best", 0)}
            known["progress"] = Progress(**beside | known["progress"])
        return RunRecord(**known)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def check_model_sizes(source: Source) -> None:
    """Refuse a recorded model that the source's tensors cannot make up. Building it might take hours, or all memory."""
    model = source.record.get("model") or {}
    longest = max((size for info in source.tensors.values() for size in info.shape), default=0)
    widest_norm = max((info.shape[0] for info in source.tensors.values() if len(info.shape) == 1), default=longest)
    tables = _TABLE_ROWS if any("position_embeddings" in name for name in source.tensors) else ()
    for part, dimensions in _DIMENSIONS.items():
        claims = model if part == "model" else model.get(part) or {}
        limits = dict.fromkeys((*dimensions, *tables), longest)
        limits["hidden_size"] = widest_norm
        limits |= dict.fromkeys(("num_layers", "num_hidden_layers"), len(source.tensors))
        for name, limit in limits.items():
            if not isinstance(claims.get(name) or 0, int) or (claims.get(name) or 0) > limit:
                raise CheckpointError(
                    f"{source.location} records {name} = {claims[name]!r:.40}, which its {len(source.tensors)} tensors "
                    "cannot make up. Restore its manifest or config.json from a copy."
                )
