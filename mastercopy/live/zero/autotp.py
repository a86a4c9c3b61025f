"""DeepSpeed's automatic tensor parallelism (AutoTP), read from the shard maps it keeps for universal checkpoints."""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mastercopy.errors import Unsupported


class AutoTpSplit:
    """The `Sharding` of a parameter that AutoTP split, as described by its `ParamAffineMap`."""

    def __init__(self, shards: Any, group: Any) -> None:
        self._map = shards
        self.group = group

    def whole_shape(self, shard_shape: tuple[int, ...]) -> tuple[int, ...]:
        described = self._map.shard_shapes[dist.get_rank(self.group)]
        if shard_shape != described:
            raise Unsupported(f"AutoTP describes a shard of shape {list(described)}, and it has {list(shard_shape)}.")
        return self._map.logical_shape

    def own_shard(self, whole: Tensor) -> Tensor:
        return self._map.extract(whole, dist.get_rank(self.group))

    def gather(self, shard: Tensor) -> Tensor:
        sizes = {rank: math.prod(shape) for rank, shape in self._map.shard_shapes.items()}
        padded = shard.new_zeros(max(sizes.values()))
        padded[: shard.numel()] = shard.flatten()
        everyone = padded.new_empty(len(sizes), len(padded))
        dist.all_gather(list(everyone), padded, group=self.group)
        return self._map.rebuild({rank: everyone[rank, :size].clone() for rank, size in sizes.items()})


def autotp_split(name: str, tensor: Any) -> AutoTpSplit | None:
    """Return how AutoTP split a tensor, or None if it is whole. Raise `Unsupported` if the shards cannot be joined."""
    if not getattr(tensor, "ds_is_replaced_module", False):
        return None
    layer = tensor.gather_params.__self__
    description = getattr(tensor, "ds_autotp_universal_checkpoint_meta", {}).get("conversion", {})
    if layer.tp_world_size == 1 or description.get("replicated"):
        return None
    if "affine_map" in description:
        from deepspeed.checkpoint.affine import ParamAffineMap

        shards = ParamAffineMap.from_dict(description["affine_map"])
        # A shard that is scaled, or that several ranks train separately, has no single master.
        pieces = [piece for of_rank in shards.pieces_by_rank.values() for piece in of_rank]
        if all(piece.scale == 1 and len(piece.locations) == 1 for piece in pieces):
            return AutoTpSplit(shards, layer.mp_group)
    raise Unsupported(f"how AutoTP's {type(layer).__name__} splits {name} is not supported. Turn off tensor_parallel.")
