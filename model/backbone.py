"""What the models of all families share: their config, their options, their result and the classifier head."""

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
    layers: tuple[str, ...]  # the adapted layers of each block, by their names inside the block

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

    prefix: int  # vectors at the start of the text
    in_slots: int  # vectors in the pattern's slots
    encoder: str  # "lstm", "mlp" or "none"

    @staticmethod
    def recorded(model: Mapping[str, Any]) -> "PromptConfig | None":
        return PromptConfig(**model["prompt"]) if model.get("prompt") else None

    @property
    def length(self) -> int:
        return self.prefix + self.in_slots


@dataclass(frozen=True)
class TransformersConfig:
    """A model's config.json. A family subclasses this with typed fields, and only that family reads `json`."""

    json: dict[str, Any] = field(repr=False)  # empty for a GPT-2 or a GLM

    @property
    def states_head_size(self) -> bool:
        return bool(self.json.get("head_dim"))


@dataclass(frozen=True)
class ModelConfig:
    """The model's shape: everything that decides its tensors and their meaning. A checkpoint records it."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    max_position_embeddings: int
    vocab_size: int
    block_lm: bool  # whether it fills blanks, as a GLM
    num_classes: int | None = None  # outputs of the classifier head, if there is one
    family_config: TransformersConfig = field(default_factory=lambda: TransformersConfig({}))
    lora: LoraConfig | None = None
    prompt: PromptConfig | None = None

    def record(self) -> dict[str, Any]:
        """Return the config as a checkpoint records it. Format 1 gave `family_config` the key "encoder"."""
        record = asdict(self)
        record["encoder"] = record.pop("family_config")["json"] or None
        tuning = {name: record.pop(name) for name in ("lora", "prompt")}
        return record | {name: value for name, value in tuning.items() if value}


def model_type_of(config: ModelConfig | Mapping[str, Any]) -> str:
    """Return Transformers' `model_type` for a model's config, or for the same config as a checkpoint records it."""
    json = config.family_config.json if isinstance(config, ModelConfig) else config.get("encoder")
    return json["model_type"] if json else "gpt2"


@dataclass(frozen=True)
class RunOptions:
    """Settings that may change from one run of a model to the next."""

    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    attention_scale: float = 1.0
    layers_per_checkpoint: int = 0  # 0 keeps all activations
    compiled: bool = False
    lora_dropout: float = 0.0


@dataclass
class Origin:
    loaded: set[str] = field(default_factory=set)  # the tensors that already have their values
    drawn: set[str] = field(default_factory=set)  # the tensors that were drawn, as no checkpoint held them
    base_model: str | None = None  # the Hugging Face model under LoRA's adapters


class ModelOutput(NamedTuple):
    """A model's result, with a row for each scored token of the batch. One of the fields is set."""

    logits: Tensor | None = None  # [scored, the head's classes or the batch's label tokens or the vocabulary]
    log_probs: Tensor | None = None  # [scored]: the log-probability of each target
    loss: Tensor | None = None  # []: the sum of the targets' cross-entropies, if the batch has `sums_losses`


class Backbone(nn.Module):
    """The base of every family's model. Its `forward` takes a `PackedBatch` and returns a `ModelOutput`.

    With a classifier head it returns the head's logits. Otherwise the batch decides: the logits of its `label_ids` if
    it has some, else the log-probabilities of its `targets` or their summed loss, else the logits of all words.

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
    """Return a `Backbone`'s origin, even inside PEFT's wrapper. Other models have none."""
    origin = getattr(module, "origin", None)
    return origin if isinstance(origin, Origin) else None
