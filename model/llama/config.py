"""A Llama's typed config, from the JSON that a checkpoint records. A setting that we lack raises `NotOurs`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from model.backbone import ModelConfig, TransformersConfig
from model.llama.rotary import ORIGINAL_LENGTH, SCALINGS
from model.reader import NotOurs

# Maps each `model_type` to its Transformers class name and its overrides of `_DEFAULTS`.
TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", {"num_key_value_heads": 32, "sliding_window": 4096}),
    "qwen3": ("Qwen3ForCausalLM", {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
}
_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_window_layers": 28}
# The settings that Transformers' classes follow and ours do not, each with the values that have no effect.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "attention_chunk_size": (),
    "per_layer_config": (),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class LlamaConfig(TransformersConfig):
    hidden_size: int
    heads: int
    key_value_heads: int
    head_dim: int
    mlp_size: int
    norm_eps: float
    qkv_bias: bool
    output_bias: bool  # whether attention's output layer has a bias
    mlp_bias: bool
    normalises_heads: bool  # whether each head's queries and keys go through an RMSNorm, as in Qwen3
    is_tied: bool
    attention_dropout: float
    max_positions: int
    window: int | None  # the sliding window, if it is shorter than `max_positions`
    rope: dict[str, Any]  # Transformers' `rope_parameters`, with the defaults filled in

    @staticmethod
    def of(config: dict[str, Any]) -> "LlamaConfig":
        """Type a config.json. The defaults serve new models, and checkpoints that kept the file as it came."""
        kind = config["model_type"]
        values = {**_DEFAULTS, **TYPES[kind][1], **config}
        _refuse_unimplemented(values)
        for key in ("vocab_size", "num_hidden_layers"):
            _count(values, key)
        heads = _count(values, "num_attention_heads")
        attention_bias = kind in ("llama", "qwen3") and bool(values.get("attention_bias"))
        result = LlamaConfig(
            json=config,
            hidden_size=_count(values, "hidden_size"),
            heads=heads,
            key_value_heads=_count(values, "num_key_value_heads", heads),
            head_dim=_count(values, "head_dim", values["hidden_size"] // heads),
            mlp_size=_count(values, "intermediate_size"),
            norm_eps=_number(values, "rms_norm_eps"),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind == "llama" and bool(values.get("mlp_bias")),
            normalises_heads=kind == "qwen3",
            is_tied=bool(values.get("tie_word_embeddings")),
            attention_dropout=_number(values, "attention_dropout") if values.get("attention_dropout") else 0.0,
            max_positions=_count(values, "max_position_embeddings"),
            window=_window(values),
            rope=_rope(values),
        )
        if result.attention_dropout >= 1:
            raise NotOurs(f"has attention_dropout = {result.attention_dropout}, which is not below 1")
        if heads % result.key_value_heads:
            raise NotOurs(f"has num_key_value_heads = {result.key_value_heads}, which must divide {heads} heads")
        if result.head_dim % 2 or not result.head_dim:
            raise NotOurs(f"has head_dim = {result.head_dim}, which rotary positions need to be even")
        return result

    @property
    def usable_positions(self) -> int:
        """The maximum sequence length. Sliding-window attention is not implemented, so the window is a limit too."""
        return self.window or self.max_positions

    @property
    def scaled_positions(self) -> int:
        """The length that the rotary scaling was chosen for. Some configs keep the unscaled length beside it."""
        if self.rope["rope_type"] not in ("linear", "yarn"):
            return self.max_positions
        return int(self.rope["factor"] * self.rope.get(ORIGINAL_LENGTH, self.max_positions))


def llama_config(config: ModelConfig) -> LlamaConfig:
    assert isinstance(config.family_config, LlamaConfig)
    return config.family_config


def _not_implemented(key: str, value: Any) -> NotOurs:
    return NotOurs(f"has {key} = {str(value)[:60]}, which changes the arithmetic and is not implemented")


def _refuse_unimplemented(values: Mapping[str, Any]) -> None:
    for key, harmless in _NOT_IMPLEMENTED.items():
        if values.get(key) not in (None, {}, *harmless):
            raise _not_implemented(key, values[key])


def _number(values: Mapping[str, Any], key: str) -> Any:
    if key not in values:
        raise NotOurs(f"lacks {key}")
    if type(values[key]) not in (int, float) or not 0 < values[key] < math.inf:
        raise NotOurs(f"has {key} = {values[key]!r:.60}, which is not a number above 0")
    return values[key]


def _count(values: Mapping[str, Any], key: str, default: int | None = None) -> int:
    if values.get(key) is None and default is not None:
        return default
    if not isinstance(_number(values, key), int):
        raise NotOurs(f"has {key} = {values[key]}, which is not a whole number")
    return values[key]


def _window(values: Mapping[str, Any]) -> int | None:
    layer_types = values.get("layer_types") or []
    if not isinstance(layer_types, list) or any(each not in _LAYER_TYPES for each in layer_types):
        raise _not_implemented("layer_types", layer_types)
    slides = True
    if values["model_type"].startswith("qwen"):
        first_sliding = _count(values, "max_window_layers") if values["max_window_layers"] else 0
        has_sliding = "sliding_attention" in layer_types if layer_types else first_sliding < values["num_hidden_layers"]
        slides = bool(values.get("use_sliding_window")) and has_sliding
    if not slides or values.get("sliding_window") is None:
        return None
    window = _count(values, "sliding_window")
    return window if window < values["max_position_embeddings"] else None


def _rope_key(config: Mapping[str, Any]) -> str:
    """Return the config key that holds the RoPE settings. Before version 5, Transformers reads only `rope_scaling`."""
    return "rope_parameters" if config.get("rope_parameters") and not config.get("rope_scaling") else "rope_scaling"


def _rope(values: Mapping[str, Any]) -> dict[str, Any]:
    section = _rope_key(values)
    given = values.get(section) or {}
    if not isinstance(given, dict):
        raise _not_implemented(section, given)
    kind = given.get("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise _not_implemented(f"{section}.rope_type", kind)
    needed, optional = SCALINGS[kind]
    if given.get("partial_rotary_factor", 1) != 1:
        raise _not_implemented(f"{section}.partial_rotary_factor", given["partial_rotary_factor"])
    rope = {"rope_theta": values["rope_theta"], ORIGINAL_LENGTH: values["max_position_embeddings"], **given}
    rope[ORIGINAL_LENGTH] = values.get(ORIGINAL_LENGTH) or rope[ORIGINAL_LENGTH]
    if kind == "yarn" and rope.get("factor") is None:
        rope["factor"] = values["max_position_embeddings"] / _number(rope, ORIGINAL_LENGTH)
    present = [key for key in optional if rope.get(key) is not None and key != "truncate"]
    numbers = {key: _number(rope, key) for key in ("rope_theta", *needed, *present)}
    if numbers["rope_theta"] <= 1:
        raise NotOurs(f"has rope_theta = {numbers['rope_theta']}, which is not above 1")
    return {"rope_type": kind, **numbers, **({"truncate": rope["truncate"]} if "truncate" in rope else {})}


def lengthened(old: LlamaConfig, positions: int) -> LlamaConfig:
    """Return the config with more positions, and the same rotary frequencies."""
    return _with_rope(old.json, dict(old.rope), positions)


def extended(old: LlamaConfig, positions: int, scaling: str) -> LlamaConfig:
    """Return the config with RoPE scaled to cover `positions`. `old` may already use the same kind of scaling."""
    config = old.json
    rope: dict[str, Any] = old.rope | {"rope_type": scaling}
    if scaling == "linear":
        rope["factor"] = rope.get("factor", 1) * positions / old.max_positions
    else:
        rope.setdefault(ORIGINAL_LENGTH, config.get(ORIGINAL_LENGTH) or old.max_positions)
        rope["factor"] = max(rope.get("factor", 1.0), positions / rope[ORIGINAL_LENGTH])
    return _with_rope(config, rope, positions)


def _with_rope(config: Mapping[str, Any], rope: dict[str, Any], positions: int) -> LlamaConfig:
    section = _rope_key(config)
    beside = {"rope_theta": rope.pop("rope_theta")} if section == "rope_scaling" else {}
    return LlamaConfig.of({**config, **beside, "max_position_embeddings": positions, section: rope})
