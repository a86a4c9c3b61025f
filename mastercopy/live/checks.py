"""Proofs that what we take for a model's state is that state. Each is a collective, and fails on all ranks.

A store says where values lie. These checks compare its answers with what does not depend on them:
the weights that the model computes with, the other ranks, and the sizes that the layers declare.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mastercopy import ranks
from mastercopy.errors import CheckpointError, Unsupported, some_of
from mastercopy.live.fingerprints import fingerprints, roundings_hold
from mastercopy.live.store import Piece
from mastercopy.live.wrappers import layers

if TYPE_CHECKING:
    from mastercopy.live.state import LiveState

# A GPU sums some gradients in no fixed order, so what tensor-parallel ranks each train for themselves drifts apart.
_DRIFT = 1e-3
_MASTER = "master"


def check_same_tensors(state: "LiveState") -> None:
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


def check_whole_shapes(state: "LiveState") -> None:
    """A layer's weight must not be one rank's share of the size that the layer declares."""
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


def check_masters(state: "LiveState", names: Iterable[str], overwriting: bool = False) -> None:
    """Each master must round to the weight that the model computes with.

    Before `overwriting` both, a weight that was changed by hand passes if its address proves where its master lies.
    """
    store = state.store
    with ranks.all_or_fail():
        pairs = [(name, pair) for name in names for pair in store.weights_beside(state.tensor(name))]
        verdicts = roundings_hold(pair for _, pair in pairs)
        wrong = dict.fromkeys(name for (name, _), holds in zip(pairs, verdicts, strict=True) if not holds)
        wrong_names = [name for name in wrong if not (overwriting and store.is_linked(state.tensor(name)))]
        if wrong_names:
            raise Unsupported(
                f"the fp32 master does not round to the weight that the model computes with: {some_of(wrong_names)}. "
                "Either the weight was changed directly, as by load_state_dict after the optimizer was made, or a "
                "setting of the engine (in DeepSpeed, of zero_optimization) has moved the masters. "
                "Set weights before making the optimizer, or with mastercopy.load."
            )


def differing_replicas(state: "LiveState", pieces: Iterable[tuple[tuple[str, str], Piece]]) -> list[tuple[str, str]]:
    """Those of `pieces`, by tensor and role, that another rank holds at the same place with other values."""
    if ranks.world_size() == 1:
        return []
    shared = {label: piece for label, piece in pieces if piece.place and piece.values.numel()}
    by_place: dict[str, list[Any]] = {}
    numbers = fingerprints(piece.values for piece in shared.values())
    for ((name, role), piece), number in zip(shared.items(), numbers, strict=True):
        split = state.splits.get(name)
        place = f"{piece.place} of shard {dist.get_rank(split.group)}" if split else str(piece.place)
        by_place.setdefault(place, []).append([name, role, number])
    # One number a place is all that travels, unless the ranks differ there.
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


def _weight_pieces(state: "LiveState", names: Iterable[str]) -> Iterator[tuple[tuple[str, str], Piece]]:
    for name in names:
        tensor = state.tensor(name)
        piece = state.store.weight_piece(tensor)
        master = state.store.live_master(tensor)
        master_piece = None if master is None else state.store.piece(tensor, master)
        if master_piece is not None:
            yield (name, _MASTER), master_piece
        if master_piece is None or master_piece.place != piece.place:  # or it is that master's rounding
            yield (name, "weight"), piece


def check_replicas(state: "LiveState", names: Iterable[str]) -> list[str]:
    """Ranks must agree on whatever several of them hold. Gives the tensors that each may keep for itself."""
    differing = dict.fromkeys(name for name, _ in differing_replicas(state, _weight_pieces(state, names)))
    local = [name for name in differing if name in state.buffers or state.weights_may_differ]
    wrong = [name for name in differing if name not in local and not _only_drifted(state, name)]
    if wrong:
        raise CheckpointError(
            f"the ranks hold different values of {some_of(wrong)}, so no one copy is the model's. Either it is sharded "
            "in a way that is not supported (Megatron's layers, expert parallelism), or the ranks do not share their "
            "gradients or their start. Wrap the model in DDP, FSDP or DeepSpeed."
        )
    if unexplained := [name for name in local if name in state.buffers and not _usually_differs(state, name)]:
        ranks.warn(
            f"the ranks hold different values of the buffer {some_of(unexplained)}. "
            "Rank 0's are saved, and a load gives them to every rank."
        )
    return local


def _usually_differs(state: "LiveState", name: str) -> bool:
    """Running statistics follow each rank's own batches, and DDP overwrites buffers with rank 0's."""
    under_ddp = any(
        isinstance(each, DistributedDataParallel) and each.broadcast_buffers for each in layers(state.model)
    )
    return under_ddp or isinstance(state.owner(name), nn.modules.batchnorm._NormBase)


def _may_drift(state: "LiveState", name: str) -> bool:
    return bool(state.splits) and name not in state.splits and not state.tensor(name).is_cpu


def _only_drifted(state: "LiveState", name: str) -> bool:
    if not _may_drift(state, name):
        return False
    value = state.read(name).cpu().float()
    first = ranks.broadcast(value)
    return not ranks.all_sum(float((value - first).norm()) > _DRIFT * float(first.norm()))[0]


def check_optimizer(state: "LiveState", names: Iterable[str]) -> None:
    """All of the optimizer's state must be there, be accounted for, and be the same in each replica."""
    with ranks.all_or_fail():
        if unsaved := [*state.unread_state, *state.optimizer_state.strays()]:
            raise Unsupported(
                f"some optimizer state cannot be saved: {some_of(unsaved)}. A checkpoint holds numbers, and tensors "
                "of a parameter's shape. Use an optimizer such as AdamW on this model alone, or save without it."
            )
        if gaps := list(state.optimizer_state.gaps()):
            raise Unsupported(
                f"the optimizer has stepped, but lacks {some_of(gaps)}. Something has cleared that state or moved it "
                "elsewhere. Save right after a step, or without the optimizer."
            )
    pieces = (
        ((name, key), state.store.piece(state.tensor(name), state.held_moment(name, key), key))
        for name in names
        for key in state.moments.get(name, [])
        if not _may_drift(state, name)
    )
    if differing := differing_replicas(state, pieces):
        raise CheckpointError(
            f"the ranks hold different values of {some_of('.'.join(label) for label in differing)}, so no one copy is "
            "the optimizer's. They do not share their gradients. Wrap the model in DDP, FSDP or DeepSpeed."
        )


def weight_fingerprint(value: Tensor, dtype: torch.dtype) -> int:
    return fingerprints([value.to("cpu", dtype)])[0]


def check_written(state: "LiveState", expected: Mapping[str, int]) -> None:
    """The weights that the next forward pass will use must be those that were written."""
    store = state.store
    stale = []
    for name, number in expected.items():
        tensor = state.tensor(name)
        if weight_fingerprint(store.read_weight(tensor), store.dtype(tensor)) != number:
            stale.append(name)
    with ranks.all_or_fail():
        if stale:
            raise CheckpointError(
                f"the model does not compute with the loaded values of {some_of(stale)}. The engine keeps another copy "
                "of them, as under ZeRO++ or FSDP between a forward and a backward pass. Do not train on with it: "
                "build it again, and load before its first forward pass."
            )
