"""Having Transformers read a folder's weights, under the names and in the layout of its own modules."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from mastercopy import CheckpointError
from mastercopy.checkpoint.values import dtype_from_name, dtype_name
from mastercopy.errors import some_of
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from mastercopy.runtime import ranks
from mastercopy.runtime.pretrained import as_json, blaming
from model.huggingface.config import (
    CAUSAL,
    CLASSIFIER,
    MASKED,
    TRAITS_KEY,
    Traits,
    class_for,
    config_object,
    meta_network,
    plain_json,
)
from model.huggingface.names import names_of
from model.huggingface.probing import probe_causal, probe_encoder
from model.reader import HuggingFaceModel

_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
# Earlier versions of Transformers saved these masks and tables, which it now computes.
_OLD_BUFFERS = ("masked_bias", ".attention.bias", ".attn.bias", "causal_mask", "inv_freq", "position_ids")
USUAL_POSITIONS = 2048  # for a model that has no limit, such as a Mamba
_MOST_GROWTH = 4  # a config may describe this many times the values that its files hold: heads and tied copies


def stated_positions(config: Any) -> int | None:
    values = (getattr(config.get_text_config(), key, None) for key in _POSITIONS)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


class TransformersReader(HuggingFaceModel):
    """A folder as Transformers loads it. An encoder is loaded under both its heads, and has the tensors of either.

    Transformers copies what it converts, such as the experts that it stacks, and the probes read every weight.
    So only rank 0 loads the model, and sends the others their shares.
    """

    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any]) -> None:
        self.files = files
        self._values: dict[str, Tensor] = {}
        self._problem = f"Transformers cannot run the {config['model_type']} of {files.location}"
        with self._running_transformers():
            self._is_encoder = _is_encoder(config, files.location)
            self._config = dict(config if self._is_encoder else _causal_part(config))
            _check_sizes(config_object(self._config), files)
            self._names = names_of(self._config, self._is_encoder)
            self._positions = stated_positions(config_object(self._config)) or USUAL_POSITIONS
        self._found = ranks.run_on_rank_0(self._examine)
        traits = Traits.recorded({TRAITS_KEY: self._found["traits"]})
        assert traits is not None
        self._traits = replace(traits, unused=tuple(map(self._names.ours, traits.unused)))
        is_untied = self._config.get("tie_word_embeddings") and self._found["has_own_output_layer"]
        super().__init__(files, self._config | ({"tie_word_embeddings": False} if is_untied else {}))
        self.readers = {(name, None): 0 for name in self.tensors}
        self._check_left_out(self._found["left_out"])

    @contextmanager
    def _running_transformers(self) -> Iterator[None]:
        with blaming(self._problem), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)  # Transformers draws the heads that the folder lacks
            yield

    def _examine(self) -> dict[str, Any]:
        """Load and probe the model, and return as JSON what the other ranks need to know of it."""
        with self._running_transformers():
            networks, left_out = self._load_networks()
            network = next(iter(networks.values()))
            if self._is_encoder:
                traits = probe_encoder(networks, self._positions)
            else:
                traits = probe_causal(network, self.files.location)
        output, text = network.get_output_embeddings(), network.config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        return {
            "traits": asdict(traits),
            "left_out": sorted(left_out),
            "has_own_output_layer": bool(output and output.weight is not network.get_input_embeddings().weight),
            "tensors": [
                (name, each.shape, dtype_name(self._stored_dtype if each.is_floating_point() else each.dtype))
                for name, each in self._values.items()
            ],
            "shape": {
                "num_layers": len(network.base_model.get_submodule(traits.blocks)),
                "hidden_size": text.hidden_size,
                "num_attention_heads": heads if isinstance(heads, int) and heads else 1,
                "max_position_embeddings": self._positions - traits.first_position,
                "vocab_size": text.vocab_size,
            },
        }

    def _load_networks(self) -> tuple[dict[str, Any], set[str]]:
        """Load the model under each of its heads. Also name the tensors that none of them uses."""
        files = self.files
        stored = {self._prefixed(name): each for name, each in files.as_stored().items() if name in files.tensors}
        dtypes = {tensor.dtype for tensor in stored.values() if tensor.is_floating_point()}
        self._stored_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        dtype = torch.float32 if self._is_encoder else self._stored_dtype  # an encoder is small, and is probed finely
        loaded = {kind: self._load(kind, self._config, stored, dtype) for kind in self._names.auto_classes}
        left_out = set.intersection(*(unexpected for _, unexpected in loaded.values()))
        return {kind: network for kind, (network, _) in loaded.items()}, left_out

    def _prefixed(self, name: str) -> str:
        """Give a tensor of our classifier's export, whose body is always `model`, the prefix of its own class."""
        is_renamed = name.startswith("model.") and not self._names.has_usual_prefix
        return f"{self._names.base_prefix}.{name.removeprefix('model.')}" if is_renamed else name

    def _load(
        self, auto_class: str, settings: dict[str, Any], stored: dict[str, Tensor], dtype: torch.dtype
    ) -> tuple[Any, set[str]]:
        """Load the model under one head, and keep the tensors that the files gave it. Also name those left over."""
        config = config_object(settings)
        if auto_class == CLASSIFIER:  # a head of any size is kept
            last = stored.get(self._names.theirs("multichoice_head.weight"))
            config.num_labels = 2 if last is None else len(last)
        network, report = class_for(auto_class, config).from_pretrained(
            None, config=config, state_dict=dict(stored), dtype=dtype, output_loading_info=True
        )
        seen = set()
        entries = network.state_dict(keep_vars=True)
        for name in self._names.in_order(entries):
            tensor = entries[name]
            if tensor not in seen and not (name in report["missing_keys"] and isinstance(tensor, nn.Parameter)):
                self._values[self._names.ours(name)] = tensor.detach()
            seen.add(tensor)
        return network, set(report["unexpected_keys"])

    def _check_left_out(self, names: list[str]) -> None:
        names = [name for name in names if not name.endswith(_OLD_BUFFERS)]
        blocks = f".{self._traits.blocks}."
        in_blocks = [
            name for name in names if f".{name}".removeprefix(f".{self._names.base_prefix}").startswith(blocks)
        ]
        if in_blocks:
            problem = f"{self.location} holds {some_of(in_blocks, 3)}, for which its config.json has no place"
            raise CheckpointError(f"{problem}. Check that the two belong together.")
        if names and not self._traits.is_encoder:  # an encoder's folder usually has more heads
            ranks.log(f"Notice: as in Transformers, {some_of(names, 2)} of it is not used.")

    def list_tensors(self) -> None:
        for name, shape, dtype in self._found["tensors"]:
            self.list_stored(name, tuple(shape), dtype_from_name(dtype))

    def our_name(self, theirs: str) -> str | None:
        """Map a name in an adapter's file, which may have been saved from the bare body."""
        names = [self._names.ours(each) for each in (self._prefixed(theirs), f"{self._names.base_prefix}.{theirs}")]
        tied_or_new = None if theirs == "lm_head.weight" else names[0]
        return next((name for name in names if name in self.tensors), tied_or_new)

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        traits = {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self._traits).items()
        }
        shape = self._found["shape"] | {"block_lm": False, "encoder": config | {TRAITS_KEY: traits}}
        return {"model": shape, **self.describe_tokenizer()}

    def read(self, name: str) -> Tensor:
        if not self._values:  # a model with load hooks reads on every rank
            with self._running_transformers():
                self._load_networks()
        return self._values[name].to(self.tensors[name].dtype, copy=True)

    def close(self) -> None:
        self._values.clear()


def _causal_part(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a multimodal model's text model, if that alone is what `AutoModelForCausalLM` loads."""
    config = config_object(settings)
    is_text_alone = class_for(CAUSAL, config).config_class is config.sub_configs.get("text_config")
    return plain_json(as_json(config.get_text_config())) if is_text_alone else settings


def _is_encoder(settings: dict[str, Any], location: str) -> bool:
    """Return whether a model is an encoder, and not a causal language model. Raise if it is neither."""
    config = config_object(settings)
    has = {kind: bool(class_for(kind, config)) for kind in (CAUSAL, MASKED, CLASSIFIER)}
    is_decoder = settings.get("is_decoder") or settings.get("causal")
    if settings.get("is_encoder_decoder") or not any(has.values()):
        kind = "an encoder-decoder" if settings.get("is_encoder_decoder") else f"a {config.model_type}"
        problem = f"{location} is {kind}, and so neither a causal language model nor an encoder"
        raise CheckpointError(f"{problem}. Give a model of one of those kinds.")
    return not has[CAUSAL] or (has[MASKED] and not is_decoder)


def _check_sizes(config: Any, files: HuggingFaceFiles) -> None:
    """Refuse a config that is far larger than its files, before Transformers fills the memory with random values."""
    layers = getattr(config.get_text_config(), "num_hidden_layers", 0) or 0
    most = _MOST_GROWTH * sum(math.prod(info.shape) for info in files.tensors.values()) + 10**7
    auto_class = next(kind for kind in (MASKED, CAUSAL, CLASSIFIER) if class_for(kind, config))
    if layers > 8 * len(files.tensors) or meta_network(auto_class, config).num_parameters() > most:
        problem = f"the config.json of {files.location} describes a far larger model than its files hold"
        raise CheckpointError(f"{problem}. Check that the two belong together.")
