"""The interface of a model family. Only a family's own folder knows its layers and their names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from data_utils.batching import PackedBatch, ids
from data_utils.tokenizer import Tokenizer
from data_utils.vocabularies import FIRST, SECOND
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.glm_names import PROMPT_PREFIX
from model.backbone import Backbone, ModelConfig, RunOptions, TransformersConfig, model_type_of
from model.export.folder import CardText, Export, head_size
from model.export.tokenizer import Template
from model.framing import Framing
from model.tuning import lora, prompt
from mpu.random import derive_seed
from ops.packed_attention import SequenceInfo

INIT_STD = 0.02
RUN_FLAGS = ("hidden_dropout", "attention_dropout", "checkpoint_activations", "attention_scale", "compile")
LLAMA_FLAGS = (
    *("num_key_value_heads", "intermediate_size", "layernorm_epsilon", "rope_theta"),
    *("no_tie_embeddings", "attention_bias", "mlp_bias", "rope_scaling"),
)


class BlockSizes(NamedTuple):
    query_size: int  # heads * head_dim
    qkv_weights: int
    later_weights: int  # number of weights in attention's output projection and the MLP

    @staticmethod
    def plain(hidden: int, mlp_size: int) -> "BlockSizes":
        """Describe a block with as many key and value heads as query heads, and an MLP of two matrices."""
        return BlockSizes(hidden, 3 * hidden * hidden, hidden * (hidden + 2 * mlp_size))


class Family(ABC):
    """The interface for building, initialising, importing and exporting one architecture, and counting its FLOPs.

    To start from random weights, a family needs a `flag_value` among the choices of `--model-family`.
    One that does not read left to right needs a `Framing`.
    Half precision rounds buffers too, so a model must compute in `forward` whatever has to stay fp32.
    """

    name: str  # the family's name in messages to the user
    flag_value: str | None = None  # the value of --model-family that starts a new model of this family
    is_encoder = False  # encoders have no cloze tasks, and do not generate
    own_flags: Sequence[str] = ()  # the family-specific flags (`Fact.FAMILY_READS_IT`) that this family uses
    can_fill_blanks = False  # whether --block-lm can turn the model into a GLM
    matrix_layers: tuple[type[nn.Module], ...]  # layer classes whose weights are initialised randomly
    norm_layers: tuple[type[nn.Module], ...]  # layer classes whose weights start at 1 and get no weight decay
    position_tables: Sequence[str] = ()  # the tensors that grow with --max-position-embeddings
    norm_pattern = "*layernorm"  # matches the layers that --fp32-layernorm keeps in fp32
    embedding_pattern = "*_embeddings"  # matches the layers that --fp32-embedding keeps in fp32

    @abstractmethod
    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> Backbone:
        """Build the model with uninitialised weights. With `padded`, it has the 2021 signature, for padded tensors."""

    @abstractmethod
    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        """Return the sizes of one transformer block that are needed to count its FLOPs."""

    @abstractmethod
    def lora_layers(self, config: ModelConfig) -> Mapping[str, str]:
        """Map each linear layer of a block to its name in Transformers."""

    def transposed_layers(self, config: ModelConfig) -> Sequence[str]:
        """Name those of `lora_layers` whose weight is stored as [inputs, outputs]."""
        return ()

    @abstractmethod
    def word_tables(self, config: ModelConfig) -> Sequence[str]:
        """Name the tensors that grow when the tokenizer gains tokens."""

    def training_flops(self, config: ModelConfig, batch: PackedBatch) -> float:
        """Count the matmul FLOPs of one forward and backward pass, excluding recomputation and padding.

        Under LoRA, weight gradients and the adapters are not counted. Otherwise all weights count as trained.
        """
        block = self.block_sizes(config)
        skipped = len(batch.tokens) - len(batch.scored) if self.skips_unscored_tokens(config) else 0
        hidden = config.hidden_size
        block_tokens = config.num_layers * len(batch.tokens)
        dense = block_tokens * block.qkv_weights + (block_tokens - skipped) * block.later_weights
        attention = config.num_layers * 2 * block.query_size * sum(map(_visible_pairs, batch.sequences))
        if config.num_classes is not None:
            outputs = hidden + config.num_classes
        else:
            outputs = config.vocab_size if batch.label_ids is None else len(batch.label_ids)
        return (4.0 if config.lora else 6.0) * (dense + len(batch.scored) * hidden * outputs) + 6.0 * attention

    def skips_unscored_tokens(self, config: ModelConfig) -> bool:
        """Return whether the last block, after its attention, works only on the scored tokens."""
        return True

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return Framing(tokenizer)

    def typed_config(self, config: dict[str, Any]) -> TransformersConfig:
        """Read the config.json that a checkpoint records. The result becomes `ModelConfig.family_config`."""
        return TransformersConfig(config)

    def new_config(self, args: Settings, config: ModelConfig) -> ModelConfig:
        """Fill in a from-scratch model's config from the family-specific flags."""
        return config

    def flag_values(self, config: ModelConfig) -> dict[str, Any]:
        """Return the model's family-specific settings, keyed by flag name, such as `rope_theta`."""
        return {}

    def default_dropouts(self, config: ModelConfig) -> dict[str, float]:
        """Return this model's own defaults for the dropout flags, which replace the global defaults."""
        return {}

    def with_positions(self, config: ModelConfig, positions: int, args: Settings) -> ModelConfig:
        """Return a pretrained model's config extended to `positions`. Raise if the model cannot grow that far."""
        if positions > config.max_position_embeddings and not self.position_tables:
            limit = f"the {config.max_position_embeddings} of this {self.name}, which cannot grow"
            raise MastercopyError(f"--max-position-embeddings {positions} is more than {limit}. Leave the flag out.")
        return replace(config, max_position_embeddings=positions)

    def remedy_for_length(self, config: ModelConfig) -> str:
        return "Lower the length, or raise --max-position-embeddings."

    def check_settings(self, args: Settings, config: ModelConfig) -> None:  # noqa: B027
        """Raise if a flag cannot work with this model, such as an unsuitable --model-parallel-size."""

    @abstractmethod
    def write_huggingface(self, export: Export) -> None:
        """Write the weights, config and tokenizer of a folder that Transformers loads."""

    @abstractmethod
    def huggingface_name(self, ours: str, source: Source) -> str:
        """Map a checkpoint tensor's name to its name in the Hugging Face export."""

    def adapter_settings(self, source: Source) -> dict[str, Any]:
        """Return the model-specific entries of PEFT's adapter_config.json."""
        return {"task_type": None if head_size(source) else "CAUSAL_LM", "fan_in_fan_out": False}

    def classifier_template(self, tokenizer: Tokenizer, pool_token: str) -> Template:
        """Return the special tokens that an exported tokenizer must put around a single text, and around a pair."""
        frame = self.framing(tokenizer).classifier_sample
        samples = [frame(ids([FIRST]), ids(second), pool_token) for second in ([], [SECOND])]
        single, pair = ([*zip(each.tokens.tolist(), each.block_positions.tolist(), strict=True)] for each in samples)
        return Template(single, pair)

    def card_text(self, export: Export) -> CardText:
        """Return what an export's README says of this kind of model."""
        return CardText(model_type_of(export.shape))

    def added_as_zeros(self, recorded: Mapping[str, Any]) -> Sequence[str]:
        """Name the tensors that a pretrained model with the `recorded` config lacks, and that start as zeros."""
        return ()

    def initial_value(self, model: Backbone, name: str, shape: tuple[int, ...], seed: int) -> Tensor:
        """Initialise an unsharded parameter from the seed and its name alone, whatever the parallel layout."""
        path, _, attribute = name.rpartition(".")
        rng = torch.Generator().manual_seed(derive_seed(seed, name))
        if lora.is_adapter_tensor(name):
            return lora.initial_value(name, shape, rng)
        if name.startswith(PROMPT_PREFIX) and model.config.prompt:
            return prompt.initial_value(name, shape, model.config.prompt, model.config.hidden_size, rng)
        layer = model.get_submodule(path)
        if attribute not in ("weight", "bias") or not isinstance(layer, (*self.matrix_layers, *self.norm_layers)):
            raise TypeError(f"{type(self).__name__} has no rule for {name}, of a {type(layer).__name__}")
        if attribute == "bias":
            return torch.zeros(shape)
        if isinstance(layer, self.norm_layers):
            return torch.ones(shape)
        feeds_residual = isinstance(layer, mpu.RowParallelLinear)
        std = INIT_STD / (2 * model.config.num_layers) ** 0.5 if feeds_residual else INIT_STD
        return torch.empty(shape).normal_(std=std, generator=rng)


def _visible_pairs(sequence: SequenceInfo) -> int:
    """Count the (query, key) pairs that attention computes. n causal tokens have comb(n + 1, 2)."""
    context, *ends = *sequence.branches, sequence.length
    endings = [end - start for start, end in zip(sequence.branches, ends, strict=True)]
    in_context = sequence.sep**2 + math.comb(context + 1, 2) - math.comb(sequence.sep + 1, 2)
    return in_context + sum(length * context + math.comb(length + 1, 2) for length in endings)
