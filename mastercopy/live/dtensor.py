"""Parameters that are DTensors, as under FSDP2."""

from typing import Any

from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES, best_known, master_of, note_written
from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a


def is_distributed(tensor: Tensor) -> bool:
    return is_a(tensor, "torch", "DTensor")


def _like(template: Any, value: Tensor) -> Any:
    from torch.distributed.tensor import distribute_tensor

    # Every rank has the whole value, so each cuts out its own part and nothing is sent.
    return distribute_tensor(value.to(template.device), template.device_mesh, template.placements, src_data_rank=None)


class DTensorStore(Store):
    is_collective = True

    def extract(self, tensor: Tensor, held: Any) -> Tensor:
        return held.detach().full_tensor() if is_distributed(held) else held.detach()

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor) -> None:
        held.detach().copy_(_like(held, value) if is_distributed(held) else value)

    def _read_untrained(self, tensor: Tensor) -> tuple[Tensor, bool]:
        whole = self.extract(tensor, tensor)
        return best_known(whole, master_of(tensor)) if whole.dtype in HALF_DTYPES else (whole, True)

    def _write_weight(self, tensor: Tensor, value: Tensor, keep_note: bool) -> None:
        self.insert(tensor, tensor, value)
        if keep_note:
            note_written(tensor, value)
