"""The device that this process computes on. No other module names CUDA or asks PyTorch about it.

Elsewhere, a tensor is on a GPU if it is `not tensor.is_cpu`.
"""

import os
import platform
import resource
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from mastercopy.errors import MastercopyError
from mastercopy.runtime import ranks

GPU_TYPE = "cuda"
_USE_THE_CPU = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'


def _runtime() -> Any:
    return torch.get_device_module(GPU_TYPE)


def has_gpu() -> bool:
    return _runtime().is_available()


def gpu_count() -> int:
    """Return how many GPUs this process sees. This does not start CUDA, so the process can still fork."""
    return _runtime().device_count()


def gpus_are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides all GPUs. Slurm sets it to NoDevFiles for that."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed is not None and listed.strip() in ("", "-1", "NoDevFiles")


def unusable_gpu_error() -> MastercopyError:
    """Build the error that explains why PyTorch cannot use this machine's GPU, and what to do."""
    problem = "this machine has an NVIDIA GPU, which PyTorch cannot use"
    if torch.version.cuda is None:
        remedy = f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        return MastercopyError(f"{problem}: {remedy}. {_USE_THE_CPU}")
    cause = "CUDA does not start"
    try:
        _runtime().init()
    except RuntimeError as error:
        cause = str(error).splitlines()[0].split(". ")[0].rstrip(".")
    remedy = (
        f"Install a driver for CUDA {torch.version.cuda}, which this torch needs, or a build of torch for "
        "the CUDA version that nvidia-smi shows (cu126 runs on drivers from 525)"
    )
    if "driver" not in cause and (listed := os.environ.get("CUDA_VISIBLE_DEVICES")):
        remedy = f"Check that nvidia-smi lists the GPUs of CUDA_VISIBLE_DEVICES={listed}"
    return MastercopyError(f"{problem}: {cause}. {remedy}. {_USE_THE_CPU}")


def select_gpu(index: int) -> None:
    """Select a GPU, and launch one kernel to check that this build of PyTorch supports it."""
    _runtime().set_device(index)
    try:
        torch.ones(1, device=current_device())
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        capability = _runtime().get_device_capability()
        build = "the build for CUDA 12.6 (cu126)" if capability < (7, 5) else "a build for a later CUDA"
        raise MastercopyError(
            f"torch {torch.__version__} has no kernels for this {device_name()}, of compute capability "
            f"{capability[0]}.{capability[1]}. Install {build}. {_USE_THE_CPU}"
        ) from error


def current_device() -> torch.device:
    """Return the selected GPU, or the CPU if there is none."""
    return torch.device(GPU_TYPE, _runtime().current_device()) if has_gpu() else torch.device("cpu")


def device_name() -> str:
    return _runtime().get_device_name() if has_gpu() else f"{platform.machine()} CPU"


def processor_name() -> str:
    """Name the CPU, and the instruction set that PyTorch's kernels use on it."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return f"{features.get('cpu_name') or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def gpu_identity() -> str:
    """Identify the selected GPU by UUID and host. Indices cannot be compared, since Slurm renumbers GPUs."""
    return f"GPU {_runtime().get_device_properties().uuid} on {socket.gethostname()}"


def visible_gpus() -> list[str]:
    """Return the ids of the GPUs that this process sees, in the form that `env_for_gpus` takes."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[: gpu_count()] if listed else [str(index) for index in range(gpu_count())]


def env_for_gpus(gpus: list[str]) -> dict[str, str]:
    """Return the environment variables that make a child process see only `gpus`."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def current_stream() -> Any:
    return torch.get_device_module(current_device()).current_stream()


def synchronize() -> None:
    """Wait for all the work that is queued on the GPU, on any stream."""
    if _runtime().is_initialized():
        _runtime().synchronize()


def synchronize_devices_of(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the GPUs that hold `tensors`. A library user's model may not be on the selected GPU."""
    for each in {tensor.device for tensor in tensors}:
        if each.type == GPU_TYPE:
            _runtime().synchronize(each)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a CPU tensor's memory if there is a GPU, so that copies to the GPU can be asynchronous."""
    return tensor.pin_memory() if has_gpu() else tensor


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to a device, without waiting for the work that is queued there."""
    if tensor.is_cpu and device.type != "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on the host. From a GPU it is pinned, and is complete only after `synchronize_devices_of`."""
    return tensor.to("cpu", non_blocking=True, copy=True)  # PyTorch pins the result of such a copy from a GPU


def like_this_thread(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` for another thread, which would otherwise not inherit the selected GPU or inference mode."""
    index = _runtime().current_device() if _runtime().is_initialized() else None
    is_inference = torch.is_inference_mode_enabled()

    def run(*args: Any) -> None:
        with nullcontext() if index is None else _runtime().device(index), torch.inference_mode(is_inference):
            function(*args)

    return run


def sum_on_device(values: torch.Tensor) -> torch.Tensor:
    """All-reduce `values` in place, summing over all ranks. On a GPU this does not block the host."""
    if ranks.world_size() > 1:
        dist.all_reduce(values)
    return values


def peak_memory() -> int:
    """Return this process's peak memory in bytes: allocated GPU memory, or resident memory without a GPU."""
    if has_gpu():
        return _runtime().max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def device_generator() -> torch.Generator:
    """Return the generator that random operations on the current device draw from."""
    if not has_gpu():
        return torch.default_generator
    index = _runtime().current_device()  # this starts CUDA, which has no generators until then
    return _runtime().default_generators[index]


def supports_bf16() -> bool:
    """Return whether the device supports bf16 arithmetic, as a CPU and an Ampere or later GPU do."""
    return not has_gpu() or _runtime().get_device_capability() >= (8, 0)


def is_ampere_or_later() -> bool:
    """Return whether there is an Ampere or later GPU, as TF32 and Triton require."""
    return has_gpu() and supports_bf16()


def has_flash_attention() -> bool:
    """Return whether FlashAttention is available. Like bf16, it needs an Ampere GPU or a later one."""
    return is_ampere_or_later() and torch.backends.cuda.is_flash_attention_available()


def allow_tf32(allowed: bool) -> None:
    """Allow or forbid TF32, which rounds the inputs of fp32 matmuls to 10 bits of mantissa."""
    torch.backends.cuda.matmul.allow_tf32 = allowed


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep `scaled_dot_product_attention` from choosing cuDNN inside the block."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def make_deterministic() -> None:
    """Make every kernel and collective sum in a fixed order. Call this before any of them runs."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    # Deterministic mode fills new tensors with NaN as a debugging aid, which costs a kernel launch per tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def keeping_settings() -> Iterator[None]:
    """After the block, restore PyTorch's determinism and TF32 settings, the selected GPU and the GPUs' RNG states."""
    matmul: Any = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    is_on, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    filling: Any = torch.utils.deterministic
    with ExitStack() as undo:
        undo.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
        undo.callback(torch.use_deterministic_algorithms, is_on, warn_only=only_warns)
        if has_gpu():
            undo.callback(_runtime().set_device, _runtime().current_device())
            for generator in _runtime().default_generators:
                undo.callback(generator.set_state, generator.get_state())
        try:
            yield
        finally:
            if matmul.fp32_precision != precision:
                allow_tf32(False)
                matmul.fp32_precision = precision


def release_cached_memory() -> None:
    """Give the GPU memory that no tensor uses back to the driver."""
    if _runtime().is_initialized():
        _runtime().empty_cache()
