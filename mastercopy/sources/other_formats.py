"""Checkpoint formats that we recognise but do not read, so that the error can name them."""

from pathlib import Path

from mastercopy.errors import Unsupported

_TO_HUGGING_FACE = "Convert it to Hugging Face's format with the tools of its own project."
_SAVE_WEIGHTS = "Load it in its own program, and save the weights as safetensors."
# (name, file patterns, remedy). The first match wins: NeMo's folders hold Megatron's and Lightning's files too.
_FORMATS = (
    ("a NeMo checkpoint", ("*.nemo", "model_weights.ckpt", "context/io.json"), _TO_HUGGING_FACE),
    ("a Megatron-LM distributed checkpoint", ("common.pt", "iter_*/common.pt"), _TO_HUGGING_FACE),
    (
        "a Megatron-LM checkpoint",
        ("model_optim_rng.pt", "mp_rank_*/model_*rng.pt", "iter_*/mp_rank_*", "iter_*/metadata.json"),
        _TO_HUGGING_FACE,
    ),
    ("the layer files of DeepSpeed's pipeline parallelism", ("layer_*model_states.pt",), _TO_HUGGING_FACE),
    ("a GGUF model", ("*.gguf",), "Give the model that it was converted from."),
    (
        "an Orbax checkpoint",
        ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "*/_METADATA", "*/manifest.ocdbt"),
        _SAVE_WEIGHTS,
    ),
    ("a Flax checkpoint", ("*.msgpack",), _SAVE_WEIGHTS),
    (
        "a TensorFlow or Keras checkpoint",
        ("*.data-?????-of-?????", "*.ckpt*.index", "saved_model.pb", "*.h5", "*.keras"),
        _SAVE_WEIGHTS,
    ),
    ("a PyTorch Lightning checkpoint", ("*.ckpt",), "Save its `state_dict` entry as safetensors."),
    ("an ONNX model", ("*.onnx",), "Give the model that it was converted from."),
    ("a checkpoint in Meta's Llama format", ("consolidated.*.pth",), _TO_HUGGING_FACE),
    (
        "a PyTorch distributed checkpoint without common metadata",
        ("__*.metadata", "shard-*-model-*.safetensors"),
        "Save it with `use_collectives=True` and the default writer, or consolidate it.",
    ),
    (
        "FSDP's files for each rank",
        ("pytorch_model_fsdp*_rank*.bin", "model_world_size_*_rank_*.pt"),
        "Save with SHARDED_STATE_DICT through torch.distributed.checkpoint, or with FULL_STATE_DICT.",
    ),
)


def refuse_if_known(path: Path) -> None:
    """Raise `Unsupported`, naming the format, if a file or folder is in one that we do not read."""
    for name, patterns, remedy in _FORMATS:
        in_folder = path.is_dir() and any(any(path.glob(pattern)) for pattern in patterns)
        if in_folder or (path.is_file() and any(map(path.match, patterns))):
            raise Unsupported(f"{path} holds {name}, which mastercopy does not read. {remedy}")
