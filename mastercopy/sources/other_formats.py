"""Formats that we know of and do not read, so that a refusal can name them."""

from pathlib import Path
from typing import NamedTuple

from mastercopy.errors import Unsupported


class _Format(NamedTuple):
    name: str
    patterns: tuple[str, ...]  # of its files
    remedy: str


_TO_HUGGING_FACE = "Convert it to Hugging Face's format with the tools of its own project."
_SAVE_WEIGHTS = "Load it in its own program, and save the weights as safetensors."
# The first that matches is named: NeMo's folders hold Megatron's and Lightning's files too.
_FORMATS = (
    _Format("a NeMo checkpoint", ("*.nemo", "model_weights.ckpt", "context/io.json"), _TO_HUGGING_FACE),
    _Format("a Megatron-LM distributed checkpoint", ("common.pt", "iter_*/common.pt"), _TO_HUGGING_FACE),
    _Format(
        "a Megatron-LM checkpoint",
        ("model_optim_rng.pt", "mp_rank_*/model_*rng.pt", "iter_*/mp_rank_*", "iter_*/metadata.json"),
        _TO_HUGGING_FACE,
    ),
    _Format("the layer files of DeepSpeed's pipeline parallelism", ("layer_*model_states.pt",), _TO_HUGGING_FACE),
    _Format("a GGUF model", ("*.gguf",), "Give the model that it was converted from."),
    _Format(
        "an Orbax checkpoint",
        ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "*/_METADATA", "*/manifest.ocdbt"),
        _SAVE_WEIGHTS,
    ),
    _Format("a Flax checkpoint", ("*.msgpack",), _SAVE_WEIGHTS),
    _Format(
        "a TensorFlow or Keras checkpoint",
        ("*.data-?????-of-?????", "*.ckpt*.index", "saved_model.pb", "*.h5", "*.keras"),
        _SAVE_WEIGHTS,
    ),
    _Format("a PyTorch Lightning checkpoint", ("*.ckpt",), "Save its `state_dict` entry as safetensors."),
    _Format("an ONNX model", ("*.onnx",), "Give the model that it was converted from."),
    _Format("a checkpoint in Meta's Llama format", ("consolidated.*.pth",), _TO_HUGGING_FACE),
    _Format(
        "a PyTorch distributed checkpoint without common metadata",
        ("__*.metadata", "shard-*-model-*.safetensors"),
        "Save it with `use_collectives=True` and the default writer, or consolidate it.",
    ),
    _Format(
        "FSDP's files for each rank",
        ("pytorch_model_fsdp*_rank*.bin", "model_world_size_*_rank_*.pt"),
        "Save with SHARDED_STATE_DICT through torch.distributed.checkpoint, or with FULL_STATE_DICT.",
    ),
)


def refuse_if_known(path: Path) -> None:
    """Raise if a file or folder is in one of these formats."""
    for name, patterns, remedy in _FORMATS:
        if any(
            any(path.glob(pattern)) if path.is_dir() else path.is_file() and path.match(pattern) for pattern in patterns
        ):
            raise Unsupported(f"{path} holds {name}, which mastercopy does not read. {remedy}")
