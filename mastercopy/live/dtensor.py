"""Parameters that are DTensors, as under FSDP2."""

from typing import Any

from torch import Tensor

from mastercopy import ranks
from mastercopy.live.store import Piece, Store
from mastercopy.live.wrappers import is_a


def is_distributed(tensor: Tensor) -> bool:
    return is_a(tensor, "torch", "DTensor")


def local_values(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


class DTensorStore(Store):
    is_collective = True

    def extract(self, tensor: Tensor, held: Any, key: str | None = None) -> Tensor:
        if not is_distributed(held):
            return held.detach()
        return held.detach().to(held.device_mesh.device_type).full_tensor()  # it may be offloaded

    def insert(self, tensor: Tensor, held: Any, value: Tensor, key: str | None = None) -> None:
        if not is_distributed(held):
            super().insert(tensor, held, value)
            return
        from torch.distributed.tensor import distribute_tensor

        # Every rank has the whole value, so each cuts out its own part and nothing is sent.
        distributed = distribute_tensor(value, held.device_mesh, held.placements, src_data_rank=None)
        local_values(held).copy_(distributed.to_local())

    def read_weight(self, tensor: Tensor) -> Tensor:
        return self.extract(tensor, tensor)

    def _write_weight(self, tensor: Tensor, value: Tensor) -> None:
        self.insert(tensor, tensor, value)

    def weight_piece(self, tensor: Tensor) -> Piece:
        return self.piece(tensor, tensor)

    def piece(self, tensor: Tensor, held: Any, key: str | None = None) -> Piece:
        if not is_distributed(held):
            return super().piece(tensor, held)
        mesh = held.device_mesh
        cuts = [dim for dim, placement in enumerate(held.placements) if not placement.is_replicate()]
        is_unique = len(cuts) == mesh.ndim and mesh.size() == ranks.world_size()
        place = None if is_unique else f"shard {[mesh.get_coordinate()[dim] for dim in cuts]}"
        return Piece(place, local_values(held))

    def weights_beside(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        master = self.live_master(tensor)
        return [] if master is None else [(local_values(master), local_values(tensor))]
