"""Calling one of Transformers' models on a `PackedBatch`: padded, packed, or a token at a time."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from data_utils.batching import PackedBatch
from mastercopy.runtime.device import to_device
from ops.dispatch import PackedAttention

PACKED = "mastercopy"  # the name under which Transformers knows `_packed_attention`
_UNKNOWN_TO_PACKING = ("sliding_window", "softcap", "position_bias", "s_aux")

Inputs = dict[str, Any]  # the keyword arguments of a model's `forward`


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def takes(network: Any, argument: str) -> bool:
    return argument in _parameters(type(network).forward)


def padded_inputs(network: Any, batch: PackedBatch, on_left: bool = False) -> tuple[Inputs, Tensor]:
    """Return the inputs with a sample in each row, and each token's index in the flattened rows."""
    lengths = torch.tensor([each.length for each in batch.sequences])
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    present = present.flip(1) if on_left else present
    places = to_device(present.flatten().nonzero()[:, 0], batch.tokens.device)

    def rows(values: Tensor, filler: int = 0) -> Tensor:
        return values.new_full((present.numel(),), filler).index_copy(0, places, values).view(present.shape)

    padding = getattr(network.config.get_text_config(), "pad_token_id", None)
    inputs = {"input_ids": rows(batch.tokens, max(padding or 0, 0))}
    inputs["attention_mask"] = to_device(present.long(), batch.tokens.device)
    if on_left:
        inputs["position_ids"] = rows(batch.positions)
    return inputs | _token_types(network, rows(batch.block_positions)), places


def inputs_of_each(network: Any, batch: PackedBatch) -> list[Inputs]:
    """Return each sample's inputs as a batch of its own, for a model whose outputs padding would change."""
    lengths = [each.length for each in batch.sequences]
    pairs = zip(batch.tokens.split(lengths), batch.block_positions.split(lengths), strict=True)
    return [{"input_ids": tokens[None]} | _token_types(network, types[None]) for tokens, types in pairs]


def _token_types(network: Any, types: Tensor) -> Inputs:
    count = getattr(network.config, "type_vocab_size", 0)
    return {"token_type_ids": types.clamp(max=count - 1)} if count and takes(network, "token_type_ids") else {}


def packed_inputs(network: Any, batch: PackedBatch, first_position: int) -> Inputs:
    """Return an encoder's inputs with each token in a row of its own. Only `_packed_attention` joins the rows.

    So no sample can leak into another, and Transformers' own heads still work.
    """
    positions = batch.positions
    if first_position:  # such a model gives its padding token a fixed position, and does not count it
        is_counted = (batch.tokens != first_position - 1).long()
        before = is_counted.cumsum(0) - is_counted
        starts = torch.arange(len(positions), device=positions.device) - positions
        positions = (before - before[starts] + 1) * is_counted + first_position - 1
    inputs = {"input_ids": batch.tokens[:, None], "position_ids": positions[:, None]}
    return (
        inputs | _token_types(network, batch.block_positions[:, None]) | {"backend": PackedAttention(batch.sequences)}
    )


def register_packed_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(PACKED, _packed_attention)


def _packed_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **more: Any) -> tuple[Tensor, None]:
    """Compute attention for Transformers, whose tensors are [tokens, heads, 1, head_dim]."""
    if mask is not None or any(more.get(name) is not None for name in _UNKNOWN_TO_PACKING):
        raise NotImplementedError("packed attention takes no mask, window or bias")
    scale = more.get("scaling") or q.shape[-1] ** -0.5
    return more["backend"].attend(q[:, :, 0], k[:, :, 0], v[:, :, 0], more.get("dropout", 0.0), scale)[:, None], None


def token_logits(network: Any, inputs: Inputs, scored: Tensor) -> tuple[Tensor, Any]:
    """Run a language model. Return its logits at the `scored` indices of the flattened rows, and its whole output.

    The output layer is given only those tokens. What the model does to the logits afterwards still happens.
    """
    shape = inputs["input_ids"].shape
    selections = []

    def select(layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if len(arguments) != 1 or arguments[0].dim() != 3 or arguments[0].shape[:2] != shape:
            return None
        selections.append(layer)
        return (arguments[0].flatten(0, 1).index_select(0, scored)[None],)

    with (network.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(select):
        output = network(**inputs, return_dict=True)
    logits = output.logits.flatten(0, 1)
    return logits if selections else logits.index_select(0, scored), output


class CachedDecoding:
    """Decodes with Transformers' cache. The prompts are padded on the left, so that they end together."""

    def __init__(self, beams: int) -> None:
        self._beams = beams
        self._cache: Any = None

    def logits(self, network: Any, batch: PackedBatch) -> Tensor:
        is_prompt = self._cache is None
        inputs, places = padded_inputs(network, batch, on_left=True)
        if not is_prompt:
            inputs["attention_mask"] = torch.cat([self._mask, inputs["attention_mask"]], 1)
        self._mask: Tensor = inputs["attention_mask"]
        inputs |= {"past_key_values": self._cache, "use_cache": True}
        if getattr(network.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # the balancing loss fails on a mask that is longer than the input
        logits, output = token_logits(network, inputs, places[batch.scored])
        self._cache = output.past_key_values
        if is_prompt and self._beams > 1:
            self._reorder([row for row in range(len(batch.sequences)) for _ in range(self._beams)])
        return logits

    def _reorder(self, parents: Sequence[int]) -> None:
        rows = to_device(torch.tensor(parents), self._mask.device)
        self._cache.reorder_cache(rows)
        self._mask = self._mask.index_select(0, rows)

    def advance(self, parents: Sequence[int]) -> None:
        if list(parents) != list(range(len(parents))):
            self._reorder(parents)


class RepeatedDecoding:
    """Decodes without a cache: each step reads the whole text again, padded on the right."""

    def __init__(self, beams: int, most_positions: int) -> None:
        self._beams = beams
        self._most_positions = most_positions
        self._tokens: Tensor | None = None

    def logits(self, network: Any, batch: PackedBatch) -> Tensor:
        if self._tokens is None:
            inputs, places = padded_inputs(network, batch)
            self._tokens = inputs["input_ids"].repeat_interleave(self._beams, 0)
            return token_logits(network, inputs | {"use_cache": False}, places[batch.scored])[0]
        room = int(self._tokens.shape[1] < self._most_positions)
        last = batch.positions[:, None]
        self._tokens = nn.functional.pad(self._tokens, (0, room)).scatter(1, last, batch.tokens[:, None])
        rows, width = self._tokens.shape
        present = torch.arange(width, device=last.device) <= last
        inputs = {"input_ids": self._tokens, "attention_mask": present.long(), "use_cache": False}
        return token_logits(network, inputs, width * torch.arange(rows, device=last.device) + batch.positions)[0]

    def advance(self, parents: Sequence[int]) -> None:
        assert self._tokens is not None
        self._tokens = self._tokens.index_select(0, to_device(torch.tensor(parents), self._tokens.device))
