"""The model-parallel and data-parallel process groups, and FSDP's mesh.

Consecutive ranks form a model-parallel group. Until the groups are created, each rank holds the whole model.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp16 import replicas
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device

_groups: dict[str, Any] = {}


def initialize_model_parallel(model_parallel_size_: int) -> None:
    """Create the groups for a model that is split over this many ranks. Every rank must call this."""
    size = model_parallel_size_
    world = dist.get_world_size()
    if world % size:
        problem = f"--model-parallel-size {size} does not divide the number of processes, {world}"
        raise MastercopyError(f"{problem}. Launch a multiple of {size}.")
    _groups.update(_new_groups(dist.group.WORLD, size))
    replicas.set_group(_groups["model"] if size > 1 else None)


@cache  # an NCCL group never frees its GPU memory, so groups are reused
def _new_groups(world: Any, size: int) -> dict[str, Any]:
    timeout = ranks.timeout()
    data = world
    if size > 1:
        members = [list(range(first, world.size(), size)) for first in range(size)]
        data, _ = dist.new_subgroups_by_enumeration(members, timeout=timeout)
    model, _ = dist.new_subgroups(size, timeout=timeout)
    return {"data": data, "model": model}


def sharding_mesh(shard_size: int | None) -> Any:
    """Return FSDP's mesh, in which `shard_size` consecutive ranks, or else all, share one copy of the model.

    Every rank must call this.
    """
    if not dist.is_initialized():
        raise MastercopyError("--fsdp needs a process group. Call initialize_distributed first.")
    return _new_mesh(dist.group.WORLD, shard_size or dist.get_world_size())


@cache
def _new_mesh(world: Any, size: int) -> Any:
    kind = current_device().type
    if size == world.size():
        return DeviceMesh.from_group(world, kind, mesh_dim_names=("shard",))
    grid = torch.arange(world.size()).view(-1, size)
    groups = [dist.new_subgroups_by_enumeration(each.tolist(), timeout=ranks.timeout())[0] for each in (grid.T, grid)]
    return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("replicate", "shard"))


def model_parallel_is_initialized() -> bool:
    return bool(_groups)


def destroy_model_parallel() -> None:
    """Forget the groups, without destroying them in `torch.distributed`."""
    forget_groups()
    _new_groups.cache_clear()
    _new_mesh.cache_clear()


def forget_groups() -> None:
    """Stop using the groups, and keep them for the next `initialize_model_parallel`."""
    _groups.clear()
    replicas.set_group(None)


def get_model_parallel_group() -> Any:
    return _groups.get("model")


def get_model_parallel_rank() -> int:
    return dist.get_rank(_groups["model"]) if _groups else 0


def get_model_parallel_world_size() -> int:
    return dist.get_world_size(_groups["model"]) if _groups else 1


def get_model_parallel_src_rank() -> int:
    """Return the global rank of the first member of this rank's model-parallel group."""
    return (dist.get_rank() if dist.is_initialized() else 0) - get_model_parallel_rank()


def get_data_parallel_group() -> Any:
    return _groups.get("data")


def get_data_parallel_rank() -> int:
    return dist.get_rank(_groups.get("data")) if ranks.world_size() > 1 else 0


def get_data_parallel_world_size() -> int:
    return dist.get_world_size(_groups.get("data")) if ranks.world_size() > 1 else 1
