"""The start of a `--deterministic` run: keeping the conditions under which its bits repeat, and stating them."""

from importlib import metadata
from typing import Any

import torch

import mastercopy
import mpu
from arguments import Settings
from engines.microbatch import Division, global_batch_size
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import device, ranks


def prepare(args: Settings, continued: RunRecord) -> dict[str, Any] | None:
    """Take a continued run's number of threads, and log the promise. Every rank must call this.

    Return the hardware for the run's checkpoints to record, or None if the run makes no such promise.
    """
    if not args.is_rank_invariant:
        return None
    threads = (continued.hardware or {}).get("threads")
    if threads and not device.has_gpu():
        torch.set_num_threads(threads)  # a CPU's sums depend on it, and torchrun changes it with the ranks
    hardware, *others = ranks.distinct(_hardware())
    samples = global_batch_size(args)
    flags = f"--global-batch-size {samples} --batch-size {args.batch_size}"
    flags += f" --model-parallel-size {args.model_parallel_size}" if args.model_parallel_size > 1 else ""
    if others:
        ranks.warn(f"the ranks differ, so the bits depend on their number: {_name(hardware)}; {_name(others[0])}.")
    else:
        ranks.log(f"Deterministic: {flags} gives these bits on any number of ranks, on {_name(hardware)}.")
    _warn_of_changes(args, continued, hardware)
    microbatches = Division.of_step(args, samples).microbatches
    if microbatches < (replicas := mpu.get_data_parallel_world_size()):
        problem = f"a step has {microbatches} microbatch(es) for {replicas} data-parallel ranks, so some ranks idle"
        smaller = f"--batch-size {samples // replicas} or " if samples >= replicas else ""
        ranks.log(f"Notice: {problem}. A new run with {smaller}a larger global batch would use them.")
    return hardware


def _hardware() -> dict[str, Any]:
    if device.has_gpu():
        return {"device": device.device_name()}
    return {"device": device.processor_name(), "threads": torch.get_num_threads()}


def _name(hardware: dict[str, Any]) -> str:
    return hardware["device"] + (f" with OMP_NUM_THREADS={hardware['threads']}" if "threads" in hardware else "")


def _warn_of_changes(args: Settings, continued: RunRecord, hardware: dict[str, Any]) -> None:
    """Warn if the run continues under conditions that give other bits than it would have had unbroken."""
    if not continued.hardware:
        return
    conditions = {
        "the device": (continued.hardware["device"], hardware["device"]),
        "mastercopy": ((continued.versions or {}).get("mastercopy"), mastercopy.__version__),
        "PyTorch": ((continued.versions or {}).get("torch"), metadata.version("torch")),
        "--batch-size": (continued.flags["batch_size"], args.batch_size),
        "--model-parallel-size": (continued.flags["model_parallel_size"], args.model_parallel_size),
    }
    if changes := [f"{name} was {before} and is {now}" for name, (before, now) in conditions.items() if before != now]:
        ranks.warn(f"the bits may now differ from an unbroken run's: {'; '.join(changes)}.")
