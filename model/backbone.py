"""The base model class of all families, with its config, run options, output type and classifier head."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from data_utils.tokenizer import Tokenizer
from mpu.layers import Linear
from ops.dispatch import dropout
from ops.packed_attention import SequenceInfo


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    layers: tuple[str, ...]  # the layers that get adapters, named relative to their transformer block
    transposed: tuple[str, ...] = ()  # those of `layers` whose weight is [inputs, outputs], as in Transformers' Conv1D
    tokens: tuple[int, ...] = ()  # the ids whose rows of the word tables are trained too

    @staticmethod
    def recorded(model: Mapping[str, Any]) -> "LoraConfig | None":
        if not (lora := model.get("lora")):
            return None
        lists = (tuple(lora.get(name, ())) for name in ("layers", "transposed", "tokens"))
        return LoraConfig(lora["rank"], lora["alpha"], *lists)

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
        if self.lora:
            tuning["lora"] = {key: value for key, value in tuning["lora"].items() if value}
        return record | {name: value for name, value in tuning.items() if value}


def transformers_json(config: ModelConfig | Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's config.json, given a `ModelConfig` or its JSON form from a checkpoint."""
    return config.family_config.json if isinstance(config, ModelConfig) else config.get("encoder") or {}


def model_type_of(config: ModelConfig | Mapping[str, Any]) -> str:
    return transformers_json(config).get("model_type", "gpt2")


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
    revision: str | None = None  # the commit of the model on the hub that the weights began as


class ModelOutput(NamedTuple):
    """A model's output, with one row per scored token of the batch. Exactly one of the first three is set."""

    logits: Tensor | None = None  # [scored tokens, classes or label tokens or vocabulary]
    log_probs: Tensor | None = None  # [scored]: the log-probability of each target
    loss: Tensor | None = None  # []: the sum of the targets' cross-entropies, if the batch has `sums_losses`
    auxiliary_loss: Tensor | None = None  # []: to be added to the mean loss, such as a router's balancing loss


class Cache(Protocol):
    """What a model remembers between the steps of decoding."""

    def advance(self, parents: Sequence[int]) -> None:
        """Make room for the next token. Each row continues the row `parents[row]`, a beam of the same prompt."""


class Backbone(nn.Module):
    """The base of every family's model. Its `forward` takes a `PackedBatch` and returns a `ModelOutput`.

    A model with a classifier head returns the head's logits. Otherwise a batch with `label_ids` gets their logits,
    a batch with `targets` gets their log-probabilities or summed loss, and any other gets the vocabulary's logits.

    The head's layers are direct children, so that adding a head renames no other layer.
    """

    runs_hooks_of_blocks = True  # false if the model calls each block's `forward` itself
    skips_blocks = False  # true if training leaves out blocks at random, so that their weights get no gradient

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

    def word_tables(self) -> list[nn.Module]:
        """Return the layers whose weight has a row for each token: the input table, and any output layer."""
        raise NotImplementedError

    def new_cache(self, prompts: Sequence[SequenceInfo], beams: int, max_new_tokens: int) -> Cache:
        """Return the second argument of `forward` for decoding `beams` rows from each prompt."""
        raise NotImplementedError

    def join_layers(self) -> None:
        """Run layers that read the same input as one. Call this only if no hook or engine handles them singly."""

    def own_norms(self) -> tuple[type[nn.Module], ...]:
        """Return the classes of norm layer that the family does not know in advance."""
        return ()

    def restore_buffers(self, dtype: torch.dtype | None = None) -> None:
        """Give every buffer its values, which an engine has rounded or never set. No weight is loaded yet.

        `dtype` is that of the weights in a forward pass, if they are stored in another.
        """


def origin_of(module: nn.Module) -> Origin | None:
    """Return where a `Backbone`'s weights came from, even through PEFT's wrapper. Return None for other models."""
    origin = getattr(module, "origin", None)
    return origin if isinstance(origin, Origin) else None
