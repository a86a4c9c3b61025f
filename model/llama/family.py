"""The Llama model family, and the reader of its Hugging Face files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import mpu
from arguments import Settings
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.exports.tensors import write_tensors
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from mastercopy.runtime import ranks
from model.backbone import ModelConfig, RunOptions
from model.export.folder import Export, head_name
from model.family import LLAMA_FLAGS, RUN_FLAGS, BlockSizes, Family
from model.llama.config import TYPES, LlamaConfig, extended, lengthened, llama_config
from model.llama.model import Llama, PaddedLlama
from model.reader import HuggingFaceModel, NotOurs, has_own_output_layer
from mpu.layers import Linear, RMSNorm

_WORDS = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_LINEAR_LAYERS = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)
_MLP_MULTIPLE = 256
_WINDOW_REMEDY = "Beyond that it needs its sliding_window: load its Hugging Face folder without --model-parallel-size."


class LlamaReader(HuggingFaceModel):
    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any], is_split: bool) -> None:
        words = next((name for name in files.tensors if name.endswith("embed_tokens.weight")), None)
        if config.get("tie_word_embeddings") and has_own_output_layer(files, words):
            config = config | {"tie_word_embeddings": False}  # as Transformers reads such a folder
        self._config = LlamaConfig.of(config)
        if window := self._config.window:
            if not is_split:
                raise NotOurs(f"has sliding_window = {window}")
            ranks.log(f"Notice: a split model has no sliding_window, so sequences are limited to its {window} tokens.")
        super().__init__(files, config)

    def our_name(self, theirs: str) -> str | None:
        if theirs.endswith("rotary_emb.inv_freq"):
            return None
        if theirs == _OUTPUT and self._config.is_tied:  # a tied tensor may be stored under either name
            return None if _WORDS in self.files.tensors else _WORDS
        return f"model.{theirs}" if theirs.startswith(("embed_tokens.", "layers.", "norm.")) else theirs

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        shape = {name: config[name] for name in ("hidden_size", "num_attention_heads", "vocab_size")}
        shape |= {"num_layers": config["num_hidden_layers"], "max_position_embeddings": self._config.usable_positions}
        shape |= {"block_lm": False, "encoder": config}
        return {"model": shape, **self.describe_tokenizer()}


class LlamaFamily(Family):
    name = "Llama"
    flag_value = "llama"
    own_flags = (*RUN_FLAGS, *LLAMA_FLAGS)
    matrix_layers = (mpu.ColumnParallelLinear, mpu.RowParallelLinear, mpu.VocabParallelEmbedding, Linear)
    norm_layers = (RMSNorm,)
    norm_pattern = "*norm"
    embedding_pattern = "embed_tokens"
    typed_config = staticmethod(LlamaConfig.of)

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> Llama:
        return PaddedLlama(config, options) if padded else Llama(config, options)

    def lora_layers(self, config: ModelConfig) -> Mapping[str, str]:
        return {name: name for name in _LINEAR_LAYERS}

    def word_tables(self, config: ModelConfig) -> Sequence[str]:
        return _WORDS, _OUTPUT

    def new_config(self, args: Settings, config: ModelConfig) -> ModelConfig:
        heads = config.num_attention_heads
        sizes = {"--intermediate-size": args.intermediate_size, "--layernorm-epsilon": args.layernorm_epsilon}
        for flag, value in sizes.items():  # checked here because other families accept any value, as in 2021
            if value is not None and not 0 < value < float("inf"):
                raise MastercopyError(f"{flag} must be above 0, not {value}.")
        if config.hidden_size % (2 * heads):
            problem = f"--hidden-size {config.hidden_size} does not give {heads} heads an even size"
            raise MastercopyError(f"{problem}, which rotary positions need. Choose a multiple of {2 * heads}.")
        if heads % (args.num_key_value_heads or heads):
            raise MastercopyError(f"--num-key-value-heads must divide --num-attention-heads {heads}.")
        if args.rope_scaling:
            raise MastercopyError("--rope-scaling stretches a trained model's positions. Leave it out for a new one.")
        usual_mlp_size = -(-8 * config.hidden_size // (3 * _MLP_MULTIPLE)) * _MLP_MULTIPLE
        json = {
            "hidden_size": config.hidden_size,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.max_position_embeddings,
            "model_type": "llama",
            "num_hidden_layers": config.num_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": args.num_key_value_heads or heads,
            "intermediate_size": args.intermediate_size or usual_mlp_size,
            "rms_norm_eps": args.layernorm_epsilon,
            "rope_theta": args.rope_theta,
            "tie_word_embeddings": not args.no_tie_embeddings,
            "attention_bias": args.attention_bias,
            "mlp_bias": args.mlp_bias,
        }
        return replace(config, family_config=LlamaConfig.of(json))

    def flag_values(self, config: ModelConfig) -> dict[str, Any]:
        llama = llama_config(config)
        return {
            "num_key_value_heads": llama.key_value_heads,
            "intermediate_size": llama.mlp_size,
            "layernorm_epsilon": llama.norm_eps,
            "rope_theta": llama.rope["rope_theta"],
            "rope_scaling": None if llama.rope["rope_type"] == "default" else llama.rope["rope_type"],
            "no_tie_embeddings": not llama.is_tied,
            "attention_bias": llama.qkv_bias,
            "mlp_bias": llama.mlp_bias,
        }

    def default_dropouts(self, config: ModelConfig) -> dict[str, float]:
        return {"hidden_dropout": 0.0, "attention_dropout": llama_config(config).attention_dropout}

    def with_positions(self, config: ModelConfig, positions: int, args: Settings) -> ModelConfig:
        old = llama_config(config)
        kind = old.rope["rope_type"]
        if positions <= old.usable_positions:
            if args.rope_scaling not in (None, kind):
                flag = f"--rope-scaling {args.rope_scaling}"
                raise MastercopyError(f"{flag} needs a --max-position-embeddings above the model's {positions}.")
            return config
        problem = f"--max-position-embeddings {positions} is more than the model's {old.usable_positions}"
        if old.window:
            raise MastercopyError(f"{problem}. {_WINDOW_REMEDY}")
        if positions <= old.scaled_positions and not args.rope_scaling:
            ranks.log(f"Notice: the model's own {kind} scaling by {old.rope['factor']:g} serves {positions} positions.")
            return replace(config, max_position_embeddings=positions, family_config=lengthened(old, positions))
        if kind == "llama3" or kind not in ("default", args.rope_scaling or kind):
            remedy = "Leave the flag out" if kind == "llama3" else f"Give --rope-scaling {kind}"
            raise MastercopyError(f"{problem}, which are already scaled with rope_type {kind}. {remedy}.")
        if not args.rope_scaling:
            raise MastercopyError(f"{problem}. Add --rope-scaling {'linear or yarn' if kind == 'default' else kind}.")
        new = extended(old, positions, args.rope_scaling)
        if new.window:
            raise MastercopyError(f"{problem}. {_WINDOW_REMEDY}")
        scaling = f"{args.rope_scaling} scaling by {new.rope['factor']:g}"
        ranks.log(f"Extended the rotary positions from {old.max_positions} to {positions}, with {scaling}.")
        return replace(config, max_position_embeddings=positions, family_config=new)

    def remedy_for_length(self, config: ModelConfig) -> str:
        if llama_config(config).window:
            return _WINDOW_REMEDY
        if llama_config(config).scaled_positions > config.max_position_embeddings:
            return super().remedy_for_length(config)
        return "Lower the length, or raise --max-position-embeddings with --rope-scaling."

    def check_settings(self, args: Settings, config: ModelConfig) -> None:
        llama = llama_config(config)
        for count, what in ((llama.key_value_heads, "key and value heads"), (llama.mlp_size, "units of the MLP")):
            if count % args.model_parallel_size:
                layout = f"--model-parallel-size {args.model_parallel_size}"
                raise MastercopyError(f"{count} {what} do not divide over {layout}. Choose a divisor.")

    def huggingface_name(self, ours: str, source: Source) -> str:
        return head_name(ours) or ours

    def write_huggingface(self, export: Export) -> None:
        source = export.source
        write_tensors(source, {self.huggingface_name(name, source): name for name in source.tensors}, export.folder)
        config = export.shape["encoder"]
        architecture = TYPES[config["model_type"]][0]
        export.write_left_to_right(config | {"architectures": [architecture], "vocab_size": export.shape["vocab_size"]})

    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        llama = llama_config(config)
        query_size = llama.heads * llama.head_dim
        qkv_weights = llama.hidden_size * (query_size + 2 * llama.key_value_heads * llama.head_dim)
        return BlockSizes(query_size, qkv_weights, llama.hidden_size * (query_size + 3 * llama.mlp_size))
