"""Files of a Hugging Face model, from a folder or from the hub."""

from pathlib import Path

from mastercopy import ranks
from mastercopy.errors import MastercopyError

_SHORT_NAMES = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "roberta": "FacebookAI/roberta-base",
    "roberta-base": "FacebookAI/roberta-base",
    "roberta-large": "FacebookAI/roberta-large",
}


def hub_name(name: str) -> str:
    return _SHORT_NAMES.get(name, f"google-bert/{name}" if name.startswith("bert-") and "/" not in name else name)


def is_hub_name(path: str) -> bool:
    """`owner/model`, unless that or its first part is on this disk: a mistyped path must not be looked up."""
    given = Path(path)
    looks_like_one = hub_name(path).count("/") == 1 and not path.startswith(("/", ".", "~"))
    return looks_like_one and not given.exists() and not (len(given.parts) > 1 and given.parent.is_dir())


def model_file(model: str, file: str, download: bool = True, revision: str | None = None) -> Path | None:
    """The file's local path, or None if the model has no such file."""
    if Path(model).is_dir():
        return Path(model, file) if Path(model, file).is_file() else None
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    if ranks.rank():
        disable_progress_bars()
    try:
        # The cached copy comes first: a job should neither wait for the network nor change under way.
        cached = hub.try_to_load_from_cache(hub_name(model), file, revision=revision)
        if cached is not None or not download:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(hub_name(model), file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's errors have no common base
        raise MastercopyError(
            f"{model} is not a folder here, and Hugging Face did not serve a model of that name "
            f"({type(error).__name__}). Check the path or the name."
        ) from error
