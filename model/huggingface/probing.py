"""Finding out how one of Transformers' models can be run, by running it on a few tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from data_utils.batching import PackedBatch, Sample, pack
from mastercopy import CheckpointError
from model.huggingface import calling
from model.huggingface.config import CLASSIFIER, Traits
from model.huggingface.scored_rows import ScoredRowsOnly

_LONG = 160  # tokens of the longest packed sample, which exceeds the usual windows of local attention


def probe_causal(network: Any, location: str) -> Traits:
    """Return a causal model's traits. Raise if a token's output depends on later tokens, or on the batch."""
    first, second, other = _texts(network, (7, 4, 3))
    # The logits' rows 0 to 5 are of `first`, and 6 to 8 of `second`. Rows 9 to 11 are of `first`'s start again.
    batch = pack([Sample.left_to_right(text) for text in (first, second, first[:3] + other + [0])])
    logits, traits = _traced(network, lambda: _padded_logits(network, batch, use_cache=False))
    with torch.no_grad():
        alone = _padded_logits(network, pack([Sample.left_to_right(second)]), use_cache=False)
        # In half precision, a batch of another shape may round a router's choice the other way.
        ignores_batch = network.dtype != torch.float32 or _agree(network, logits[6:9], alone)
        if not (_agree(network, logits[:3], logits[9:12]) and ignores_batch):
            problem = f"the {network.config.model_type} of {location} does not read left to right"
            raise CheckpointError(f"{problem}: a token's output depends on what follows it. Use another model.")
        return replace(traits, caches=_holds(lambda: _agree(network, _decoded(network, first, second), logits[[5, 8]])))


def _decoded(network: Any, *texts: list[int]) -> Tensor:
    """Return the logits for each text's last token, from a cache of two beams that holds the others."""
    decoding = calling.CachedDecoding(beams=2)
    decoding.logits(network, pack([Sample.left_to_right(text[:-1]).scoring_last(1) for text in texts]))
    decoding.advance([1, 0, 3, 2])
    beams = [text for text in texts for _ in range(2)]
    step = pack([Sample.left_to_right(text[-2:]) for text in beams])
    return decoding.logits(network, replace(step, positions=torch.tensor([len(text) - 2 for text in beams])))[::2]


def probe_encoder(networks: dict[str, Any], positions: int) -> Traits:
    """Return an encoder's traits, given it under each of its heads. Its `unused` tensors have Transformers' names."""
    found = []
    for auto_class, network in networks.items():
        table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
        first = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        found.append(_probe_head(network, auto_class == CLASSIFIER, first, min(positions - first, _LONG)))
    unused = tuple(dict.fromkeys(name for traits in found for name in traits.unused))
    packs, pads = all(traits.packs for traits in found), all(traits.pads for traits in found)
    calls = next(filter(None, (traits.attention_calls for traits in found)), None)
    return replace(found[0], is_encoder=True, unused=unused, packs=packs, pads=pads, attention_calls=calls)


def _probe_head(network: Any, classifies: bool, first_position: int, longest: int) -> Traits:
    samples = [Sample.bidirectional(text, 0 if classifies else len(text) - 1) for text in _texts(network, (longest, 3))]
    samples = [replace(each, block_positions=each.positions // 2 % 2) for each in samples]
    batch = pack(samples)

    def padded(batch: PackedBatch = batch) -> Tensor:
        if classifies:
            return network(**calling.padded_inputs(network, batch)[0]).logits
        return _padded_logits(network, batch)

    def packed() -> Tensor:
        calling.register_packed_attention()
        network.set_attn_implementation(calling.PACKED)
        inputs = calling.packed_inputs(network, batch, first_position)
        if classifies:
            return network(**inputs).logits[batch.scored]
        return calling.token_logits(network, inputs, batch.scored)[0]

    logits, traits = _traced(network, padded)
    with torch.no_grad():
        pads = _agree(network, padded(pack(samples[1:])), logits[1:])
        packs = _holds(lambda: _agree(network, packed(), logits) and _uses_packed_attention(network, batch))
        calls = _attention_calls(network, batch, first_position, logits) if packs and classifies else None
    return replace(traits, first_position=first_position, packs=packs, pads=pads, attention_calls=calls)


def _attention_calls(network: Any, batch: PackedBatch, first_position: int, logits: Tensor) -> int | None:
    """Count a packed classifier's calls of attention. Return None unless it gives `logits` under `ScoredRowsOnly`."""

    def agrees(kernels: ScoredRowsOnly) -> bool:
        with kernels:
            found = network(**calling.packed_inputs(network, batch, first_position) | {"backend": kernels}).logits
        return bool(found.isfinite().all()) and _agree(network, found[batch.scored], logits)

    counting = ScoredRowsOnly(batch, None)
    return (
        counting.calls if _holds(lambda: agrees(counting) and agrees(ScoredRowsOnly(batch, counting.calls))) else None
    )


def _uses_packed_attention(network: Any, batch: PackedBatch) -> bool:
    """Return whether the model needs our attention's argument. One that ignores it could agree only by chance."""
    return not _holds(lambda: network(input_ids=batch.tokens[:2, None]) is not None)


def _texts(network: Any, lengths: Sequence[int]) -> list[list[int]]:
    """Draw ids from the middle of the vocabulary, which has no tokens for padding or images."""
    size = network.config.get_text_config().vocab_size
    rng = torch.Generator().manual_seed(0)
    return [torch.randint(size // 4, size // 2 + 1, (length,), generator=rng).tolist() for length in lengths]


def _padded_logits(network: Any, batch: PackedBatch, **more: Any) -> Tensor:
    inputs, places = calling.padded_inputs(network, batch)
    return calling.token_logits(network, inputs | more, places[batch.scored])[0]


def _agree(network: Any, one: Tensor, other: Tensor) -> bool:
    """Compare logits, allowing for sums in another order. A model may ban a token with a huge negative logit."""
    one, other = (each.float().clamp(min=-1e4) for each in (one, other))
    tolerance = 1e-4 if network.dtype == torch.float32 else 0.1
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * other[other > -1e4].norm())


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # a model that cannot be called in this way fails as it likes
        return False


def _traced(network: Any, run: Callable[[], Tensor]) -> tuple[Tensor, Traits]:
    """Run the model, and see which layers it calls and which parameters its output depends on."""
    from transformers.pytorch_utils import Conv1D

    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Linear | Conv1D):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        logits = run()
    used = _parameters_of(logits)
    # Which experts run depends on the tokens.
    unused = [name for name, each in network.named_parameters() if each not in used and ".experts." not in name]
    lists = {path: each for path, each in network.base_model.named_modules() if isinstance(each, nn.ModuleList)}
    blocks = max(lists, key=lambda path: sum(each.numel() for each in lists[path].parameters() if each in used))
    layers = {name: each for block in lists[blocks] for name, each in block.named_modules() if name and each in called}
    plain = {name: each for name, each in layers.items() if type(each).forward in (nn.Linear.forward, Conv1D.forward)}
    plain |= {name: each for name, each in layers.items() if type(each).__name__ == "FalconLinear"}
    transposed = tuple(name for name, each in plain.items() if isinstance(each, Conv1D))
    return logits.detach(), Traits(False, blocks, tuple(plain), transposed, tuple(unused))


def _parameters_of(output: Tensor) -> set[Tensor]:
    """Return the leaves of an output's autograd graph."""
    seen = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
