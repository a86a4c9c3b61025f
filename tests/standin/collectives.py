"""NCCL's behaviour, over gloo: it takes only the device's tensors, and holds the device's stream until it ends."""

import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.standin import counts
from tests.standin.runtime import NAME, stream
from tests.standin.tensors import map_tensors, on_device, tensors_in, to_host

_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}
_Key = torch._C.DispatchKey


def _collective(operator, *args, **keywords):
    """Sees every collective, whichever its device, and hands it to PyTorch's own kernel.

    It must do so by `redispatch`, which releases the GIL. `get_kernel(...).call_boxed` keeps the GIL while it waits for
    gloo's queue, and a gloo thread keeps that queue while it waits for the GIL to free a tensor: a deadlock.
    """
    name, tensors = operator.overloadpacket.__name__, tensors_in(args)
    names = [argument.name for argument in operator._schema.arguments]
    group = dist.ProcessGroup.unbox(args[names.index("process_group")])
    if not any(map(on_device, tensors)):
        if group.size() > 1 and name not in _POINT_TO_POINT:
            counts.host_rounds[f"{counts.caller()} {name}"] += 1
        return operator.redispatch(torch._C.DispatchKeySet(_Key.CPU), *args, **keywords)
    if not all(map(on_device, tensors)):
        raise RuntimeError(f"{name} got tensors on both the host and the device")
    is_nccl = torch.device("cpu") not in group._device_types
    if is_nccl and not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be contiguous")
    if name in _POINT_TO_POINT and not is_nccl:
        raise RuntimeError("gloo cannot send or receive a GPU's tensors")
    counts.launches[f"collective {name}"] += 1
    with stream:
        keys = torch._C.DispatchKeySet(_Key.PrivateUse1)
        result = operator.redispatch(keys, *map_tensors(to_host, args), **keywords)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    done = torch.futures.Future()
    done.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _over_gloo(backend):
    return f"{NAME}:gloo" if backend == "nccl" else backend and backend.replace("cuda:nccl", f"{NAME}:gloo")


def _with_default_backend(group):
    if isinstance(group, dist.ProcessGroup):
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return group


def _replace_nccl():
    start, new_group = dist.init_process_group, dist.new_group

    @functools.wraps(start)
    def start_over_gloo(backend=None, *args, device_id=None, **keywords):
        start(_over_gloo(backend or "cpu:gloo,cuda:nccl"), *args, **keywords)
        _with_default_backend(dist.group.WORLD)

    @functools.wraps(new_group)
    def new_group_over_gloo(ranks=None, timeout=None, backend=None, *args, **keywords):
        return _with_default_backend(new_group(ranks, timeout, _over_gloo(backend), *args, **keywords))

    for module in (dist, dist.distributed_c10d):
        module.init_process_group, module.new_group = start_over_gloo, new_group_over_gloo
    dist.Backend.backend_capability["gloo"].append(NAME)
    dist.Backend.default_device_backend_map[NAME] = "gloo"


def _never_find_unused_parameters():
    """DDP's search needs pinned memory, which the stand-in lacks. A parameter that is really unused is an error."""
    start = DistributedDataParallel.__init__

    @functools.wraps(start)
    def start_without_search(self, module, *args, **keywords):
        if any(map(on_device, module.parameters())):
            keywords.pop("find_unused_parameters", None)
        start(self, module, *args, **keywords)

    DistributedDataParallel.__init__ = start_without_search


def register():
    _replace_nccl()
    _never_find_unused_parameters()
    library = torch.library.Library("c10d", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d" and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "PrivateUse1"):
            library.impl(name, functools.partial(_collective, getattr(torch.ops.c10d, name).default), "BackendSelect")
    return library
