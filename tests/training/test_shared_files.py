"""Frozen tensors are written once, and every checkpoint stays whole."""

import errno
import json
import os
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import mastercopy
from mastercopy import CheckpointError
from mastercopy.checkpoint import frozen_files, saving
from mastercopy.live.wrappers import unwrap
from tests.support import llamas
from tests.support.programs import SHAPE, assert_same_tensors, finetune, manifest, pretrain, tool, weights
from training.checkpointer import Checkpointer
from utils import open_source

FROZEN = "model-00001-of-00002.safetensors"
RUN = Path("ck/glm")


def run(flags="", ranks=1, prepare=None):
    if not Path("base").exists():
        llamas.save("llama2", "base", torch.bfloat16)
    flags = f"--load-pretrained base --lora-rank 2 --save-interval 1 --train-iters 4 --eval-iters 0 {flags}"
    return pretrain(flags, ranks, prepare, shape="").succeeded()


def copies(*tags):
    """For each tag, which of the distinct frozen files it has."""
    inodes = [(RUN / str(tag) / FROZEN).stat().st_ino for tag in tags]
    return [list(dict.fromkeys(inodes)).index(inode) for inode in inodes]


def assert_whole(*folders):
    base = {name: value.float() for name, value in weights("base").items()}
    for folder in folders:
        folder = RUN / str(folder)
        assert tool("verify", folder)["whole"]
        assert_same_tensors({name: weights(folder)[name] for name in base}, base)
        assert manifest(folder)["widened"] == sorted(base)


def _after_save(iteration, action):
    save = Checkpointer.save

    def then_act(saver, *args, **keywords):
        save(saver, *args, **keywords)
        saver.wait()
        if saver.progress.iteration == iteration and os.environ["RANK"] == "0":
            action(saver)

    Checkpointer.save = then_act


def _flip_a_byte(_=None, tag=2):
    """As a careless tool would do it: the size and the mtime stay."""
    path = RUN / str(tag) / FROZEN
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-5, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--bf16"), (2, "--zero-stage 3 --fp16 --async-save")])
def test_later_tags_link_one_file_across_a_resume_and_outlive_each_other(ranks, flags):
    for _ in range(2):
        run(f"{flags} --resume --exit-interval 2", ranks)
    assert copies(1, 2, 3, 4) == [0, 0, 0, 0]
    index = json.loads((RUN / "4/model.safetensors.index.json").read_text())["weight_map"]
    assert {name for name, file in index.items() if file == FROZEN} == weights("base").keys()
    assert manifest(RUN / "4")["shared"] == [FROZEN]
    shutil.rmtree(RUN / "1")
    shutil.move(RUN / "2", "ck/moved")
    shutil.copytree(RUN / "3", "ck/copied")
    assert_whole("../moved", "../copied", 3, 4)


def _counting_checks():
    checked, check = [], frozen_files.manifest.check_file
    frozen_files.manifest.check_file = lambda path, *more: checked.append(str(path)) or check(path, *more)
    return checked


def test_linking_and_pruning_cause_no_reading():
    assert run("--keep-last 1", prepare=_counting_checks).values == [[]]
    assert [path.name for path in RUN.glob("[0-9]*")] == ["4"]
    assert_whole(4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_damaged_file_is_never_linked_again(ranks):
    output = run(ranks=ranks, prepare=partial(_after_save, 2, _flip_a_byte)).output
    assert output.count("is damaged, so it is written afresh") == 1
    assert copies(1, 2, 3, 4) == [0, 0, 1, 1]
    assert_whole(3, 4)
    os.rename("base", "moved")
    pretrain("--load ck/glm/2 --train-iters 4 --experiment-name x", shape="").refused("may link the same file")
    os.rename("moved", "base")
    shutil.copyfile(RUN / "3" / FROZEN, RUN / "2" / FROZEN)  # as the warning advises
    assert_whole(1, 2)


@pytest.mark.parametrize(
    "damage", [_flip_a_byte, lambda: os.truncate(RUN / "2" / FROZEN, 9), (RUN / "2" / FROZEN).unlink]
)
def test_a_damaged_file_is_mended_from_the_base_and_from_no_other_model(damage):
    run("--exit-interval 2")
    damage()
    before = [path.read_bytes() for path in RUN.glob(f"*/{FROZEN}")]
    os.rename("base", "moved")
    llamas.save("llama2", "base")  # it is not rounded
    with pytest.raises(CheckpointError, match="--resume mends it"):
        open_source("ck/glm/2")
    assert [path.read_bytes() for path in RUN.glob(f"*/{FROZEN}")] == before
    assert "Continuing ck/glm/2 " in run("--resume --load-pretrained moved", 2).output
    shutil.rmtree("base")
    os.rename("moved", "base")
    assert_whole(1, 2, 3, 4)


def _sharing_small_files():
    saving._SMALLEST_SHARED_BYTES = 2000


def test_a_damaged_tokenizer_a_grown_table_and_an_object_in_a_bucket_are_mended_too(store):
    pretrain("--train-iters 1 --experiment-name base", shape=SHAPE).succeeded()
    flags = "--load-pretrained ck/base --block-lm --lora-rank 2 --max-position-embeddings 80 --train-iters 1"
    pretrain(f"{flags} --save {store.url}/ck", 1, _sharing_small_files, shape="").succeeded()
    store.put(f"ck/glm/1/{FROZEN}", b"cut short")
    tool("export", f"{store.url}/ck/glm", "exported", "--format", "safetensors")
    assert tool("verify", f"{store.url}/ck/glm")["whole"]

    run("--exit-interval 1", prepare=_sharing_small_files)
    assert "tokenizer.json" in manifest(RUN / "1")["shared"]
    (RUN / "1/tokenizer.json").write_text("{}")
    open_source("ck/glm")
    assert_whole(1)


def test_no_checkpoint_comes_to_depend_on_a_symbolic_link():
    run("--exit-interval 2")
    (RUN / "2" / FROZEN).unlink()
    (RUN / "2" / FROZEN).symlink_to(f"../1/{FROZEN}")  # as a de-duplicator leaves it
    shutil.copytree(RUN / "2", RUN / "kept", symlinks=True)
    run("--resume --keep-last 2 --exit-interval 3")
    assert_whole(2, 3, "kept")
    os.rename(RUN / "3" / FROZEN, "annexed")
    (RUN / "3" / FROZEN).symlink_to(Path("annexed").absolute())
    run("--resume --keep-last 9")
    os.unlink("annexed")
    assert_whole(2, 4)


def _rotting():
    """The disk damages the file, and its stamp does not show it."""
    frozen_files.SECONDS_BETWEEN_SCRUBS = 0
    of = frozen_files.Stamp.of
    frozen_files.Stamp.of = lambda path: of(path)._replace(ctime=0)
    _after_save(1, partial(_flip_a_byte, tag=1))
    start = threading.Thread.start
    threading.Thread.start = lambda thread: (start(thread), "scrub" in thread.name and thread.join())


def test_damage_that_leaves_no_trace_is_found_in_the_background():
    run(prepare=_rotting)
    assert copies(1, 2, 3, 4) == [0, 0, 1, 1]
    assert_whole(3, 4)


def _remove(*tags):
    return partial(_after_save, 2, partial(_removing, tags))


def _removing(tags, _):
    for tag in tags:
        shutil.rmtree(RUN / str(tag))


def test_tags_may_be_deleted_during_the_run():
    run(prepare=_remove(2))
    assert copies(1, 3, 4) == [0, 0, 0]
    assert_whole(1, 3, 4)
    shutil.rmtree("ck")
    run(prepare=_remove(1, 2))
    assert copies(3, 4) == [0, 0]
    assert_whole(3, 4)


def _without_links():
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    os.link = refuse


def test_a_file_system_without_hard_links_gets_copies():
    run(prepare=_without_links)
    assert copies(1, 2, 3, 4) == [0, 1, 2, 3]
    assert_whole(1, 2, 3, 4)


def _decay_a_frozen_weight(saver):
    unwrap(saver.state.model).lm_head.weight.data *= 0.5


def test_a_frozen_tensor_that_has_changed_is_written_again():
    run(prepare=partial(_after_save, 2, _decay_a_frozen_weight))
    assert copies(1, 2, 3, 4) == [0, 0, 1, 1]
    assert torch.equal(weights(RUN / "4")["lm_head.weight"], weights(RUN / "2")["lm_head.weight"] / 2)


def _protect(_):
    for path in (*(RUN / "1").iterdir(), RUN / "1"):
        path.chmod(path.stat().st_mode & ~0o222)


def test_protecting_one_tag_does_not_keep_the_others():
    run("--keep-last 1", prepare=partial(_after_save, 1, _protect))
    assert sorted(path.name for path in RUN.glob("[0-9]*")) == ["1", "4"]
    assert_whole(1, 4)


def test_best_shares_the_file_too():
    llamas.save("llama2", "base", torch.bfloat16)
    finetune("--load-pretrained base --lora-rank 2 --cloze-eval --epochs 3", shape="").succeeded()
    assert copies("best", 6, 12, 18) == [0, 0, 0, 0]
    assert_whole("best")


def test_the_library_still_writes_one_model_file():
    model = torch.nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    mastercopy.save("saved", model)
    assert [path.name for path in Path("saved").glob("model*")] == ["model.safetensors"]
