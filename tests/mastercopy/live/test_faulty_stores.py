"""Stores that cut a transfer short, refuse a condition or a copy, finish a copy late, or archive a checkpoint."""

import logging
import os
import threading
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import Client

import mastercopy
from mastercopy.storage import location as urls
from tests.mastercopy.storage.test_bucket import filled, loaded
from tests.support.programs import finetune, pretrain, tool
from training.finetuning import Finetuning


class Front:
    """moto, behind a function that may answer a request in its place."""

    def __init__(self):
        self.app = create_backend_app("s3")
        self.direct = Client(self.app)
        self.bucket = f"/bucket-{os.urandom(4).hex()}"
        self.url = f"s3:/{self.bucket}"
        self.direct.put(self.bucket)
        self.answer = lambda method, key, environ: None  # a status with an error's code, or "cut"

    def __call__(self, environ, respond):
        answer = self.answer(environ["REQUEST_METHOD"], environ["PATH_INFO"].removeprefix(f"{self.bucket}/"), environ)
        if answer is None:
            return self.app(environ, respond)
        if answer == "cut":
            return [b"".join(self.app(environ, respond))[:50]]
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        body = f"<Error><Code>{answer[1]}</Code><Message>{answer[1]}</Message></Error>".encode()
        respond(f"{answer[0]} Error", [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]  # a stray body would be retried for a minute


@pytest.fixture
def front(monkeypatch):
    import s3fs

    front = Front()
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, front, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")
    monkeypatch.setattr(urls, "_FIRST_WAIT_SECONDS", 0.01)
    s3fs.S3FileSystem.clear_instance_cache()
    yield front
    server.shutdown()


def test_bodies_that_are_cut_short_are_fetched_again(front, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"default_block_size": 3000})  # so that it comes in parts
    mastercopy.save(f"{front.url}/ck", filled(7, 40), extra=7)
    cuts = {"ck/manifest.json": 2, "ck/model.safetensors": 7}

    def cut(method, key, _):
        if method == "GET" and cuts.get(key):
            cuts[key] -= 1
            return "cut"

    front.answer = cut
    model = filled(0, 40)
    assert mastercopy.load(f"{front.url}/ck", model) == 7
    assert (model.weight.eq(7).all(), set(cuts.values())) == (True, {0})


@pytest.mark.parametrize(
    ("status", "code"), [(409, "ConditionalRequestConflict"), (412, "PreconditionFailed"), (403, "AccessDenied")]
)
def test_a_conditional_write_that_fails_never_becomes_a_plain_one(front, status, code):
    plain = []

    def refuse(method, key, environ):
        if method == "PUT" and "HTTP_IF_NONE_MATCH" in environ:
            return status, code
        plain.extend([key] * (method == "PUT"))

    front.answer = refuse
    with pytest.raises(mastercopy.MastercopyError):
        mastercopy.save(f"{front.url}/ck", filled(1), extra=1)
    assert plain == []


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (405, "MethodNotAllowed")])
def test_a_store_without_conditions_or_copies_still_serves(front, refusal):
    lacking = {"HTTP_IF_NONE_MATCH", "HTTP_X_AMZ_COPY_SOURCE"}
    front.answer = lambda method, key, environ: refusal if lacking & environ.keys() else None
    for value in (1, 2):
        mastercopy.save(f"{front.url}/ck", filled(value), extra=value)
    assert loaded(f"{front.url}/ck") == 2


class Slow(MemoryFileSystem):
    """A copy is an empty object until `delay` has passed, as on Azure. The first download ends early, in silence."""

    protocol = "slow"
    store, pseudo_dirs = {}, [""]
    delay, downloads = 0, 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")
        if self.delay:
            threading.Timer(self.delay, lambda: self.pipe_file(target, self.cat_file(source))).start()

    def get_file(self, source, target, **_):
        data = self.cat_file(source)
        Slow.downloads += 1
        Path(target).write_bytes(data[:10] if Slow.downloads <= 3 else data)


@pytest.mark.parametrize("delay", [0.1, None])
def test_a_copy_that_arrives_late_or_never_loses_nothing(delay, monkeypatch, tmp_path):
    fsspec.register_implementation("slow", Slow, clobber=True)
    for name, value in (("delay", delay), ("downloads", 0)):
        monkeypatch.setattr(Slow, name, value)
    monkeypatch.setattr(urls, "_COPY_SECONDS", 5 if delay else 0.05)
    monkeypatch.setattr(urls, "_FIRST_WAIT_SECONDS", 0.01)
    for value in (1, 2):
        mastercopy.save(f"slow://{tmp_path.name}/best", filled(value), extra=value)
    assert loaded(f"slow://{tmp_path.name}/best") == 2


def _archive(front, *tags):
    """A lifecycle rule moves these tags' objects to Glacier. One that is written again is readable."""
    written = set()

    def refuse(method, key, _):
        written.update([key] * (method == "PUT"))
        is_archived = key.startswith(tuple(f"ck/glm/{tag}/" for tag in tags)) and key not in written
        is_archived &= "/." not in key  # no such object is left
        return (403, "InvalidObjectState") if method == "GET" and is_archived else None

    front.answer = refuse


def test_archived_old_checkpoints_do_not_block_a_resume_but_the_latest_does(front):
    flags = f"--save {front.url}/ck --save-interval 1 --eval-iters 0 --train-iters 3 --resume"
    pretrain(f"{flags} --exit-interval 2").succeeded()
    _archive(front, 2)
    pretrain(flags).refused("ck/glm/2/manifest.json", "Restore it from its archive")
    _archive(front, 1)
    assert "after iteration 2." in pretrain(f"{flags} --keep-last 1").succeeded().output


def _each_epoch_is_the_best():
    Finetuning.validate = lambda job, model, progress: ("Validation", {"accuracy": progress.iteration})


def test_an_archived_best_is_replaced_by_a_better_one(front):
    flags = f"--save {front.url}/ck --epochs 2 --batch-size 21 --resume"
    finetune(f"{flags} --exit-interval 1", 1, _each_epoch_is_the_best).succeeded()
    _archive(front, "best")
    assert "with the weights of epoch 2" in finetune(flags, 1, _each_epoch_is_the_best).succeeded().output
    assert tool("verify", f"{front.url}/ck/glm/best")["whole"]


def test_a_best_that_is_refused_for_a_while_is_never_deleted(front):
    flags = f"--save {front.url}/ck --epochs 2 --batch-size 21 --resume"
    finetune(f"{flags} --exit-interval 1", 1, _each_epoch_is_the_best).succeeded()
    front.answer = lambda method, key, _: (403, "AccessDenied") if "/best/" in key and method != "DELETE" else None
    finetune(flags, 1, _each_epoch_is_the_best).refused("did not finish")
    front.answer = lambda *_: None
    assert tool("verify", f"{front.url}/ck/glm/best")["whole"]
