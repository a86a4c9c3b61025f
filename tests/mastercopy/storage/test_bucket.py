"""The library and the tools on URLs, and what a crash at any request leaves there."""

import itertools
import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import fsspec
import pytest
import torch
from aiobotocore.response import AioReadTimeoutError
from botocore.exceptions import ReadTimeoutError
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import commands
import mastercopy
from arguments import get_args
from mastercopy.checkpoint.opening import open_native
from mastercopy.runs.store import TRACKER
from mastercopy.storage.bucket import driver_errors, lease, objects
from mastercopy.storage.bucket.staging import Scratch
from mastercopy.storage.location import Url, as_location
from pretrain_gpt2 import initialize_distributed
from tests.support import llamas, s3
from tests.support.launch import launch, on_ranks
from tests.support.programs import SHAPE, assert_same_tensors, pretrain, tool, weights
from tests.training.test_buckets import on_both_servers, own_disk
from utils import get_checkpoint_iteration, load_checkpoint, save_checkpoint


def filled(value, size=3):
    model = nn.Linear(size, size)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def loaded(url):
    model = filled(0)
    extra = mastercopy.load(url, model)
    assert model.weight.eq(extra).all()
    return extra


class Folders(LocalFileSystem):
    """A store with real folders that cannot copy, as over SFTP."""

    protocol = "folders"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("folders://"))

    def cp_file(self, *_):
        raise NotImplementedError

    get_file = put_file = staticmethod(shutil.copyfile)


fsspec.register_implementation("folders", Folders, clobber=True)


@pytest.fixture(params=["s3", "folders", "memory"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")
    if request.param == "s3":
        return f"{request.getfixturevalue('store').url}/a b+[1]*é/ck"
    return f"{request.param}://{tmp_path}/a b+[1]*é/ck"


def test_a_checkpoint_is_saved_replaced_and_loaded(url):
    for value in (1, 2):
        mastercopy.save(url, filled(value), extra=value)
        assert loaded(url) == value
    assert sorted(Url(url).listing()) == ["manifest.json", "model.safetensors"]
    assert s3.files_on_disk() == []
    with pytest.raises(mastercopy.CheckpointError, match="holds no mastercopy checkpoint"):
        loaded(f"{url}-other")
    with pytest.raises(mastercopy.CheckpointError, match="other objects"):
        mastercopy.save(str(Url(url).parent), filled(1))


class Crash(BaseException):
    pass


@pytest.mark.parametrize("existed", [False, True])
def test_a_crash_before_any_change_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, existed):
    monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")
    found = []
    for number in itertools.count():
        url = Url(f"memory://{tmp_path}/{number}")
        if existed:
            mastercopy.save(str(url), filled(1), extra=1)
            (url / "notes.txt").write(b"mine")
        changes = itertools.count()

        def crashing(function, changes=changes, number=number):
            def call(self, *args):
                if lease.FOLDER not in self.text and next(changes) >= number:
                    raise Crash
                return function(self, *args)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "upload", "copy_from", "delete"):
                patch.setattr(Url, name, crashing(getattr(Url, name)))
            try:
                mastercopy.save(str(url), filled(2), extra=2)
                break
            except Crash:
                pass
        found.append(loaded(str(url)) if "manifest.json" in url.listing() else 0)
        left = {"manifest.json", "model.safetensors"} if found[-1] else set()
        assert objects.tidy(url).keys() == left | ({"notes.txt"} if existed else set())
        assert not found[-1] or loaded(str(url)) == found[-1]
    assert found == sorted(found)
    assert set(found) == {int(existed), 2}


def test_a_reader_that_is_overtaken_by_a_replacement_gets_the_new_checkpoint(store, monkeypatch):
    url, download = f"{store.url}/ck", Url.download
    mastercopy.save(url, filled(1), extra=1)

    def overtaken(*arguments):
        monkeypatch.setattr(Url, "download", download)
        mastercopy.save(url, filled(2), extra=2)
        return download(*arguments)

    monkeypatch.setattr(Url, "download", overtaken)
    assert loaded(url) == 2


def test_a_reader_follows_a_tracker_that_moves_after_its_listing(store):
    mastercopy.save("run/2", filled(2), extra=2)
    store.put(f"run/{TRACKER}", b"1")

    def publish(request):
        if request == f"GET run/{TRACKER}":
            store.upload("run", "run")
            store.put(f"run/{TRACKER}", b"2")

    store.before_request = publish
    assert loaded(f"{store.url}/run") == 2


def test_a_newer_format_is_neither_read_nor_replaced(store):
    store.put("ck/manifest.json", b'{"format_version": 99}')
    for call in (mastercopy.save, mastercopy.load):
        with pytest.raises(mastercopy.CheckpointError, match="format version 99"):
            call(f"{store.url}/ck", filled(1))
    assert store.keys("") == ["ck/manifest.json"]


def _save_and_load(url):
    own_disk()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    mastercopy.save(url, model, optimizer)
    other = filled(0)
    restored = torch.optim.Adam(other.parameters())
    mastercopy.load(url, other, restored)
    assert torch.equal(restored.state[other.bias]["exp_avg"], optimizer.state[model.module.bias]["exp_avg"])
    return torch.equal(other.weight, model.module.weight)


def test_ranks_with_separate_disks_save_and_load(store):
    assert on_ranks(_save_and_load, 3, f"{store.url}/ck") == [True] * 3


def _script(url):
    args = get_args(["--save", url, "--load", url, "--keep-last", "2", "--no-load-rng"])
    initialize_distributed(args)
    assert get_checkpoint_iteration(f"{url}/glm") == (f"{url}/glm", 0, False, False)
    for iteration in (1, 2, 3):
        save_checkpoint(iteration, filled(iteration), None, None, args)
    assert get_checkpoint_iteration(f"{url}/glm") == (f"{url}/glm", "3", False, True)
    model = filled(0)
    return load_checkpoint(model, None, None, args), model.bias.tolist()


def test_a_script_of_2021_saves_to_a_bucket(store):
    assert launch(_script, 2, f"{store.url}/ck").succeeded().values == [(3, [3.0] * 3)] * 2
    assert {key.split("/")[0] for key in store.keys("ck/glm/") if "/" in key} == {"2", "3"}


def test_the_tools_read_and_write_urls(store):
    pretrain("--train-iters 2 --save-interval 1").succeeded()
    store.upload("ck", "ck")
    run = f"{store.url}/ck/glm"
    assert tool("inspect", run) == tool("inspect", "ck/glm") | {"path": f"{run}/2"}
    assert tool("diff", run, "ck/glm")["changed"] == {}
    tool("average", run, "--last", 2, "--output", f"{store.url}/mean")
    tool("average", "ck/glm", "--last", 2, "--output", "mean")
    assert store.get("mean/model.safetensors") == Path("mean/model.safetensors").read_bytes()
    tool("export", run, f"{store.url}/old", "--format", "glm")
    tool("import", f"{store.url}/old", f"{store.url}/new", "--num-attention-heads", 2)
    assert_same_tensors(weights(store.download("new", "new")), weights("ck/glm/2"))
    for command, message in [
        (["export", run, f"{store.url}/old", "--format", "glm"], "is not an empty folder"),
        (["export", run, f"{run}/out", "--format", "glm"], "inside the source"),
        (["inspect", f"{store.url}/ck"], f"Did you mean {run}?"),
        (["inspect", f"{store.url}/nothing"], "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=message):
            commands.main(command)
    store.client.delete_object(Bucket=store.bucket, Key="ck/glm/2/manifest.json")
    for path in (run, f"{run}/2"):
        assert "2/manifest.json is missing" in tool("inspect", path)["problem"]


def test_a_hugging_face_folder_in_a_bucket_starts_a_run_on_separate_disks(store, tmp_path):
    store.upload(llamas.save("smollm2", tmp_path / "llama"), "llama")
    store.put("llama/checkpoint-5/model.safetensors", b"not needed")
    pretrain(f"--load-pretrained {store.url}/llama --lora-rank 2 --train-iters 1", 2, own_disk, shape="").succeeded()
    assert "base_model" not in json.loads(Path("ck/glm/1/manifest.json").read_text())["record"]
    assert not [request for request in store.requests if "checkpoint-5" in request]


@pytest.mark.long
@on_both_servers
def test_an_object_in_parts_and_a_listing_in_pages(store):
    for number in range(1100):
        store.put(f"ck/glm/.logs/{number}", b"x")
    pretrain(f"--train-iters 2 --exit-interval 1 --save {store.url}/ck").succeeded()
    assert "after iteration 1." in pretrain(f"--train-iters 2 --resume --save {store.url}/ck").succeeded().output
    assert any("continuation-token" in request for request in store.requests)
    for _ in range(2):  # the second is copied into place, in parts too
        model = nn.Linear(7000, 7000)
        mastercopy.save(f"{store.url}/large", model)
        assert torch.equal(load_file(store.download("large", "copy") / "model.safetensors")["weight"], model.weight)
    assert {request.split()[0] for request in store.requests if "partNumber=4" in request} == {"PUT", "COPY"}
    assert tool("verify", f"{store.url}/large")["whole"]


@on_both_servers
def test_of_two_jobs_that_find_a_prefix_free_only_one_gets_it(store, monkeypatch):
    prefix = Url(f"{store.url}/ck")
    with lease.Lease(prefix) as first:
        monkeypatch.setattr(
            lease.Lease, "_wait_for_expiry", lambda _: None
        )  # it looked just before the first one wrote
        with pytest.raises(mastercopy.CheckpointError, match="in use by another job"), lease.Lease(prefix):
            pass
        first.confirm()
    assert store.keys("") == []


def test_a_job_that_wakes_in_the_middle_of_a_renewal_does_not_get_its_lease_back(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    prefix = Url(f"memory://{tmp_path}")
    with lease.Lease(prefix) as first:
        renewal = (prefix / ".lease/1").read()
        for _ in range(2):
            with lease.Lease(prefix):
                pass
        (prefix / ".lease/1").write(renewal)
        with pytest.raises(mastercopy.CheckpointError, match="lost its lease"):
            first.confirm()


def _killed_while_downloading():
    scratch = Scratch()
    (scratch.folder / "part").write_text("x")
    os._exit(9)


def test_a_killed_jobs_download_is_deleted_and_a_live_ones_is_not(monkeypatch):
    monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")
    live = Scratch()
    (live.folder / "live").write_text("x")
    assert launch(_killed_while_downloading, 1).statuses == [9]
    assert "part" in s3.files_on_disk()
    Scratch()
    assert s3.files_on_disk() == sorted(["live", f"{live.folder.name}.0"])


def test_no_other_user_can_read_a_local_copy(store):
    def look(request):
        for file in Path("disk").rglob("*.safetensors"):
            modes[request.split()[0]].add(all(folder.stat().st_mode & 0o011 for folder in file.parents[:-1]))

    modes = defaultdict(set)
    store.before_request = look
    mastercopy.save(f"{store.url}/one", filled(1), extra=1)
    download = open_native(Url(f"{store.url}/one"))
    look("OPEN")
    download.discard()
    assert modes["PUT"] == modes["OPEN"] == {False}


def test_a_timeout_is_retried_only_if_botocore_has_not():
    assert not driver_errors.may_pass(ReadTimeoutError(endpoint_url=""))
    assert driver_errors.may_pass(AioReadTimeoutError(endpoint_url=""))  # in a body


def test_a_url_has_one_spelling():
    for typed in ("s3://b/x/y", "S3://b/x/y/", "s3a://b/x/y", " s3://b//x/./y ", "s3://b/x/z/../y"):
        assert as_location(typed) == Url("s3://b/x/y")
    for url in ("abfs://container@account/x", "sftp://me@host:22/a"):
        assert as_location(url) == Url(url)


def test_a_file_url_is_a_folder_with_all_its_protections(tmp_path):
    url = f"file://{tmp_path}/ck"
    mastercopy.save(url, filled(1), extra=1)
    Path("ck").chmod(0o555)
    with pytest.raises(mastercopy.CheckpointError, match="write-protected"):
        mastercopy.save(url, filled(2), extra=2)
    assert loaded(url) == 1
    assert tool("verify", url)["whole"]


def test_saves_that_fail_keep_only_the_latest_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")
    url = Url(f"memory://{tmp_path}")
    (url / "notes.txt").write(b"mine")
    for value in (1, 2, 3):
        with pytest.raises(mastercopy.CheckpointError, match=r"notes\.txt\. Move them"):
            mastercopy.save(str(url), filled(value), extra=value)
    assert [loaded(path.parent) for path in Path("disk").rglob("manifest.json")] == [3]


def test_an_adapter_that_needs_its_own_base_takes_it_to_a_url(tmp_path):
    pretrain("--train-iters 1 --lora-rank 2", shape=SHAPE).succeeded()
    commands.main(["export", "ck/glm", f"memory://{tmp_path}", "--format", "hf", "--adapter"])
    written = {Path(path).name for path in fsspec.filesystem("memory").ls(str(tmp_path), detail=False)}
    assert {"adapter_model.safetensors", "model.safetensors"} <= written


def test_no_error_quotes_a_password():
    for line in (["inspect", "x", "s3://me:hunter2@b"], ["inspect", "s3://me:7/hunter2@b"]):
        with pytest.raises(SystemExit) as error:
            commands.main(line)
        assert "hunter2" not in str(error.value)


@given(st.text("ab/+=:@%?#1", min_size=1).map("hunter{}".format), st.sampled_from(["s3://me:{}@b/x", "gs://b/x?t={}"]))
def test_a_url_with_credentials_is_refused_and_not_shown(secret, form):
    with pytest.raises(mastercopy.CheckpointError, match="credentials") as error:
        as_location(form.format(secret))
    assert "hunter" not in str(error.value)
