"""Parameters that are DTensors, as under FSDP2."""

import math
from typing import Any

import torch
from torch import Tensor

from mastercopy.live.store import Piece, Store
from mastercopy.live.wrappers import is_a
from mastercopy.runtime import ranks


def is_distributed(tensor: Tensor) -> bool:
    return is_a(tensor, "torch", "DTensor")


def is_quantised_subclass(tensor: Tensor) -> bool:
    """Return whether `tensor` is a wrapper subclass other than DTensor, such as a torchao quantised tensor."""
    return hasattr(tensor, "__tensor_flatten__") and not is_distributed(tensor)


def local_values(tensor: Any) -> Tensor:
    with torch.no_grad():  # `to_local` then skips autograd, which costs more than all else here
        return (tensor.to_local() if is_distributed(tensor) else tensor).detach()


class DTensorStore(Store):
    """A store for a model in which some or all parameters are DTensors, as under FSDP2."""

    is_collective = True

    def extract(self, tensor: Tensor, local: Any, key: str | None = None) -> Tensor:
        if not is_distributed(local):
            return local.detach()
        return local.detach().to(local.device_mesh.device_type).full_tensor()  # the shard may be offloaded to CPU

    def insert(self, tensor: Tensor, local: Any, value: Tensor, key: str | None = None) -> None:
        if is_distributed(local):
            from torch.distributed.tensor import distribute_tensor

            # Every rank has the full value, so each takes its own shard without communication.
            value = distribute_tensor(value, local.device_mesh, local.placements, src_data_rank=None).to_local()
        local_values(local).copy_(value)

    def read_weight(self, tensor: Tensor) -> Tensor:
        return self.extract(tensor, tensor)

    def witness_weight(self, tensor: Tensor) -> Piece:
        piece = self.weight_piece(tensor)  # FSDP gathers these very shards, so a gather here would show no more
        return super().witness_weight(tensor) if piece.start is None else piece

    def _write_weight(self, tensor: Tensor, value: Tensor) -> None:
        self.insert(tensor, tensor, value)

    def weight_piece(self, tensor: Tensor) -> Piece:
        return self.piece(tensor, tensor)

    def piece(self, tensor: Tensor, local: Any, key: str | None = None) -> Piece:
        if not is_distributed(local):
            return super().piece(tensor, local)
        mesh = local.device_mesh
        sharded_dims = [dim for dim, placement in enumerate(local.placements) if not placement.is_replicate()]
        is_unique = len(sharded_dims) == mesh.ndim and mesh.size() == ranks.world_size()
        place = None if is_unique else f"shard {[mesh.get_coordinate()[dim] for dim in sharded_dims]}"
        return Piece(place, local_values(local), _start_of(local, sharded_dims))


def _start_of(tensor: Any, sharded_dims: list[int]) -> int | None:
    """Return where this rank's shard begins in the flattened tensor. Only a shard of whole rows is one range."""
    if not sharded_dims:
        return 0
    placement = tensor.placements[sharded_dims[0]]
    if len(sharded_dims) > 1 or type(placement).__name__ != "Shard" or placement.dim:
        return None
    mesh = tensor.device_mesh
    rows = -(-len(tensor) // mesh.size(sharded_dims[0]))
    return rows * mesh.get_coordinate()[sharded_dims[0]] * math.prod(tensor.shape[1:])
