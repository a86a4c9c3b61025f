"""`tests/conftest.py` puts this folder on PYTHONPATH, for the interpreters that tests start."""

import atexit
import gc

gc.set_threshold(200_000)  # at the usual 700, collections take a fifth of the time of importing PyTorch
atexit.register(gc.freeze)  # and the last collections take a second
