"""As `preload`, for the fork server whose ranks run on the stand-in device."""

import importlib
from contextlib import suppress

from tests import standin

standin.install()
importlib.import_module("tests.support.preload")
# Triton's interpreter imports these at its first launch.
for module in ("runtime.interpreter", "compiler.code_generator", "experimental.gluon"):
    with suppress(ImportError):
        importlib.import_module(f"triton.{module}")
with suppress(ImportError, AttributeError):  # and it rewrites the source of each function at its first call
    for name in ("sum", "max", "zeros"):
        getattr(importlib.import_module("triton.language"), name).rewrite()
