"""The arithmetic of linear layers, norms, embeddings, attention, dropout and the loss. See `kernels.dispatch`."""

import pkgutil
import runpy
from functools import cache
from importlib.util import find_spec
from typing import Any

# Hugging Face has a package of this name too, and Transformers imports it wherever it is installed.
# This folder hides it, so its modules and names are offered here beside ours.
__path__ = pkgutil.extend_path(__path__, __name__)


def __getattr__(name: str) -> Any:
    is_theirs = len(__path__) > 1 and (name == "__version__" or not name.startswith("_"))
    if is_theirs and not find_spec(f"kernels.{name}") and name in (names := _hidden_names()):
        return names[name]
    raise AttributeError(f"module 'kernels' has no attribute {name!r}")


@cache
def _hidden_names() -> dict[str, Any]:
    return runpy.run_path(f"{__path__[1]}/__init__.py", run_name="kernels.__init__")
