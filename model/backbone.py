"""The base model class of all families, with its config, run options, output type and classifier head."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from data_utils.tokenizer import Tokenizer
from mpu.layers import Linear
from ops.dispatch import dropout


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    layers: tuple[str, ...]  # the layers that get adapters, named relative to their transformer block

    @staticmethod
    def recorded(model: Mapping[str, Any]) -> "LoraConfig | None":
        lora = model.get("lora")
        return LoraConfig(lora["rank"], lora["alpha"], tuple(lora["layers"])) if lora else None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class PromptConfig:
    """The continuous prompt of P-tuning."""

    prefix: int  # number of prompt vectors before the text
    in_slots: int  # number of prompt vectors in the cloze pattern's slots
    encoder: str  # "lstm", "mlp" or "none"

    @staticmethod
    def recorded(model: Mapping[str, Any]) -> "PromptConfig | None":
        return PromptConfig(**model["prompt"]) if model.get("prompt") else None

    @property
    def length(self) -> int:
        return self.prefix + self.in_slots


@dataclass(frozen=True)
class TransformersConfig:
    """Holds a model's config.json. Each family may subclass it with typed fields; only that family reads `json`."""

    json: dict[str, Any] = field(repr=False)  # empty for a GPT-2 or a GLM

    @property
    def states_head_size(self) -> bool:
        return bool(self.json.get("head_dim"))


@dataclass(frozen=True)
class ModelConfig:
    """The architecture settings, which determine the model's tensors and their meaning. Checkpoints record them."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    max_position_embeddings: int
    vocab_size: int
    block_lm: bool  # whether the model is a GLM, which fills in blanks
    num_classes: int | None = None  # outputs of the classifier head, if there is one
    family_config: TransformersConfig = field(default_factory=lambda: TransformersConfig({}))
    lora: LoraConfig | None = None
    prompt: PromptConfig | None = None

    def record(self) -> dict[str, Any]:
        """Return the config as a checkpoint's JSON. `family_config` goes under "encoder", its key since format 1."""
        record = asdict(self)
        record["encoder"] = record.pop("family_config")["json"] or None
        tuning = {name: record.pop(name) for name in ("lora", "prompt")}
        return record | {name: value for name, value in tuning.items() if value}


def model_type_of(config: ModelConfig | Mapping[str, Any]) -> str:
    """Return Transformers' `model_type`, given a `ModelConfig` or its JSON form from a checkpoint."""
    json = config.family_config.json if isinstance(config, ModelConfig) else config.get("encoder")
    return json["model_type"] if json else "gpt2"


@dataclass(frozen=True)
class RunOptions:
    """Settings that may change from one run of a model to the next."""

    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    attention_scale: float = 1.0
    layers_per_checkpoint: int = 0  # 0 turns activation checkpointing off
    compiled: bool = False
    lora_dropout: float = 0.0


@dataclass
class Origin:
    loaded: set[str] = field(default_factory=set)  # names of the tensors whose values are already loaded
    drawn: set[str] = field(default_factory=set)  # names of newly initialised tensors, absent from the checkpoint
    base_model: str | None = None  # the Hugging Face model that the LoRA adapters apply to


class ModelOutput(NamedTuple):
    """A model's output, with one row per scored token of the batch. Exactly one field is set."""

    logits: Tensor | None = None  # [scored tokens, classes or label tokens or vocabulary]
    log_probs: Tensor | None = None  # [scored]: the log-probability of each target
    loss: Tensor | None = None  # []: the sum of the targets' cross-entropies, if the batch has `sums_losses`


class Backbone(nn.Module):
    """The base of every family's model. Its `forward` takes a `PackedBatch` and returns a `ModelOutput`.

    A model with a classifier head returns the head's logits. Otherwise a batch with `label_ids` gets their logits,
    a batch with `targets` gets their log-probabilities or summed loss, and any other gets the vocabulary's logits.

    The head's layers are direct children, so that adding a head renames no other layer.
    """

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.config = config
        self.options = options
        self.tokenizer: Tokenizer | None = None  # saved with the model
        self.origin = Origin()

    def add_head(self) -> None:
        if self.config.num_classes is not None:
            self.pool_layer = Linear(self.config.hidden_size, self.config.hidden_size)
            self.multichoice_head = Linear(self.config.hidden_size, self.config.num_classes)

    def classify(self, hidden: Tensor) -> Tensor:
        """Turn hidden states, [rows, hidden_size], into the head's logits, [rows, num_classes]."""
        pooled = dropout(self.pool_layer(hidden).tanh(), self.options.output_dropout, self.training)
        return self.multichoice_head(pooled)

    def blocks(self) -> list[nn.Module]:
        """Return the transformer blocks, first to last."""
        raise NotImplementedError


def origin_of(module: nn.Module) -> Origin | None:
    """Return where a `Backbone`'s weights came from, even through PEFT's wrapper. Return None for other models."""
    origin = getattr(module, "origin", None)
    return origin if isinstance(origin, Origin) else None
