"""A Transformers model or PEFT adapter that was rescued with its configuration, in its own format again."""

import re
from pathlib import Path

import torch

from mastercopy.errors import CheckpointError
from mastercopy.exports.tensors import dtype_name, write_json, write_tensors
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import parse_json

# In a live PEFT model each adapter's tensors carry its name, and a head that is saved whole has two copies.
_ADAPTER_NAME = re.compile(
    r"(?<=\.lora_[AB])\.[^.]+(?=\.)|(?<=\.lora_embedding_[AB])\.[^.]+|(?<=\.lora_magnitude_vector)\..+|\.modules_to_save\.[^.]+"
)


def write_with_own_config(source: Source, folder: Path, dtype: torch.dtype) -> None:
    if adapter := source.attachment("adapter_config.json"):
        trained = [name for name in source.tensors if name not in source.frozen | source.buffers]
        names = {_ADAPTER_NAME.sub("", name): name for name in trained}
        settings = parse_json(adapter, f"the adapter_config.json of {source.location}")
        if settings.get("peft_type") != "LORA" or len(names) < len(trained):
            raise CheckpointError(f"{source.location} is not a single LoRA adapter. Use --format safetensors.")
        write_tensors(source, names, folder, "adapter_model")
        write_json(folder / "adapter_config.json", settings)
    elif config := source.attachment("config.json"):
        write_tensors(source, {name: name for name in source.tensors}, folder)
        described = {
            key: value
            for key, value in parse_json(config, f"the config.json of {source.location}").items()
            if key != "torch_dtype"
        }
        write_json(folder / "config.json", described | {"dtype": dtype_name(dtype)})
    else:
        raise CheckpointError(
            f"{source.location} does not say which Transformers model it is. Use --format safetensors."
        )
