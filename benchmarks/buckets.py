"""How long training pauses for a save to a bucket, beside a save to a local folder."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.storage import ZERO_2
from benchmarks.subjects import Setup, pretraining
from mastercopy.runtime import ranks
from mastercopy.runtime.device import gpu_count

_BUCKET = "benchmark"


@contextmanager
def _server() -> Iterator[dict[str, str]]:
    """Run moto's S3 server on this machine, and yield the variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "MASTERCOPY_STAGING_DIR": "staging"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            else:
                sys.exit("error: moto's server did not start. Install the 'test' extra.")
            yield variables
        finally:
            server.kill()


def _pause(setup: Setup, flags: str, variables: dict[str, str]) -> Iterator[Turn]:
    os.environ.update(variables)
    if variables:
        import s3fs

        s3fs.S3FileSystem().call_s3("create_bucket", Bucket=_BUCKET)
    with pretraining(setup, f"{ZERO_2} {flags}") as trainer:
        trainer.step()
        folder = trainer.checkpointer.folder
        assert folder is not None
        while True:
            pause = timed(partial(trainer.checkpointer.save, "timed"))
            rest = timed(trainer.checkpointer.wait)
            ranks.run_on_rank_0(partial(folder.remove, "timed"))
            os.sync()
            yield Turn(pause, note=f"in place {rest:.1f} s later" if rest > 0.1 else "")


def bucket(setup: Setup) -> Iterator[Comparison]:
    count = 1 if gpu_count() == 1 else 2
    with _server() as variables:
        for flags in ("", "--async-save"):
            contenders = [
                Contender("To a folder", partial(_pause, setup, flags, {}), count),
                Contender("To a bucket", partial(_pause, setup, f"{flags} --save s3://{_BUCKET}", variables), count),
            ]
            title = f"The pause for a save with the optimizer, ZeRO-2 on {count} ranks {flags}"
            yield Comparison(title.strip(), None, contenders, 15)
