"""Telling what a path holds, and opening it."""

from pathlib import Path

from mastercopy import manifest
from mastercopy.errors import CheckpointError
from mastercopy.hub import is_hub_name
from mastercopy.runfolder import RunFolder, locate
from mastercopy.sources import deepspeed
from mastercopy.sources.base import Source
from mastercopy.sources.glm2021 import MODEL_FILES, Glm2021Checkpoint
from mastercopy.sources.huggingface import CONFIG_FILES, HuggingFaceFiles, weight_files
from mastercopy.sources.native import NativeCheckpoint
from mastercopy.sources.pickles import read_pickle

OURS, GLM_2021, DEEPSPEED, HUGGING_FACE = "ours", "glm", "deepspeed", "huggingface"
_DEEPSPEED_TRACKER = "latest"


def identify(path: str, prefer_best: bool = False, prefer_masters: bool = False) -> tuple[str, str]:
    """The format, and the folder (or file, or model name) that holds the tensors.

    Transformers' Trainer leaves both rounded weights and DeepSpeed's files: `prefer_masters` takes the latter.
    """
    given = Path(path)
    if is_hub_name(path) or (given.is_file() and given.suffix in (".safetensors", ".bin")):
        return HUGGING_FACE, path
    folder = locate(path, prefer_best)
    if (folder / manifest.FILE_NAME).exists():
        return OURS, str(folder)
    tag = RunFolder(folder).tracked_tag(_DEEPSPEED_TRACKER) if (folder / _DEEPSPEED_TRACKER).is_file() else None
    if tag and (prefer_masters or not weight_files(str(folder))):
        folder /= tag
    if any(folder.glob(deepspeed.MODEL_FILES)):
        return GLM_2021 if _is_glm(folder) else DEEPSPEED, str(folder)
    # What is left of a checkpoint of ours has its tracker above it, or its other files beside the weights.
    lost_manifest = folder != given or any(folder.glob("optimizer*.safetensors")) or (folder / "rng.json").exists()
    if any((folder / name).exists() for name in CONFIG_FILES) or (not lost_manifest and weight_files(str(folder))):
        return HUGGING_FACE, str(folder)
    if lost_manifest or folder.name.isdecimal():
        return OURS, str(folder)
    inside = [run for run in sorted(folder.iterdir()) if RunFolder(run).tags() or run.name.startswith("checkpoint-")]
    hint = f"Did you mean {inside[0]}?" if inside else "Give a run's folder, or one of its tag folders."
    raise CheckpointError(f"{path} holds no checkpoint. {hint}")


def _is_glm(folder: Path) -> bool:
    files = sorted(folder.glob(MODEL_FILES))
    content = read_pickle(files[0]) if files else {}
    is_transformer = any("attention.query_key_value" in str(name) for name in content.get("module") or ())
    return bool(files) and ("global_steps" not in content or (is_transformer and "iteration" in content))


def open_identified(kind: str, where: str) -> Source:
    if kind == HUGGING_FACE:
        return HuggingFaceFiles(where)
    if kind == OURS:
        return NativeCheckpoint(Path(where))
    return Glm2021Checkpoint(Path(where)) if kind == GLM_2021 else deepspeed.DeepSpeedCheckpoint(Path(where))


def open_any(path: str, prefer_best: bool = False, prefer_masters: bool = False) -> Source:
    return open_identified(*identify(path, prefer_best, prefer_masters))
