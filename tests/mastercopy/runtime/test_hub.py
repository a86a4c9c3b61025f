"""What is said when the hub does not serve a model. The hub is a server on this machine."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save

from tests.support.launch import free_port

# A model's name -> the status and the error code that the hub answers with.
REFUSALS = {
    "gated": (403, "GatedRepo"),
    "absent": (404, "RepoNotFound"),
    "private": (401, "RepoNotFound"),
    "denied": (403, ""),
    "busy": (429, ""),
    "down": (503, ""),
}
# The client reads its settings as it is imported, and waits between its attempts.
CLIENT = """
import json, sys, time
from mastercopy.errors import MastercopyError
from mastercopy.formats.imports.huggingface import CONFIG_FILES, HuggingFaceFiles
import huggingface_hub
time.sleep = lambda seconds: None
said = {}
for name in sys.argv[1:]:
    try:
        if name == "download":
            for file in ("config.json", "pytorch_model.bin"):
                huggingface_hub.hf_hub_download("owner/old", file)
            continue
        files = HuggingFaceFiles(f"owner/{name}")
        assert files.attachment("tokenizer.json") is None
        said[name] = [files.read("w").tolist(), [bool(files.attachment(file)) for file in CONFIG_FILES]]
    except MastercopyError as error:
        said[name] = str(error)
print(json.dumps(said))
"""


def sharded(commit):
    """A model whose second shard has the value 1 at the older commit, and 2 at the newer."""
    index = {"weight_map": {"v": "model-1.safetensors", "w": "model-2.safetensors"}}
    shards = {
        "model-1.safetensors": {"v": torch.ones(2)},
        "model-2.safetensors": {"w": torch.ones(2) + ("b" in commit)},
    }
    files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    return files | {name: save(tensors) for name, tensors in shards.items()}


def cache_older_commit(home, name, without=()):
    folder = home / f"hub/models--owner--{name}"
    files = {f"snapshots/{'a' * 40}/{file}": data for file, data in sharded("a" * 40).items() if file not in without}
    for file, data in (files | {"refs/main": b"a" * 40}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(data)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        parts = self.path.split("/")
        weights = io.BytesIO()
        torch.save({"w": torch.ones(2)}, weights)
        files = {"config.json": b"{}", "pytorch_model.bin": weights.getvalue()}
        commit = parts[4].replace("main", "b" * 40) if parts[2] == "moved" else "a" * 40
        body = (sharded(commit) if parts[2] == "moved" else files).get(parts[-1], b"")
        status, code = REFUSALS.get(parts[2].removesuffix("-cached"), (200, "") if body else (404, "EntryNotFound"))
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Repo-Commit": commit,
            "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
            "Content-Length": len(body),
        }
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def ask(home, port, names, **settings):
    environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower() and "HF_" not in key}
    environment |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_TOKEN": "dummy", **settings}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", CLIENT, *names]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    """The folder of the cache, which now has a model as `.bin`, and what was said of the others."""
    home = tmp_path_factory.mktemp("hub")
    cache_older_commit(home, "moved", without=["model-2.safetensors"])
    cache_older_commit(home, "sharded")
    cache_older_commit(home, "gated-cached")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return home, ask(
                home, server.server_port, ["download", "gated-cached", "moved", f"moved@{'b' * 40}", *REFUSALS]
            )
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("gated", "is gated", "Accept its terms"),
        ("absent", "is absent", "Check the path or the name"),
        ("private", "is absent", "For a private model, log in"),
        ("denied", "denied access", "Check HF_TOKEN"),
        ("busy", "rate-limited", "Try later"),
        ("down", "unreachable (HTTP 503)", "HF_ENDPOINT"),
    ],
)
def test_a_refusal_says_which_it_was(online, name, cause, remedy):
    assert cause in online[1][name]
    assert remedy in online[1][name]


def test_a_gated_model_in_the_cache_needs_no_token(online):
    assert online[1]["gated-cached"] == [[1, 1], [True, False]]


def test_a_download_that_was_cut_off_goes_on_at_its_commit_unless_another_is_named(online):
    assert (online[1]["moved"][0], online[1][f"moved@{'b' * 40}"][0]) == ([1, 1], [2, 2])


@pytest.mark.parametrize(("offline", "cause"), [("1", "offline mode is on"), ("0", "is unreachable")])
def test_without_the_hub_a_model_cached_as_bin_or_in_shards_loads(online, offline, cause):
    said = ask(online[0], free_port(), ["old", "sharded", "other"], HF_HUB_OFFLINE=offline)
    assert said["old"] == said["sharded"] == [[1, 1], [True, False]]
    assert cause in said["other"]
