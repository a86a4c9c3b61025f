"""A Trainer's masters and moments, found with no knowledge of where an engine keeps them.

After each step, an engine copies what its optimizer updated into the model's weights. So a hook on the optimizer
can send any of its tensors along that way, a byte at a time: a byte is exact in half precision. The weights are then
gathered by the engine's own means. This ruins the model.
"""

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor

_SCALE = 1024  # keeps the weights small, so that the forward pass stays finite


def whole_weights(trainer):
    if not trainer.is_deepspeed_enabled:
        found = get_model_state_dict(trainer.model_wrapped, options=StateDictOptions(full_state_dict=True))
        return {name: value.cpu().clone() for name, value in found.items()}
    from deepspeed.module_inject.layers import GatherReplacedLayerParams
    from deepspeed.runtime.zero import GatheredParameters

    found = {}
    for path, layer in trainer.model.named_modules(remove_duplicate=False):
        own = dict(layer.named_parameters(path, recurse=False))
        with GatheredParameters(list(own.values())), GatherReplacedLayerParams(list(own.values()), layer):
            found |= {name: value.detach().cpu().clone() for name, value in own.items()}
    return found


def _local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


class _Sender:
    def __init__(self, optimizer):
        self.key, self.byte = None, 0
        self._kept = {}
        self._keep(optimizer)  # under ZeRO-3 the optimizer lists its tensors only during a step
        optimizer.register_step_pre_hook(self._keep)
        optimizer.register_step_post_hook(self._send)

    @staticmethod
    def _tensors(optimizer):
        return [tensor for group in optimizer.param_groups for tensor in group["params"]]

    def _keep(self, optimizer, *_):
        for tensor in self._tensors(optimizer):
            if tensor not in self._kept:
                held = {None: tensor, **optimizer.state.get(tensor, {})}
                alike = {key: value for key, value in held.items() if getattr(value, "shape", None) == tensor.shape}
                self._kept[tensor] = {key: _local(value).cpu().float().clone() for key, value in alike.items()}

    def _send(self, optimizer, *_):
        for tensor in self._tensors(optimizer):
            values = self._kept[tensor].get(self.key, torch.zeros(_local(tensor).shape))
            _local(tensor).copy_((values.view(torch.int32) >> 8 * self.byte & 255) / _SCALE)


def optimizer_tensors(trainer, row, keys):
    """For each key of the optimizer's state, and None for the masters: whole fp32 tensors by name."""
    optimizer = trainer.optimizer
    while "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    sender = _Sender(optimizer)
    batch = trainer._prepare_inputs({name: value[None] for name, value in row.items()})
    trainer.accelerator.sync_gradients = True
    if hasattr(optimizer, "train"):
        optimizer.train()
    found = {}
    for sender.key in keys:
        bits = {}
        for sender.byte in range(4):
            trainer.accelerator.backward(trainer.model_wrapped(**batch).loss * 0)
            trainer.optimizer.step()
            trainer.model_wrapped.zero_grad()
            for name, weight in whole_weights(trainer).items():
                bits[name] = bits.get(name, 0) | (weight.float() * _SCALE).int() << 8 * sender.byte
        found[sender.key] = {name: value.view(torch.float32) for name, value in bits.items()}
    return found
