"""Files of a Hugging Face model, from a folder or from the hub. A hub name may end in `@revision`."""

from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

from mastercopy.errors import MastercopyError
from mastercopy.runtime import ranks

_SHORT_NAMES = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "roberta": "FacebookAI/roberta-base",
    "roberta-base": "FacebookAI/roberta-base",
    "roberta-large": "FacebookAI/roberta-large",
}


def hub_name(name: str) -> str:
    """Expand a short model name, such as `gpt2`, to its `owner/model` on the hub. Other names are unchanged."""
    return f"google-bert/{name}" if name.startswith("bert-") and "/" not in name else _SHORT_NAMES.get(name, name)


def is_hub_name(path: str) -> bool:
    """Return whether `path` names a model on the hub.

    Return False if `path` or its parent folder exists locally: a mistyped path must not be looked up online.
    """
    given = Path(path)
    looks_like_one = hub_name(path.partition("@")[0]).count("/") == 1 and not path.startswith(("/", ".", "~"))
    return looks_like_one and not given.exists() and not (len(given.parts) > 1 and given.parent.is_dir())


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Split `owner/model@revision`. A folder has no revision."""
    if Path(model).exists():
        return model, None
    name, _, revision = model.partition("@")
    return hub_name(name), revision or None


def at_revision(model: str, revision: str | None) -> str:
    """Return a hub model's name with `revision` in place of any that it has. A path is unchanged."""
    return f"{name_and_revision(model)[0]}@{revision}" if revision and is_hub_name(model) else model


def pinned(model: str) -> str:
    """Return a hub model's name as `owner/model@commit`, so that all its files come from one commit.

    The commit in the cache comes first: a job then neither waits for the network nor sees the model change.
    """
    if Path(model).exists():
        return model
    import huggingface_hub as hub

    name, revision = name_and_revision(model)

    def cached_commit() -> str | None:
        try:
            return hub.resolve_revision(name, revision=revision, local_files_only=True).resolved
        except (hub.errors.RevisionResolutionError, hub.errors.HFValidationError):
            return None

    for file in ("config.json", "adapter_config.json", "tokenizer.json", "vocab.txt"):
        if cached_commit() or _file_unless_absent(model, file):  # the client notes the commit of any answer
            break
    commit = cached_commit()
    return f"{name}@{commit}" if commit else model


def model_file(model: str, file: str, download: bool = True, revision: str | None = None) -> Path | None:
    """Return the local path of a model's file, or None if the model has no such file.

    `model` is a folder or a name on the hub. Without `download`, a hub file that is not cached counts as absent.
    """
    if Path(model).is_dir():
        return Path(model, file) if Path(model, file).is_file() else None
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    name, named_revision = name_and_revision(model)
    revision = revision or named_revision
    if ranks.rank():
        disable_progress_bars()
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if cached is not None or not download:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's errors have no common base
        raise MastercopyError(_error_message(error, model, file)) from error


def _file_unless_absent(model: str, file: str) -> Path | None:
    """As `model_file`, but take a mirror's plain 404 for the answer that the file is absent."""
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        return model_file(model, file)
    except MastercopyError as error:
        cause, status = _cause_and_status(error.__cause__ or error)
        if status == HTTPStatus.NOT_FOUND and not isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError):
            return None
        raise


def optional_files(model: str, files: Iterable[str]) -> dict[str, Path]:
    """Return the local paths of those `files` that the model has.

    Offline, with the hub down, or without the token of a cached model, a file that is not cached counts as absent.
    """
    found = {}
    is_reachable = True
    for file in files:
        try:
            path = _file_unless_absent(model, file) if is_reachable else model_file(model, file, download=False)
        except MastercopyError as error:
            cause, status = _cause_and_status(error.__cause__ or error)
            is_refusal = status and status < HTTPStatus.TOO_MANY_REQUESTS
            is_refusal = is_refusal and not model_file(model, "config.json", download=False)
            if is_refusal or getattr(cause, "filename", None):  # the second is an error in writing the cache
                raise
            is_reachable = False
            continue
        if path:
            found[file] = path
    return found


def optional_file(model: str, file: str) -> Path | None:
    return optional_files(model, [file]).get(file)


def _cause_and_status(error: BaseException) -> tuple[BaseException, int | None]:
    """Return the real error and its HTTP status. The hub client wraps network failures in a cache-miss error."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    return cause, getattr(getattr(cause, "response", None), "status_code", None)


def _error_message(error: Exception, model: str, file: str) -> str:
    """Explain why the hub did not serve a file, and what to do about it."""
    from huggingface_hub import constants, errors

    cause, status = _cause_and_status(error)
    named, model = model, model.partition("@")[0]
    uncached = f"{model} is not a folder here, its {file} is not in the cache, and"
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{model} is gated on Hugging Face. Accept its terms at {constants.ENDPOINT}/{hub_name(model)}, "
            "and log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{named} has no such revision on Hugging Face. Check the revision."
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status == HTTPStatus.NOT_FOUND:
        return (
            f"{named} is not a folder here, and is absent from Hugging Face. Check the path or the name. "
            "For a private model, log in with `hf auth login` or set HF_TOKEN."
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{uncached} Hugging Face has rate-limited this machine. Try later, or set HF_TOKEN to raise the limit."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{uncached} Hugging Face denied access (HTTP {status}). Check HF_TOKEN, and the name."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{uncached} offline mode is on. Unset HF_HUB_OFFLINE, or give a folder that holds the model."
    if isinstance(cause, OSError) and cause.filename:
        where = cause.filename
        return f"{file} of {model} cannot be cached in {where}: {cause.strerror}. Set HF_HOME to another folder."
    reason = f"HTTP {status}" if status else type(cause).__name__
    return (
        f"{uncached} {constants.ENDPOINT} is unreachable ({reason}). "
        "If this machine is offline, give a folder that holds the model. Else check the proxy and HF_ENDPOINT."
    )
