"""`python -m tests.standin` puts this folder on PYTHONPATH."""

import os
import traceback

try:
    from tests import standin

    standin.install()
except Exception:  # Python would only print it, and run the program on the CPU
    traceback.print_exc()
    os._exit(1)
