"""S3 servers on 127.0.0.1, behind a proxy that counts their requests and can cut them off."""

import gc
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support.launch import free_port

ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (\S+) HTTP/1.1\r\n")


def new_client(port, attempts=1):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": attempts}, read_timeout=20)
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config)


@contextmanager
def _serving(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client, deadline = new_client(port), time.monotonic() + 120
            while True:
                try:
                    client.create_bucket(Bucket=(name := f"ready-{secrets.token_hex(4)}"))
                    client.put_object(Bucket=name, Key="ready", Body=b"yes")
                    break
                except Exception:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield port
        finally:
            server.kill()


def moto():
    port = free_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


def seaweedfs(folder):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH. conda-forge has it, as seaweedfs")
    folder.mkdir()
    port = free_port()
    flags = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", f"-s3.port={port}", "-s3.port.iceberg=0"]
    flags += [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
    flags += [f"-{part}.port.grpc={free_port()}" for part in ("master", "volume", "filer", "s3")]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"]
    return _serving(["weed", "server", *flags], port)


class Store:
    """A new bucket. The product reaches it through the proxy; the tests look at it directly, with boto3."""

    def __init__(self, server_port, monkeypatch):
        import s3fs

        self.bucket = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.bucket}"
        self.client = new_client(server_port, attempts=3)
        self.client.create_bucket(Bucket=self.bucket)
        self.requests = []  # "PUT ck/glm/1/model.safetensors", with COPY for a PUT that the server copies
        self.received = []  # the size of each piece of data that the server sent
        self.before_request = lambda request: None
        self._server_port, self._port = server_port, 0
        self.come_back()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{self._port}")
        s3fs.S3FileSystem.clear_instance_cache()

    def come_back(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, self._sockets = listener.getsockname()[1], [listener]
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def close(self):
        """An outage: open connections are cut, and new ones refused."""
        _cut(*self._sockets)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += pair
                for one, other in (pair, pair[::-1]):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=(one, other, one is pair[1]), daemon=True).start()

    def _forward(self, source, target, is_reply):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if found := _REQUEST.match(data):
                    method = "COPY" if b"x-amz-copy-source:" in data.lower() else found[1].decode()
                    request = f"{method} {unquote(found[2].decode()).removeprefix(f'/{self.bucket}').lstrip('/')}"
                    self.requests.append(request)
                    self.before_request(request)
                self.received += [len(data)] * is_reply
                target.sendall(data)
        _cut(source, target)

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        found = [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ())]
        return sorted(key for key in found if not key.endswith("/"))

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def flip_a_byte(self, key):
        data = bytearray(self.get(key))
        data[-5] ^= 1
        self.put(key, bytes(data))

    def download(self, prefix, folder):
        """As `aws s3 sync` would."""
        for key in self.keys(f"{prefix}/"):
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(self.get(f"{prefix}/{key}"))
        return Path(folder)

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


def _cut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


def files_on_disk(folder="disk"):
    """What is left in a staging folder."""
    gc.collect()  # a tool that ran in this process would have deleted its download as it exited
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())
