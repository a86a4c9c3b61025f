"""`tests/conftest.py` puts this folder on PYTHONPATH, for the interpreters that tests start."""

import gc

gc.set_threshold(200_000)  # at the usual 700, collections take a fifth of the time of importing PyTorch
