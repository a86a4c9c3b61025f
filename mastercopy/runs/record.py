"""The `record` field of a manifest: what the trainer stores in a checkpoint about its run."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, NotRequired, TypedDict

from mastercopy.checkpoint.source import Source


class Best(TypedDict):
    """The best validation so far. The first release recorded neither `updates` nor `skipped`."""

    metrics: dict[str, float]
    epoch: int  # the first epoch is 0
    iteration: int
    updates: NotRequired[int]
    skipped: NotRequired[bool]  # whether any optimizer step was skipped before this validation


@dataclass
class Progress:
    """A run's progress. Counts are totals over all ranks, so they stay valid if the parallel layout changes."""

    iteration: int = 0
    samples: int = 0
    best: Best | None = None
    unlogged: dict[str, float] = field(default_factory=dict)  # metrics summed since the last log line
    updates: int = 0  # steps that changed the weights: not skipped, and with a learning rate above 0
    validations_since_best: int = 0
    owes_validation: bool = False  # whether a signal interrupted the validation that follows this iteration
    # Only `--deterministic` sets the next two fields.
    digest: str | None = None  # of this iteration's gradients
    peak_exponent: int = 0  # the size of the latest gradients as a power of two, from which the next take their unit


@dataclass
class RunRecord:
    """What a checkpoint records beside its tensors. A field that is None is absent from the JSON."""

    iteration: int = 0
    has_optimizer: bool = False
    # The mastercopy commands set the next four fields. A user's own script does not.
    progress: Progress | None = None
    data: dict[str, str] | None = None  # fingerprints of the training and validation data
    rolling: bool | None = None  # whether the next numbered checkpoint replaces this one
    global_batch_size: int | None = None
    task_file: dict[str, Any] | None = None  # the content of the file that --task named
    targets: dict[str, Any] | None = None  # what a table's head predicts: its labels, or its number's mean and scale
    model: dict[str, Any] | None = None  # the fields of `ModelConfig`; another format may lack some
    tokenizer: dict[str, Any] | None = None  # the fields of `TokenizerSpec`
    base_model: str | None = None  # the Hugging Face model that a LoRA run's frozen weights came from
    revision: str | None = None  # the commit of the model on the hub that the weights began as
    schedule: dict[str, Any] | None = None
    loss_scale: dict[str, Any] | None = None
    attend_padding: bool = False
    flags: dict[str, Any] = field(default_factory=dict)
    asked: dict[str, Any] | None = None  # the flags that the user passed explicitly, over all resumes
    started_from: str | None = None  # a fingerprint of the weights of --load-pretrained
    blend: dict[str, Any] | None = None  # the fields of `BlendPosition`
    hardware: dict[str, Any] | None = None  # under `--deterministic`: the device's name, and on a CPU its threads
    versions: dict[str, str] | None = None
    tag: str | None = None
    run: dict[str, Any] | None = None  # the fields of `RunId`
    # The readers of other formats set the next three fields.
    usual_tokenizer: dict[str, Any] | None = None
    weights_only: bool | None = None
    from_2021: bool | None = None
    # `upgrade_record` adds the next two fields when a checkpoint is opened. They are never saved.
    presumed_flags: dict[str, Any] | None = None  # inferred values for flags that an older release did not record
    presumed_asked: dict[str, Any] | None = None  # the inferred explicit flags, for a record without `asked`

    @staticmethod
    def of(source: Source) -> "RunRecord":
        """Read a source's record. Keys that this release does not know are left out."""
        known = {each.name: source.record[each.name] for each in fields(RunRecord) if each.name in source.record}
        if "progress" in known:
            known["progress"] = Progress(**known["progress"])
        return RunRecord(**known)

    @property
    def is_of_finetuning(self) -> bool:
        return "--task" in (self.data or {})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
