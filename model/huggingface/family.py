"""The two families that run on Transformers' modules: causal language models, and encoders."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from arguments import Settings
from arguments.settings import TRAINING
from data_utils.tokenizer import Tokenizer
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.formats.exports.tensors import write_tensors
from mastercopy.runtime.pretrained import quiet_transformers
from model.backbone import Backbone, ModelConfig, RunOptions, model_type_of
from model.export.folder import Export, head_name, head_size
from model.export.tokenizer import Template
from model.family import INIT_STD, BlockSizes, Family
from model.framing import Framing
from model.huggingface.config import StockConfig, config_object, meta_network, plain_json, stock_config
from model.huggingface.framing import CausalFraming, EncoderFraming
from model.huggingface.model import DROPOUTS, CausalModel, Encoder, auto_class_of, network_config, own_dropouts
from model.huggingface.names import Names, names_of
from model.huggingface.reader import stated_positions
from model.tuning import lora
from mpu.random import derive_seed


class TransformersFamily(Family):
    own_flags = ("hidden_dropout", "attention_dropout", "checkpoint_activations")
    matrix_layers = norm_layers = ()
    norm_pattern = "*norm"
    embedding_pattern = "*embed*"

    def typed_config(self, config: dict[str, Any]) -> StockConfig:
        return StockConfig(config)

    def _names(self, json: Mapping[str, Any]) -> Names:
        return names_of(json, self.is_encoder)

    def lora_layers(self, config: ModelConfig) -> Mapping[str, str]:
        return {name: name for name in stock_config(config).traits.linear_layers}

    def transposed_layers(self, config: ModelConfig) -> Sequence[str]:
        return stock_config(config).traits.transposed_layers

    def word_tables(self, config: ModelConfig) -> Sequence[str]:
        return self._names(config.family_config.json).word_tables

    def default_dropouts(self, config: ModelConfig) -> dict[str, float]:
        own = {"hidden_dropout": 0.0, "attention_dropout": 0.0} | own_dropouts(config)
        return {flag: value for flag, value in own.items() if self.is_encoder or flag != "output_dropout"}

    def with_positions(self, config: ModelConfig, positions: int, args: Settings) -> ModelConfig:
        if positions > config.max_position_embeddings and not stated_positions(
            config_object(config.family_config.json)
        ):
            return replace(config, max_position_embeddings=positions)
        return super().with_positions(config, positions, args)

    def remedy_for_length(self, config: ModelConfig) -> str:
        if stated_positions(config_object(config.family_config.json)):
            return "Lower the length."
        return super().remedy_for_length(config)

    def check_settings(self, args: Settings, config: ModelConfig) -> None:
        self._names(config.family_config.json)  # this builds models, which cannot be done inside ZeRO-3
        model = f"a {model_type_of(config)} on Transformers' modules"
        if args.model_parallel_size > 1:
            raise MastercopyError(f"{model} cannot be split by --model-parallel-size. Use --fsdp.")
        if args.compile and args.program:
            raise MastercopyError(f"--compile does not go with {model}. Leave it out.")
        if not stock_config(config).traits.pads and (args.fsdp or args.zero_stage == 3 or args.checkpoint_activations):
            problem = f"{model} runs each sample alone, as padding would change its outputs"
            raise MastercopyError(f"{problem}. That excludes --fsdp, --zero-stage 3 and --checkpoint-activations.")
        trains = args.program in TRAINING and not args.only_scores
        if trains and (args.fsdp or args.zero_stage) and (key := stock_config(config).layer_drop_key):
            problem = f"{model} skips layers at random, while under --fsdp or ZeRO all ranks must run the same ones"
            raise MastercopyError(f"{problem}. Set {key} to 0 in its config.json.")
        if config.prompt:
            raise MastercopyError(f"--continuous-prompt does not go with {model}. Use --lora-rank.")
        for flag in DROPOUTS if self.is_encoder else DROPOUTS.keys() - {"output_dropout"}:
            if flag in args.explicit and getattr(args, flag) and flag not in own_dropouts(config):
                raise MastercopyError(f"{model} has no setting for --{flag.replace('_', '-')}. Leave it out.")

    def initial_value(self, model: Backbone, name: str, shape: tuple[int, ...], seed: int) -> Tensor:
        """Initialise a new head, adapter or row. The rest of such a model is always loaded."""
        rng = torch.Generator().manual_seed(derive_seed(seed, name))
        if lora.is_adapter_tensor(name):
            return lora.initial_value(name, shape, rng)
        if name.endswith("bias"):
            return torch.zeros(shape)
        return torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=INIT_STD, generator=rng)

    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        """Estimate the sizes from the usual settings, as those of a block with a gated MLP if it is causal."""
        text = stock_config(config).text
        sizes = (text.get(key) for key in ("moe_intermediate_size", "intermediate_size", "hidden_dim", "ffn_dim"))
        mlp_size = next((size for size in sizes if isinstance(size, int)), 4 * config.hidden_size)
        experts = text.get("num_experts_per_tok")
        mlp_size *= experts if isinstance(experts, int) else 1
        return BlockSizes.plain(config.hidden_size, mlp_size if self.is_encoder else mlp_size * 3 // 2)

    def skips_unscored_tokens(self, config: ModelConfig) -> bool:
        traits = stock_config(config).traits
        return bool(config.num_classes and traits.packs and traits.attention_calls)

    def _exported(self, export: Export) -> tuple[Any, dict[str, Any]]:
        """Return the exported model, without values, and its config.json."""
        json = export.shape["encoder"]
        sizes = {each.name: export.shape[each.name] for each in fields(ModelConfig) if each.type is int}
        config = ModelConfig(**sizes, block_lm=False, family_config=StockConfig(json))
        config = replace(config, num_classes=len(export.labels) or None)
        network = meta_network(auto_class_of(config), network_config(config))
        written: dict[str, Any] = plain_json(json) | {"architectures": [type(network).__name__]}
        if written.get("text_config"):
            written["text_config"] = written["text_config"] | {"vocab_size": config.vocab_size}
        else:
            written["vocab_size"] = config.vocab_size
        return network, written

    def _write_as_published(self, export: Export, network: Any) -> None:
        names = self._names(export.shape["encoder"])
        published = _AsPublished(export.source, network, {names.theirs(name): name for name in export.source.tensors})
        write_tensors(published, {name: name for name in published.tensors}, export.folder)


class CausalFamily(TransformersFamily):
    name = "Transformers model"

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> CausalModel:
        if padded:
            raise MastercopyError(f"a {model_type_of(config)} has no 2021 signature. Train it with our own commands.")
        return CausalModel(config, options)

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return CausalFraming(tokenizer)

    def huggingface_name(self, ours: str, source: Source) -> str:
        if not head_size(source):
            return ours
        body = f"{self._names(source.record['model']['encoder']).base_prefix}."
        return head_name(ours) or (f"model.{ours.removeprefix(body)}" if ours.startswith(body) else ours)

    def adapter_settings(self, source: Source) -> dict[str, Any]:
        is_transposed = bool(source.record["model"]["lora"].get("transposed"))
        return super().adapter_settings(source) | {"fan_in_fan_out": is_transposed}

    def write_huggingface(self, export: Export) -> None:
        source = export.source
        network, config = self._exported(export)
        if export.labels:
            write_tensors(source, {self.huggingface_name(name, source): name for name in source.tensors}, export.folder)
        else:
            self._write_as_published(export, network)
        export.write_left_to_right(config)


class EncoderFamily(TransformersFamily):
    name = "Transformers encoder"
    is_encoder = True

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> Encoder:
        return Encoder(config, options)

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return EncoderFraming(tokenizer)

    def classifier_template(self, tokenizer: Tokenizer, pool_token: str) -> Template:
        template = super().classifier_template(tokenizer, pool_token)
        if tokenizer.own_vocabulary:
            return template._replace(has_token_types=any(kind for _, kind in template.pair), is_own=True)
        return template._replace(has_token_types=not tokenizer.has_robertas_vocabulary)

    def huggingface_name(self, ours: str, source: Source) -> str:
        return self._names(source.record["model"]["encoder"]).theirs(ours)

    def adapter_settings(self, source: Source) -> dict[str, Any]:
        return {"task_type": None, "fan_in_fan_out": False}

    def write_huggingface(self, export: Export) -> None:
        network, config = self._exported(export)
        self._write_as_published(export, network)
        export.write_tokenizer()
        export.write_config(config)


class _AsPublished(Source):
    """A model's tensors as `save_pretrained` writes them, such as one for each expert. It converts a block at once."""

    def __init__(self, source: Source, network: Any, ours: Mapping[str, str]) -> None:
        super().__init__(source.location)
        self._source = source
        self._network = network
        self._ours = ours
        self._members: dict[str, list[str]] = {}
        for name in ours:
            block = re.match(r".*?\.\d+\.", name)
            self._members.setdefault(block[0] if block else name, []).append(name)
        self._group_of: dict[str, str] = {}
        for group, members in self._members.items():
            infos = {name: source.tensors[ours[name]] for name in members}
            empty = {name: torch.empty(info.shape, dtype=info.dtype, device="meta") for name, info in infos.items()}
            for name, tensor in self._converted(empty).items():
                self.tensors[name] = TensorInfo(tuple(tensor.shape), tensor.dtype)
                self._group_of[name] = group
        self._read_group = lru_cache(maxsize=1)(self._convert_group)

    def _converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with quiet_transformers():
            from transformers.core_model_loading import revert_weight_conversion

            return revert_weight_conversion(self._network, tensors)

    def _convert_group(self, group: str) -> dict[str, Tensor]:
        return self._converted({name: self._source.read(self._ours[name]) for name in self._members[group]})

    def read(self, name: str) -> Tensor:
        return self._read_group(self._group_of[name])[name].contiguous()
