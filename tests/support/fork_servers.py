"""The two servers that ranks are forked from: one for the CPU, and one for the stand-in device.

Each takes over ten seconds to start, so pytest-xdist's workers share those of their controller.
"""

import json
import os
from multiprocessing import forkserver
from unittest import mock

HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
_ADDRESSES = "TESTS_FORK_SERVERS"

CPU = forkserver._forkserver
CPU.set_forkserver_preload(["tests.support.preload"])
# DeepSpeed chooses its device as it is imported, so the stand-in needs a server of its own.
STANDIN = forkserver.ForkServer()
STANDIN.set_forkserver_preload(["tests.support.preload_standin"])


def start_for_workers():
    CPU.ensure_running()
    with mock.patch.dict(os.environ, HIDDEN_GPUS):
        STANDIN.ensure_running()
    keys = [(getattr(server, "_forkserver_authkey", None) or b"").hex() for server in (CPU, STANDIN)]
    os.environ[_ADDRESSES] = json.dumps([[CPU._forkserver_address, keys[0]], [STANDIN._forkserver_address, keys[1]]])


def use_the_controllers():
    """Connect to the servers that `start_for_workers` started, if it did. A nested pytest starts its own."""
    for server, (address, key) in zip((CPU, STANDIN), json.loads(os.environ.pop(_ADDRESSES, "[]")), strict=False):
        server._forkserver_address = address
        server._forkserver_authkey = bytes.fromhex(key)
        server._forkserver_alive_fd = os.pipe()[1]  # it is the controller that keeps them alive
        server.ensure_running = lambda: None
