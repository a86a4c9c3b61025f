"""Making PyTorch, the product and the libraries that it trains with take the stand-in for a CUDA device."""

import os
from unittest import mock

_libraries = []  # kernels stay registered for as long as these live


def product(device_module):
    from tests.standin.runtime import NAME

    device_module.GPU_TYPE = NAME


def triton(knobs):
    knobs.runtime.interpret = True


def triton_loss(module):
    from tests.standin import triton_interpreter

    module.launch = triton_interpreter.launch
    module.TILE |= {"ROWS": 64}  # the interpreter takes milliseconds for each program


def triton_layers(module):
    module.TILE_VALUES = 1 << 16


def triton_adam(module):
    from tests.standin import triton_interpreter

    module.addresses_of = triton_interpreter.addresses_of
    module.TILE_VALUES = 1 << 14


def pytorch(torch):
    from tests.standin import attention, autocast, collectives, cuda_names, kernels, tensors

    _libraries.extend(part.register() for part in (kernels, attention, autocast, collectives, cuda_names))
    tensors.allow_resizing()
    compile_for_gpu = torch.compile
    # Inductor writes no code for this device. The graphs are still traced, forward and backward.
    torch.compile = lambda *args, **keywords: compile_for_gpu(*args, **keywords | {"backend": "aot_eager"})
    os.environ["DS_ACCELERATOR"] = "cuda"
    os.environ["USE_HUB_KERNELS"] = "NO"  # Transformers would download compiled CUDA kernels


def fsdp2(module):
    """After a backward pass it asks `torch.accelerator` for a stream, where Dynamo needs PyTorch's own answer."""
    from tests.standin.runtime import FUNCTIONS

    with_our_stream = mock.patch("torch.accelerator.current_stream", FUNCTIONS["current_stream"])
    module.FSDPParamGroup.finalize_backward = with_our_stream(module.FSDPParamGroup.finalize_backward)


def deepspeed(module):
    """Its own CUDA accelerator runs, but for the device's name and for pinned memory."""
    from tests.standin.runtime import DEVICE, NAME
    from tests.standin.tensors import on_device

    accelerator, start = module.CUDA_Accelerator, module.CUDA_Accelerator.__init__

    def start_as_standin(self):
        start(self)
        self._name = NAME

    accelerator.__init__ = start_as_standin
    accelerator.device_name = lambda self, index=None: NAME if index is None else str(DEVICE)
    accelerator.current_device_name = lambda self: str(DEVICE)
    accelerator.device = lambda self, index=None: DEVICE
    accelerator.on_accelerator = lambda self, tensor: on_device(tensor)
    accelerator.range_push = accelerator.range_pop = lambda *_, **__: None
    accelerator._pin_fresh = lambda self, template, shape: template.new_empty(shape)
    accelerator.is_triton_supported = lambda self: False


def accelerate(state):
    from tests.standin.runtime import DEVICE

    choose_device = state.PartialState.set_device

    def choose_standin(self):
        choose_device(self)
        if self.device.type != "cpu":
            self.device = DEVICE

    state.PartialState.set_device = choose_standin


def accelerate_imports(module):
    import torch

    module.get_torch_accelerator_backend = lambda *_, **__: ("cuda", torch.cuda)
