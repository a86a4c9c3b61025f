"""Calling Transformers: without its messages, without the network, and never with a folder's own code."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.runtime.hub import name_and_revision

# Settings that name code, a kernel to download, or a path on the machine that wrote them.
_POINTERS = ("auto_map", "custom_pipelines", "is_local", "local_files_only", "transformers_weights")
_POINTER_ENDINGS = ("_implementation", "_implementation_internal", "_path", "_file", "_files", "_dir")


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Import Transformers and yield it. Its warnings and progress bars are off inside the block."""
    import transformers
    from transformers.utils import logging

    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def blaming(problem: str) -> Iterator[Any]:
    """As `quiet_transformers`, and turn any of its errors into one of ours, which begins with `problem`."""
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except (MastercopyError, MemoryError):
        raise
    except Exception as error:  # the errors of Transformers and `tokenizers` have no common base
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise CheckpointError(f"{problem}: {type(error).__name__}: {reason}.") from error


def from_cache(auto_class: Any, model: str, **settings: Any) -> Any:
    """Call `auto_class.from_pretrained` on a folder, or on a hub model whose files are already in the cache."""
    name, revision = name_and_revision(model)
    return auto_class.from_pretrained(name, revision=revision, local_files_only=True, **settings)


def as_json(config: Any, only_changed: bool = False) -> dict[str, Any]:
    """Return a model's config or a generation config as JSON, without pointers or the library's version."""
    content = without_pointers(json.loads(config.to_json_string(use_diff=only_changed)))
    return {key: value for key, value in content.items() if key != "transformers_version"}


def without_pointers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's JSON without the settings that point outside its folder, at any depth."""
    return {
        key: without_pointers(value) if isinstance(value, dict) and key.endswith(("config", "processor")) else value
        for key, value in settings.items()
        if key not in _POINTERS and not key.endswith(_POINTER_ENDINGS)
    }
