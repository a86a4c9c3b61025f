"""Runs that save to S3: killed, cut off, crowded and damaged."""

import json
import os
import random
import re
import shutil
import signal
import threading
import time
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch

import commands
import mastercopy
from mastercopy.storage.bucket import lease
from tests.gpu.support import RANKS
from tests.support import faults, s3
from tests.support.launch import _joined, launch, on_gpus, on_ranks, started
from tests.support.programs import (
    assert_same_files,
    finetune,
    finetune_flags,
    pretrain,
    pretrain_flags,
    run_program,
    tool,
)
from tests.training.test_launchers import address, output_of, start

EVERY_STEP = "--save-interval 1 --eval-interval 0 --resume"
SERVERS = ["moto", pytest.param("seaweedfs", marks=pytest.mark.long)]
on_both_servers = pytest.mark.parametrize("store", SERVERS, indirect=True)


def own_disk(then=None):
    """Each rank is a node, with a disk that no other sees."""
    os.environ["MASTERCOPY_STAGING_DIR"] = f"disk/{os.environ['RANK']}"
    return then and then()


def quick_lease():
    lease.RENEWAL_SECONDS, lease.EXPIRY_SECONDS = 0.2, 1.5


def whole_iterations(store):
    """The iteration of each checkpoint that has a manifest, all of which must be whole."""
    tags = [key.partition("/")[0] for key in store.keys("ck/glm/") if re.fullmatch(r"\w+/manifest.json", key)]
    assert all(tool("verify", f"{store.url}/ck/glm/{tag}")["whole"] for tag in tags)
    return [json.loads(store.get(f"ck/glm/{tag}/manifest.json"))["record"]["iteration"] for tag in tags]


def kill_at_random(store, job, rng, latest):
    """SIGKILL one rank or both a moment after a random request, which may be in start-up, a step or an upload."""
    count = len(store.requests) + rng.randint(1, latest)
    job.wait_until(lambda: len(store.requests) >= count)
    time.sleep(rng.random() * 0.02)
    for process in rng.choice([job.processes, job.processes, job.processes[:1], job.processes[1:]]):
        os.kill(process.pid, signal.SIGKILL)
    return job.finish()


FINETUNE = "--epochs 100 --global-batch-size 22 --batch-size 11 --resume --save-epoch 100 --fp16 --initial-loss-scale 8"
LONG = pytest.mark.long
KILLED = [
    pytest.param("moto", "finetune", "", 8, id="few"),
    pytest.param("moto", "finetune", "", 30, marks=LONG, id="best-rewritten"),
    pytest.param("moto", "finetune", "--lora-rank 2 --async-save", 30, marks=LONG, id="lora"),
    pytest.param("moto", "pretrain", "--zero-stage 3 --bf16 --keep-last 1", 30, marks=LONG, id="zero-3"),
    pytest.param("seaweedfs", "finetune", "--zero-stage 2", 30, marks=LONG, id="seaweedfs"),
]


@pytest.mark.parametrize(("store", "program", "layout", "kills"), KILLED, indirect=["store"])
def test_a_run_killed_often_and_resumed_on_empty_disks_ends_as_an_unbroken_one(store, program, layout, kills):
    if program == "finetune":
        flags = finetune_flags(f"{FINETUNE} --cloze-eval {layout}")
        prepare = partial(own_disk, faults.every_validation_is_better)
    else:
        flags, prepare = pretrain_flags(f"--train-iters 100 {EVERY_STEP} {layout}"), own_disk
    remote = f"{flags} --save {store.url}/ck"
    rng, reached, tally = random.Random(30), 0, Counter()
    for _ in range(kills):
        with started(run_program, 2, program, remote, prepare) as job:
            outcome = kill_at_random(store, job, rng, latest=150)
        assert -signal.SIGKILL in outcome.statuses, outcome.output
        assert "WARNING: resuming skips" not in outcome.output
        if "\niteration " in outcome.output and reached:
            assert f"after iteration {reached}." in outcome.output
        shutil.rmtree("disk", ignore_errors=True)
        shutil.rmtree("runs", ignore_errors=True)
        latest = max(whole_iterations(store), default=0)
        assert latest >= reached
        tally[latest - reached] += 1
        reached = latest
    print(f"\n{kills} kills, by the iterations gained before each: {dict(tally)}")
    assert reached >= 3
    last = reached + 2
    for each in (remote, f"{flags} --summary-dir unbroken"):
        with started(run_program, 2, program, f"{each} --exit-interval {last}", prepare) as job:
            job.finish().succeeded()
    store.download("ck/glm", "copy")
    for tag in {str(last), "best" if program == "finetune" else str(last)}:
        assert_same_files(f"copy/{tag}", f"ck/glm/{tag}")
    assert store.keys("ck/glm/") == sorted(
        path.relative_to("ck/glm").as_posix()
        for path in Path("ck/glm").rglob("*")
        if path.is_file() and path.stat().st_size
    )
    assert s3.files_on_disk() == []


def outage_at(store, request, seconds=None):
    def cut(seen):
        if seen.startswith(request):
            store.before_request = lambda _: None
            store.close()
            if seconds:
                threading.Timer(seconds, store.come_back).start()

    store.before_request = cut


@on_both_servers
def test_a_run_outlasts_an_outage(store):
    flags = f"--train-iters 4 {EVERY_STEP} --keep-last 2"
    outage_at(store, "PUT ck/glm/2/optimizer", seconds=3)
    outcome = pretrain(f"{flags} --save {store.url}/ck", 2, own_disk).succeeded()
    assert re.findall(r"Uploaded \S+/(\d) ", outcome.output) == list("1234")
    assert "training waits for an upload" in outcome.output
    pretrain(f"{flags} --summary-dir unbroken", 2).succeeded()
    assert_same_files(store.download("ck/glm/4", "copy"), "ck/glm/4")
    assert whole_iterations(store) == [3, 4]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, "--train-iters 2"), pytest.param(2, "--train-iters 9 --async-save", marks=pytest.mark.long)],
)
def test_a_lasting_outage_stops_the_run_and_a_resume_uploads_what_was_kept(store, monkeypatch, ranks, flags):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    flags += f" {EVERY_STEP}"
    outage_at(store, "PUT ck/glm/2/model")
    outcome = pretrain(f"{flags} --save {store.url}/ck", ranks, own_disk)
    kept = re.search(r"kept in (\S+?)\.? ", outcome.refused(f"{store.url}/ck/glm/2 did not finish", "--resume"))[1]
    if ranks == 1:
        assert tool("verify", kept)["whole"]
    on_disk = len(list(Path("disk").rglob("manifest.json")))
    assert 1 <= on_disk <= 2
    store.come_back()
    assert whole_iterations(store) == [1]
    outcome = pretrain(f"{flags} --save {store.url}/ck", ranks, own_disk).succeeded()
    assert f"after iteration {1 + on_disk}." in outcome.output
    pretrain(f"{flags} --summary-dir unbroken", ranks).succeeded()
    for tag in ("2", str(max(whole_iterations(store)))):
        assert_same_files(store.download(f"ck/glm/{tag}", f"copy/{tag}"), f"ck/glm/{tag}")
    assert s3.files_on_disk() == []


def test_a_kept_copy_that_is_damaged_is_not_uploaded(store, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    flags = f"--save {store.url}/ck --train-iters 2 {EVERY_STEP} --keep-last 1"
    outage_at(store, "PUT ck/glm/2/model")
    pretrain(flags).refused("did not finish")
    store.come_back()
    (kept,) = Path("disk").rglob("optimizer.safetensors")
    kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    output = pretrain(flags).succeeded().output
    assert ("is not uploaded" in output, "after iteration 1." in output, whole_iterations(store)) == (True, True, [2])


def _saving_as_a_library(url):
    mastercopy.runtime.ranks.set_timeout(timedelta(seconds=2))
    mastercopy.save(url, torch.nn.Linear(2, 2))


@pytest.mark.parametrize("program", ["trainer", "library"])
def test_a_rank_that_freezes_during_an_upload_ends_the_job_and_frees_the_lease(store, program):
    flags = pretrain_flags(f"--train-iters 1 --eval-iters 0 --save {store.url}/ck --timeout-minutes 0.05")
    arguments = {
        "trainer": (run_program, "pretrain", flags),
        "library": (_joined, _saving_as_a_library, f"{store.url}/ck/glm"),
    }
    function, *arguments = arguments[program]
    with started(function, 2, *arguments) as job:
        first, second = job.processes
        store.before_request = lambda request: "model.safetensors" in request and os.kill(second.pid, signal.SIGSTOP)
        first.join(60)
        assert first.exitcode == 1
    assert store.keys("ck/glm/.lease/") == []


def test_an_upload_may_take_longer_than_the_timeout(store):
    store.before_request = lambda request: request.startswith("PUT ck/model") and time.sleep(3)
    on_ranks(_saving_as_a_library, 2, f"{store.url}/ck")
    assert tool("verify", f"{store.url}/ck")["whole"]


def test_what_was_kept_is_not_uploaded_into_another_history(store, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    flags = f"--save {store.url}/ck --save-interval 1 --eval-interval 0"
    outage_at(store, "PUT ck/glm/2/model")
    pretrain(f"{flags} --train-iters 2").refused("did not finish")
    store.come_back()
    pretrain(f"{flags} --train-iters 1 --overwrite --seed 5").succeeded()
    output = pretrain(f"{flags} --train-iters 2 --resume --seed 5").succeeded().output
    assert "after iteration 1." in output
    assert "was never uploaded" in output
    assert "manifest.json" in s3.files_on_disk()
    assert tool("verify", f"{store.url}/ck/glm/superseded-1")["path"].endswith("/superseded-1/1")


def test_a_resume_takes_what_the_last_job_kept_and_not_an_abandoned_ones(store, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    flags = f"--save {store.url}/ck --eval-interval 0 --train-iters"
    for iterations in (1, 3, 2):
        outage_at(store, f"PUT ck/glm/{iterations}/model")
        pretrain(f"{flags} {iterations} --overwrite").refused("did not finish")
        store.come_back()
    assert "after iteration 2." in pretrain(f"{flags} 4 --resume").succeeded().output


def test_training_goes_on_during_an_upload_but_two_checkpoints_are_the_most_that_wait(store):
    released = threading.Event()
    store.before_request = lambda request: request.startswith("PUT ck/glm/1/model") and released.wait(25)
    with started(
        run_program, 1, "pretrain", pretrain_flags(f"--train-iters 5 {EVERY_STEP} --save {store.url}/ck")
    ) as job:
        job.wait_for_output("training waits for an upload")
        assert s3.files_on_disk().count("model.safetensors") == 2
        assert whole_iterations(store) == []
        released.set()
        output = job.finish().succeeded().output
    assert output.index("iteration 3/") < output.index("Uploaded") < output.index("iteration 4/")
    assert whole_iterations(store) == [1, 2, 3, 4, 5]


@on_both_servers
def test_a_second_job_is_refused_and_a_frozen_one_loses_its_lease(store):
    flags = f"--train-iters 100000 --save-interval 5 --eval-interval 0 --resume --save {store.url}/ck"
    with started(run_program, 1, "pretrain", pretrain_flags(flags), quick_lease) as job:
        job.wait_for_output("Uploaded")
        pid = job.processes[0].pid
        second = f"{flags} --summary-dir second --exit-interval 1"
        pretrain(second, 2, own_disk).refused("ck/glm is in use by another job", pid)
        frozen = threading.Event()

        def freeze(request):
            if re.fullmatch(r"PUT ck/glm/\d+/model.safetensors", request) and not frozen.is_set():
                os.kill(pid, signal.SIGSTOP)
                frozen.set()

        store.before_request = freeze
        job.wait_until(frozen.is_set)
        assert "is silent" in pretrain(second, 1, partial(own_disk, quick_lease)).succeeded().output
        before = whole_iterations(store)
        os.kill(pid, signal.SIGCONT)
        job.finish(timeout=60).refused("lost its lease")
    assert whole_iterations(store) == before
    assert "WARNING: resuming skips" not in pretrain(second, 1, own_disk).succeeded().output


@on_both_servers
def test_a_flipped_byte_is_noticed_and_the_resume_goes_back(store):
    flags = f"--train-iters 3 {EVERY_STEP} --save {store.url}/ck"
    pretrain(flags, 2, own_disk).succeeded()
    whole = store.download("ck/glm/3", "whole")
    store.flip_a_byte("ck/glm/3/optimizer.safetensors")
    store.flip_a_byte("ck/glm/2/manifest.json")
    with pytest.raises(SystemExit, match=f"{store.url}/ck/glm/3/optimizer.safetensors is damaged"):
        commands.main(["verify", f"{store.url}/ck/glm"])
    pretrain(f"--train-iters 4 --load {store.url}/ck/glm", 2, own_disk).refused("3/optimizer.safetensors is damaged")
    output = pretrain(flags, 2, own_disk).succeeded().output
    assert output.count("resuming skips") == 2
    assert "after iteration 1." in output
    assert_same_files(store.download("ck/glm/3", "again"), whole)
    assert {key.split("/")[0] for key in store.keys("ck/glm/damaged-1/") if "/" in key} == {"2", "3"}


def test_files_without_a_manifest_are_no_checkpoint_and_are_never_deleted(store):
    for key in ("1/model.safetensors", "2/notes.txt", "9/optimizer.safetensors"):
        store.put(f"ck/glm/{key}", b"late")
    flags = f"{EVERY_STEP} --keep-last 1 --save {store.url}/ck"
    assert "saved as 02" in pretrain(f"{flags} --train-iters 2").succeeded().output
    assert "after iteration 2." in pretrain(f"{flags} --train-iters 3").succeeded().output
    kept = [key for key in store.keys("ck/glm/") if store.get(f"ck/glm/{key}") == b"late"]
    assert kept == ["2/notes.txt", "9/optimizer.safetensors", "damaged-1/1/model.safetensors"]


def test_frozen_files_are_uploaded_once_unless_their_object_changes(store):
    def uploads_of_frozen():
        return [each for each in store.requests if each.startswith("PUT") and re.search(f"model-00001|{digest}", each)]

    flags = f"--lora-rank 2 --epochs 4 --global-batch-size 22 --resume --keep-last 1 --save {store.url}/ck"
    prepare = partial(own_disk, faults.every_validation_is_better)
    finetune(f"{flags} --exit-interval 2", 2, prepare).succeeded()
    frozen = "model-00001-of-00002.safetensors"
    digest = json.loads(store.get("ck/glm/2/manifest.json"))["files"][frozen]["xxh3_128"]
    shutil.rmtree("disk")

    def damage(request):
        if request == "PUT ck/glm/latest_checkpointed_iteration.txt" and "3/manifest.json" in store.keys("ck/glm/"):
            store.before_request = lambda _: None
            seen.append(len(uploads_of_frozen()))
            for tag in ("2", "3", "best"):
                store.flip_a_byte(f"ck/glm/{tag}/{frozen}")

    seen = []
    store.before_request = damage
    finetune(flags, 2, prepare).succeeded()
    assert (seen, len(uploads_of_frozen())) == ([1], 2)
    assert whole_iterations(store) == [4, 4]
    finetune(f"{flags} --save ck --summary-dir unbroken", 2, prepare).succeeded()
    assert_same_files(store.download("ck/glm/4", "copy"), "ck/glm/4")
    assert s3.files_on_disk() == []


def test_checkpoints_go_between_folders_and_buckets_under_other_layouts(store):
    flags = "--train-iters 2 --global-batch-size 4 --fp16 --initial-loss-scale 8"
    pretrain(f"{flags} --exit-interval 1").succeeded()
    store.upload("ck", "copied")
    pretrain(f"{flags} --load {store.url}/copied/glm --save {store.url}/ck --zero-stage 2", 2).succeeded()
    pretrain(f"{flags} --load ck/glm --save local --zero-stage 2", 2).succeeded()
    assert_same_files(store.download("ck/glm", "synced") / "2", "local/glm/2")
    pretrain(f"{flags} --save {store.url}/ck --summary-dir other").refused(f"{store.url}/ck/glm holds an earlier run")
    store.requests.clear()
    started_from = f"--load-pretrained {store.url}/ck/glm/ --epochs 2 --experiment-name cb --cloze-eval"
    output = finetune(f"{started_from} --save {store.url}/ck", shape="").succeeded().output
    assert f"Loaded the weights of {store.url}/ck/glm/2 " in output
    assert "Final evaluation" in output
    assert not [each for each in store.requests if each.startswith("GET") and "optimizer" in each]
    launch(commands.main, 2, ["predict", f"{store.url}/ck/cb", "cb/val.jsonl", "--output", "labels.csv"]).succeeded()
    assert len(Path("labels.csv").read_text().splitlines()) == 11
    written = [store.get(key) for key in store.keys("") if key.endswith(".json")] + [output.encode()]
    written += [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert not [data for data in written if b"dummy-" in data]


def _no_store_for_rank_1():
    if os.environ["RANK"] == "1":
        os.environ["AWS_ENDPOINT_URL"] = s3.ENVIRONMENT["AWS_ENDPOINT_URL"]


def test_a_store_that_cannot_be_used_is_refused_before_training(store, monkeypatch):
    def refused(url, *words, prepare=None):
        outcome = pretrain(f"--train-iters 1 --save {url}", 2, prepare)
        assert "iteration" not in outcome.output
        return outcome.refused(*words)

    refused("s3://no-such-bucket/ck", "no-such-bucket", "does not exist")
    assert "no-such-bucket" not in [each["Name"] for each in store.client.list_buckets()["Buckets"]]
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    refused(f"{store.url}/ck", "cannot list", "rank 1", prepare=_no_store_for_rank_1)
    shutil.rmtree("disk")
    Path("disk").write_text("a file")
    refused(f"{store.url}/ck", "MASTERCOPY_STAGING_DIR")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:9")
    assert "hunter2" not in refused(f"{store.url}/ck", "cannot list", "AWS_ENDPOINT_URL")


@pytest.mark.long
def test_the_grid_saves_to_a_bucket_and_keeps_the_winner(store):
    flags = finetune_flags(f"--cloze-eval --epochs 1 --save {store.url}/ck").replace("--lr 1e-2", "")
    launch(
        commands.main, 1, ["grid", *flags.split(), "--lr", "1e-2", "1e-3", "--seed", "1", "--keep", "winner"]
    ).succeeded()
    assert [key.split("/")[1] for key in store.keys("ck/glm/") if key.endswith("manifest.json")] == ["best"]


@pytest.mark.gpu
def test_the_gpu_path_saves_to_a_bucket_and_resumes(store):
    flags = f"--train-iters 3 {EVERY_STEP} --bf16 --async-save --deterministic"
    with on_gpus():
        pretrain(f"{flags} --save {store.url}/ck --exit-interval 2", RANKS, own_disk).succeeded()
        pretrain(f"{flags} --save {store.url}/ck", RANKS, own_disk).succeeded()
        pretrain(f"{flags} --summary-dir unbroken", RANKS).succeeded()
    assert_same_files(store.download("ck/glm/3", "copy"), "ck/glm/3")


@pytest.mark.long
@on_both_servers
def test_two_launchers_with_separate_disks_are_killed_and_resume(store, monkeypatch, tmp_path):
    flags = pretrain_flags(f"--train-iters 12 {EVERY_STEP} --keep-last 2 --bf16 --zero-stage 2")
    with started(run_program, 2, "pretrain", flags) as job:
        job.finish().succeeded()

    def nodes():
        launcher = f"torch.distributed.run --nnodes 2 --nproc_per_node 1 {address()}"
        for node in range(2):
            home = tmp_path / f"node-{node}"
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            shutil.copy(tmp_path / "corpus.txt", home)
            with monkeypatch.context() as patch:
                patch.chdir(home)
                patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
                yield start(
                    f"{launcher} --node_rank {node} -m", ["mastercopy", "pretrain"], f"{flags} --save {store.url}/ck"
                )

    for victim, request in enumerate(["PUT ck/glm/3/optimizer.safetensors", "PUT ck/glm/7/manifest.json"]):
        launchers = list(nodes())
        while request not in store.requests:
            assert launchers[0].poll() is None, launchers[0].stdout.read()
            time.sleep(0.002)
        pid = launchers[victim].pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
        for launcher in launchers:
            launcher.communicate(timeout=400)
            assert launcher.returncode
        assert whole_iterations(store)
    assert "Continuing" in "".join(map(output_of, list(nodes())))
    assert_same_files(store.download("ck/glm/12", "copy"), "ck/glm/12")
    assert s3.files_on_disk("node-0/disk") == s3.files_on_disk("node-1/disk") == []
