"""As `preload`, for the fork server whose ranks run on the stand-in device."""

import importlib

from tests import standin

standin.install()
importlib.import_module("tests.support.preload")
