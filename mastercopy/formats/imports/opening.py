"""Identifying the checkpoint format at a path, and opening it."""

from pathlib import Path

from mastercopy.checkpoint.opening import download_folder, open_native
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported, url_scheme
from mastercopy.formats.imports import deepspeed
from mastercopy.formats.imports.dcp import DistributedCheckpoint, holds_dcp
from mastercopy.formats.imports.glm2021 import Glm2021Checkpoint, holds_glm
from mastercopy.formats.imports.huggingface import CONFIG_FILES, HuggingFaceFiles, holds_weights, model_folder
from mastercopy.runs.bucket import RemoteRun
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.locating import locate, locate_remote
from mastercopy.runs.store import TRACKER
from mastercopy.runs.tags import BEST, CHECKPOINT_FILES, TAG_NAME
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import is_hub_name
from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.location import Listed, Url, as_location

OURS, GLM_2021, DEEPSPEED, DCP, HUGGING_FACE = "ours", "glm", "deepspeed", "dcp", "huggingface"
_DEEPSPEED_TRACKERS = ("latest", "latest_universal")
_CHECKPOINT_PREFIXES = ("checkpoint-", "step-", "step_", "global_step")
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


def identify(path: str, prefer_best: bool = False, prefer_masters: bool = False) -> tuple[str, str]:
    """Return the format at `path`, and the folder (or file, or model name) that holds the tensors.

    A Trainer's folder may hold both rounded weights and DeepSpeed's or FSDP's files. `prefer_masters` picks the latter.
    Pass a URL through `downloaded_unless_ours` first.
    """
    given = as_location(path)
    if isinstance(given, Url):
        return OURS, str(locate_remote(given, prefer_best) or given)
    path = str(given) if url_scheme(path) else path
    if is_hub_name(path) or (given.is_file() and given.suffix in (".safetensors", ".bin")):
        return HUGGING_FACE, path
    try:
        folder = locate(path, prefer_best)
    except CheckpointError:
        refuse_if_known(given)  # `locate` may have failed on Megatron-LM's tracker file, which is named like ours
        raise
    if (folder / manifest.FILE_NAME).exists():
        return OURS, str(folder)
    has_weights = holds_weights(model_folder(folder))
    if prefer_masters or not has_weights:
        folder = _deepspeed_tag(folder)
    if any(folder.glob(deepspeed.FILES)) or (folder / deepspeed.UNIVERSAL_FOLDER / "optimizer_state.pt").exists():
        return GLM_2021 if holds_glm(folder) else DEEPSPEED, str(folder)
    if not has_weights:
        refuse_if_known(folder)
    if holds_dcp(folder) and (prefer_masters or not has_weights):
        return DCP, str(folder)
    # A mastercopy checkpoint that lost its manifest is recognised by its run's tracker file, or by its other files.
    lost_manifest = folder != given or any(folder.glob("optimizer*.safetensors")) or (folder / "rng.json").exists()
    if any((model_folder(folder) / name).exists() for name in CONFIG_FILES) or (has_weights and not lost_manifest):
        return HUGGING_FACE, str(folder)
    if lost_manifest or folder.name.isdecimal():
        return OURS, str(folder)
    for numbered in (each for each in folder.iterdir() if TAG_NAME.fullmatch(each.name)):
        refuse_if_known(numbered)
    children = sorted(folder.iterdir())
    inside = [run for run in children if RunFolder(run).tags() or run.name.startswith(_CHECKPOINT_PREFIXES)]
    hint = f"Did you mean {inside[0]}?" if inside else "Give a run's folder, or one of its tag folders."
    raise CheckpointError(f"{path} holds no checkpoint. {hint}")


def _deepspeed_tag(folder: Path) -> Path:
    """Return the subfolder named in DeepSpeed's `latest` or `latest_universal` file, or `folder` if it has neither."""
    problems = []
    for tracker in _DEEPSPEED_TRACKERS:
        try:
            if (folder / tracker).is_file() and (tag := RunFolder(folder).tracked_tag(tracker)):
                return folder / tag
        except CheckpointError as error:  # `latest` often names a checkpoint that was deleted after conversion
            problems.append(str(error))
    if problems:
        raise DamagedCheckpoint(problems[0])
    return folder


def downloaded_unless_ours(path: str, prefer_best: bool = False) -> str:
    """Return a downloaded copy if `path` is another program's checkpoint URL, else `path`. All ranks must call this."""
    url = as_location(path)
    if not isinstance(url, Url):
        return str(url) if url_scheme(path) else path
    listed = ranks.run_on_rank_0(lambda: None if locate_remote(url, prefer_best) else _other_format(url, prefer_best))
    return path if listed is None else download_folder(url, {name: Listed(*each) for name, each in listed.items()})


def _other_format(url: Url, prefer_best: bool) -> dict[str, Listed] | None:
    """List the files to download for the current checkpoint at `url`. Return None for a mastercopy checkpoint."""
    listed = objects.contents(url)
    if not listed:
        raise CheckpointError(f"{url} does not exist, or is not a folder. Give the folder of the checkpoint.")
    if objects.UNFINISHED in listed:
        raise CheckpointError(f"{url} holds no checkpoint: its upload has not finished.")
    if "rng.json" in listed or (TAG_NAME.fullmatch(url.name) and all(map(objects.OWN_FILE.fullmatch, listed))):
        return None
    run = RemoteRun(url)
    tracked = {run.read_tracker(name) for name in (TRACKER, *_DEEPSPEED_TRACKERS)} - {None}
    folders = sorted({name.partition("/")[0] for name in listed if "/" in name})
    # A Trainer or DeepSpeed may keep a checkpoint's files in these subfolders.
    near_top = [name for name in listed if "/" not in name or name.startswith(("pytorch_model", "zero/"))]
    if not tracked and not any(name.endswith((*CHECKPOINT_FILES, ".metadata")) for name in near_top):
        hint = f"Did you mean {url / folders[0]}?" if folders else "Give a run's folder, or one of its tag folders."
        raise CheckpointError(f"{url} holds no checkpoint. {hint}")
    others = {name for name in folders if TAG_NAME.fullmatch(name) or name.startswith(_CHECKPOINT_PREFIXES)}
    others -= tracked | ({BEST} if prefer_best else set())
    return {name: each for name, each in listed.items() if name.partition("/")[0] not in others}


def open_identified(kind: str, where: str, needs_optimizer: bool = True) -> Source:
    """Open a checkpoint from the format and location that `identify` returned."""
    if kind == OURS:
        return open_native(as_location(where), needs_optimizer)
    folder = Path(where)
    if kind == HUGGING_FACE:
        return HuggingFaceFiles(where if model_folder(folder) == folder else str(model_folder(folder)))
    if kind == DEEPSPEED:
        is_universal = (folder / deepspeed.UNIVERSAL_FOLDER).is_dir()
        return deepspeed.UniversalCheckpoint(folder) if is_universal else deepspeed.DeepSpeedCheckpoint(folder)
    if kind == DCP:
        return DistributedCheckpoint(folder)
    return Glm2021Checkpoint(folder)


def open_any(
    path: str, prefer_best: bool = False, prefer_masters: bool = False, needs_optimizer: bool = True
) -> Source:
    path = downloaded_unless_ours(path, prefer_best)
    return open_identified(*identify(path, prefer_best, prefer_masters), needs_optimizer)


def refuse_if_known(path: Path) -> None:
    """Raise `Unsupported`, naming the format, if `path` is in a known format that mastercopy cannot read."""
    for name, patterns, remedy in _FORMATS:
        in_folder = path.is_dir() and any(any(path.glob(pattern)) for pattern in patterns)
        if in_folder or (path.is_file() and any(map(path.match, patterns))):
            raise Unsupported(f"{path} holds {name}, which mastercopy does not read. {remedy}")
