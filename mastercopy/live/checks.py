"""Checks that a `Store` has found the model's real state. Each check is a collective, and raises on all ranks.

The checks compare the store's values with independent evidence: the weights that the forward pass uses, the other
ranks' copies, and the sizes that the layers declare.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from mastercopy.checkpoint.precision import rounds_to
from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.split import Split
from mastercopy.checkpoint.tensorfile import flattened, tensor_bytes
from mastercopy.errors import CheckpointError, Unsupported, some_of
from mastercopy.live.optimizer_state import OptimizerState
from mastercopy.live.store import Piece, Store
from mastercopy.live.zero.stores import AutoTpSplit
from mastercopy.runtime import ranks

_COLUMNS = 1021  # a prime, so that the checksum's rows do not line up with a weight's rows
_VALUES_AT_ONCE_ON_A_CPU = 1 << 17  # small enough to stay in the CPU cache during a comparison
_VALUES_AT_ONCE_ON_A_GPU = 1 << 25


class CheckedState(Source):
    """The part of `LiveState`'s interface that the checks in this module use."""

    store: Store
    splits: dict[str, Split | AutoTpSplit]
    optimizer_state: OptimizerState
    weights_may_differ = False  # if True, ranks may hold different weights, and rank 0's are saved
    tensor: Callable[..., Tensor]
    owner: Callable[..., nn.Module | None]
    local_moment: Callable[..., Tensor]


def check_same_tensors(state: CheckedState) -> None:
    listed = {name: f"{list(info.shape)} in {info.dtype}" for name, info in state.tensors.items()}
    first, *others = ranks.distinct(listed)
    for other in others:
        differing = [name for name in first | other if first.get(name) != other.get(name)]
        if not differing:
            raise Unsupported("the ranks list the model's tensors in different orders. Build it alike on all.")
        found = " and ".join(str(each.get(differing[0], "absent")) for each in (first, other))
        raise Unsupported(
            f"the ranks hold different tensors: {some_of(differing, 3)}; the first is {found} on two of them. "
            "Pipeline and expert parallelism do this, and are not supported."
        )


def check_whole_shapes(state: CheckedState) -> None:
    """Raise if a linear or embedding weight looks like a shard of the size that its layer declares."""
    if ranks.world_size() == 1:
        return
    for name, info in state.tensors.items():
        layer = state.owner(name)
        if name.endswith("weight") and type(layer) is nn.Linear:
            declared = layer.out_features, layer.in_features
        elif name.endswith("weight") and type(layer) is nn.Embedding:
            declared = layer.num_embeddings, layer.embedding_dim
        else:
            continue
        cuts = [whole / size for whole, size in zip(declared, info.shape, strict=False) if size and whole != size]
        if len(info.shape) == 2 and len(cuts) == 1 and cuts[0] in range(2, ranks.world_size() + 1):
            raise Unsupported(
                f"{name} has shape {list(info.shape)}, and its layer declares {list(declared)}. It looks like a shard "
                "under a tensor parallelism that is not supported. If it is whole, correct the layer's sizes."
            )


def check_masters(state: CheckedState, names: Iterable[str], overwriting: bool = False) -> None:
    """Check that each fp32 master rounds to the weight that the forward pass uses.

    `overwriting` means that masters and weights are about to be replaced. A mismatch is then allowed if the weight's
    memory address proves that the right master was found.
    """
    store = state.store
    with ranks.all_or_fail():
        pairs = [(name, pair) for name in names for pair in store.master_weight_pairs(state.tensor(name))]
        verdicts = [_rounds(*pair) for _, pair in pairs]  # queue all checks before reading any, to avoid GPU syncs
        failed = [each for each, holds in zip(pairs, verdicts, strict=True) if not holds]
        wrong = dict.fromkeys(name for name, pair in failed if not _was_widened(*pair))
        wrong_names = [name for name in wrong if not (overwriting and store.is_linked(state.tensor(name)))]
        if wrong_names:
            raise Unsupported(
                f"the fp32 master does not round to the weight that the model computes with: {some_of(wrong_names)}. "
                "Either the weight was changed directly, as by load_state_dict after the optimizer was made, or a "
                "setting of the engine (in DeepSpeed, of zero_optimization) has moved the masters. "
                "Set weights before making the optimizer, or with mastercopy.load."
            )


def _was_widened(master: Tensor, weight: Tensor) -> bool:
    """Return whether `weight` is `master` rounded to half precision and then upcast, as by `model.float()`."""
    return weight.dtype == torch.float32 and rounds_to(master.to(weight.device), weight)


def differing_replicas(state: CheckedState, pieces: Iterable[tuple[tuple[str, str], Piece]]) -> list[tuple[str, str]]:
    """Return the (name, role) labels of the `pieces` whose values differ between ranks that hold replicas."""
    compared = (each for each in pieces if ranks.world_size() > 1 and each[1].place and each[1].values.numel())
    shared = [(label, str(piece.place), _fingerprint(piece.values)) for label, piece in compared]
    by_place: dict[str, list[Any]] = {}
    numbers = _on_host([number for *_, number in shared])
    for ((name, role), place, _), number in zip(shared, numbers, strict=True):
        split = state.splits.get(name)
        place = f"{place} of shard {dist.get_rank(split.group)}" if split else place
        by_place.setdefault(place, []).append([name, role, number])
    # Exchange one digest per `place` (shard position). Send per-tensor hashes only where the digests differ.
    summaries = ranks.gather({place: ranks.digest(entries) for place, entries in by_place.items()})
    disputed = [place for place in by_place if len({each[place] for each in summaries if place in each}) > 1]
    seen: dict[tuple[str, str, str], int] = {}
    differing: dict[tuple[str, str], None] = {}
    for of_rank in ranks.distinct({place: by_place[place] for place in disputed}):
        for place, entries in of_rank.items():
            for name, role, number in entries:
                if seen.setdefault((place, name, role), number) != number:
                    differing[name, role] = None
    return list(differing)


def _weight_pieces(state: CheckedState, names: Iterable[str]) -> Iterator[tuple[tuple[str, str], Piece]]:
    """Yield ((name, role), this rank's shard) for each master, and for each weight not sharded like its master."""
    for name in names:
        tensor = state.tensor(name)
        piece = state.store.weight_piece(tensor)
        master = state.store.live_master(tensor)
        master_piece = None if master is None else state.store.piece(tensor, master)
        if master_piece is not None:
            yield (name, "master"), master_piece
        if master_piece is None or master_piece.place != piece.place:  # otherwise the master's hash is enough
            yield (name, "weight"), piece


def check_replicas(state: CheckedState, names: Iterable[str]) -> list[str]:
    """Check that ranks agree on every tensor that several of them hold.

    Return the names of the tensors that differ but are allowed to, such as buffers.
    """
    first, *others = ranks.distinct(state.extra_state)
    if uneven := [name for other in others for name in first | other if repr(first.get(name)) != repr(other.get(name))]:
        raise Unsupported(f"the ranks hold different values of {some_of(uneven)}. Keep such state in a buffer.")
    differing = dict.fromkeys(name for name, _ in differing_replicas(state, _weight_pieces(state, names)))
    local = [name for name in differing if name in state.buffers or state.weights_may_differ]
    if wrong := [name for name in differing if name not in local]:
        raise CheckpointError(
            f"the ranks hold different values of {some_of(wrong)}, so no one copy is the model's. Either it is sharded "
            "in a way that is not supported (Megatron's layers, expert parallelism), or the ranks do not share their "
            "gradients or their start. Wrap the model in DDP, FSDP or DeepSpeed."
        )
    return local


def check_optimizer(state: CheckedState, names: Iterable[str]) -> None:
    """Check that the optimizer's state is complete, can all be saved, and is the same in every replica."""
    with ranks.all_or_fail():
        if unsaved := [*state.unread_state, *state.optimizer_state.orphaned_state()]:
            raise Unsupported(
                f"some optimizer state cannot be saved: {some_of(unsaved)}. A checkpoint holds numbers, and tensors "
                "of a parameter's shape. Use an optimizer such as AdamW on this model alone, or save without it."
            )
        if absent := list(state.optimizer_state.missing_state()):
            raise Unsupported(
                f"the optimizer has stepped, but lacks {some_of(absent)}. Something has cleared that state or moved it "
                "elsewhere. Save right after a step, or without the optimizer."
            )
    pieces = (
        ((name, key), state.store.piece(state.tensor(name), state.local_moment(name, key), key))
        for name in names
        for key in state.moments.get(name, [])
    )
    if differing := differing_replicas(state, pieces):
        raise CheckpointError(
            f"the ranks hold different values of {some_of('.'.join(label) for label in differing)}, so no one copy is "
            "the optimizer's. They do not share their gradients. Wrap the model in DDP, FSDP or DeepSpeed."
        )


class Written(NamedTuple):
    """A range of a weight that this rank has written, and the hash that its values should have."""

    start: int  # in the flattened tensor-parallel shard
    length: int
    device: torch.device  # where the hash was computed
    fingerprint: Tensor | int

    @staticmethod
    def of(start: int, rounded: Tensor) -> "Written":
        return Written(start, rounded.numel(), rounded.device, _fingerprint(rounded))


def check_written(state: CheckedState, written: Mapping[str, list[Written]], in_shares: Container[str]) -> None:
    """Check that the weights that the next forward pass will use have the `written` values.

    Of a tensor `in_shares` each rank knows only its own range, so the ranks also compare their replicas.
    """
    store = state.store
    found: list[Tensor | int] = []

    def read_back(name: str) -> Piece:
        tensor = state.tensor(name)
        piece = store.witness_weight(tensor) if name in in_shares else Piece(None, store.read_weight(tensor))
        weight = flattened(piece.values.to(store.dtype(tensor)))
        for each in written[name]:
            values = weight[each.start - (piece.start or 0) :][: each.length]
            found.append(_fingerprint(values.to(each.device)))
        return piece

    weights = (((name, "weight"), read_back(name)) for name in written)
    stale = dict.fromkeys(name for name, _ in differing_replicas(state, weights))
    expected = [(name, each.fingerprint) for name, ranges in written.items() for each in ranges]
    numbers = zip(expected, _on_host([number for _, number in expected]), _on_host(found), strict=True)
    stale |= dict.fromkeys(name for (name, _), wanted, number in numbers if wanted != number)
    with ranks.all_or_fail():
        if stale:
            raise CheckpointError(
                f"the model does not compute with the loaded values of {some_of(stale)}. The engine keeps another copy "
                "of them, as under ZeRO++ or FSDP between a forward and a backward pass. Do not continue training it: "
                "build it again, and load before its first forward pass."
            )


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """Return a hash of each tensor's bits. Hashes are comparable only among tensors on the same type of device."""
    return _on_host([_fingerprint(each) for each in tensors])


def _fingerprint(tensor: Tensor) -> Tensor | int:
    return xxhash.xxh3_64_intdigest(tensor_bytes(tensor)) if tensor.is_cpu else _weighted_sum(tensor)


def _on_host(found: list[Tensor | int]) -> list[int]:
    sums = [each for each in found if isinstance(each, Tensor)]
    stacked = torch.stack([each.to(sums[0].device) for each in sums]) if sums else torch.empty(0, device="cpu")
    on_host = iter(stacked.tolist())  # one GPU sync for all tensors
    return [next(on_host) if isinstance(each, Tensor) else each for each in found]


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Return a position-dependent checksum of the tensor's bits, computed on its own device."""
    bits = tensor.contiguous().view(-1).view(torch.int16 if tensor.element_size() % 2 == 0 else torch.uint8)
    rest = len(bits) % _COLUMNS
    columns = bits[rest:].view(-1, _COLUMNS).sum(0, dtype=torch.int32)
    columns[:rest] += bits[:rest]
    weights = torch.arange(1, 2 * _COLUMNS, 2, device=bits.device) ** 3
    return (columns * weights).sum()


def _rounds(master: Tensor, weight: Tensor) -> Tensor | bool:
    if master.shape != weight.shape:
        return False
    size = _VALUES_AT_ONCE_ON_A_CPU if weight.is_cpu else _VALUES_AT_ONCE_ON_A_GPU
    verdicts = []
    for exact, half in zip(master.reshape(-1).split(size), weight.reshape(-1).split(size), strict=True):
        rounded = exact.to(half.dtype).to(half.device)
        if half.is_cpu and tensor_bytes(rounded).tobytes() == tensor_bytes(half).tobytes():
            continue
        # Let a NaN pass: the save itself reports it with a clearer message.
        verdicts.append(((rounded == half) | rounded.isnan()).all())
    return torch.stack(verdicts).all() if verdicts else True
