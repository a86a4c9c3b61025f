"""A stand-in for a CUDA device and NCCL, so that the GPU path runs on a machine that has neither.

    python -m tests.standin pretrain_gpt2.py FLAGS

docs/architecture.md says what it catches, what it counts and what it cannot show.
"""

import importlib.util
import sys
from pathlib import Path

STARTUP = Path(__file__).resolve().with_name("startup")  # on PYTHONPATH, it gives every process the stand-in


def install():
    """Give this process the stand-in, as soon as it imports PyTorch. It is safe to call again."""
    if _ImportWatcher not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher())
        for name in _ADAPTERS:
            if name in sys.modules:
                _adapt(name)


def is_installed():
    return _ImportWatcher in map(type, sys.meta_path)


# For each module, the function of `tests.standin.adapters` that is run once it has been imported.
_ADAPTERS = {
    "torch": "pytorch",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "fsdp2",
    "mastercopy.runtime.device": "product",
    "triton.knobs": "triton",
    "ops.triton_loss": "triton_loss",
    "ops.triton_layers": "triton_layers",
    "ops.triton_adam": "triton_adam",
    "mastercopy.trainer.ops.triton_loss": "triton_loss",
    "mastercopy.trainer.ops.triton_adam": "triton_adam",
    "deepspeed.accelerator.cuda_accelerator": "deepspeed",
    "accelerate.utils.imports": "accelerate_imports",
    "accelerate.state": "accelerate",
}


def _adapt(name):
    adapters = importlib.import_module("tests.standin.adapters")
    getattr(adapters, _ADAPTERS[name])(sys.modules[name])


class _ImportWatcher:
    """Launchers and `--help` never import PyTorch, and should not wait for it."""

    def __init__(self):
        self._finding = set()

    def find_spec(self, name, path=None, target=None):
        if name not in _ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                _adapt(name)

            spec.loader.exec_module = execute_and_adapt
        return spec
