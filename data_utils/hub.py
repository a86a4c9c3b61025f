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


def model_file(model: str, file: str) -> Path | None:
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
        cached = hub.try_to_load_from_cache(hub_name(model), file)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(hub_name(model), file))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's errors have no common base
        raise MastercopyError(
            f"{model} is not a folder here, and Hugging Face did not serve a model of that name "
            f"({type(error).__name__}). Check the path or the name."
        ) from error
