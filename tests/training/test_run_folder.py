"""Pruning, protected checkpoints and network file systems: a save neither destroys nor blocks."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from torch import nn

from arguments import get_args
from mastercopy.checkpoint.reading import NativeCheckpoint
from pretrain_gpt2 import initialize_distributed
from tests.support import filesystems, spies
from tests.support.launch import launch, started
from tests.support.programs import finetune, pretrain, pretrain_flags, run_program
from utils import save_checkpoint

RUN = "--train-iters 4 --save-interval 1 --eval-iters 0 --keep-last 1 --resume"


def folders():
    return sorted(path.name for path in Path("ck/glm").iterdir() if path.is_dir())


def test_a_rolling_checkpoint_does_not_count_among_the_last():
    finetune("--epochs 6 --batch-size 21 --save-epoch 2 --keep-last 2 --resume --exit-interval 5").succeeded()
    assert folders() == ["2", "4", "5", "best"]


def test_a_write_protected_checkpoint_is_kept_and_stops_nothing():
    pretrain(f"{RUN} --exit-interval 1").succeeded()
    filesystems.write_protect("ck/glm/1")
    outcome = pretrain(f"{RUN} --exit-interval 3", 1, filesystems.obey_permissions).succeeded()
    assert outcome.output.count("ck/glm/1 is write-protected, and is not pruned") == 1
    pretrain(RUN).succeeded()  # root could delete it
    assert folders() == ["1", "4"]
    assert NativeCheckpoint(Path("ck/glm/1")).record["iteration"] == 1


def _deleting_fails():
    unlink = os.unlink

    def patched(path, **keywords):
        if str(path).endswith(".safetensors"):
            raise OSError(errno.EIO, "Input/output error")
        unlink(path, **keywords)

    os.unlink = patched


def test_a_failure_to_prune_is_a_warning_and_the_next_start_tidies_up():
    outcome = pretrain(f"{RUN} --exit-interval 3 --async-save", 2, _deleting_fails).succeeded()
    assert "could not be deleted" in outcome.output
    pretrain(RUN).succeeded()
    assert folders() == ["4"]


@pytest.mark.parametrize("behaviour", [filesystems.like_nfs, filesystems.like_smb])
def test_a_resumed_run_prunes_on_a_network_file_system(behaviour):
    pretrain(f"{RUN} --exit-interval 1", 2).succeeded()
    assert "WARNING" not in pretrain(RUN, 2, behaviour).succeeded().output
    assert folders() == ["4"]


def _remove_the_folders_after_a_step():
    def remove(trainer):
        if trainer.progress.iteration == 2:
            shutil.rmtree("ck")

    spies.after("step", remove)


def test_a_run_folder_that_is_removed_comes_back_locked():
    flags = f"{RUN} --train-iters 100000"
    with started(run_program, 1, "pretrain", pretrain_flags(flags), _remove_the_folders_after_a_step) as job:
        job.wait_for_output("Saved ck/glm/3")
        pretrain(f"{RUN} --summary-dir elsewhere").refused("ck/glm is in use by another job")


@pytest.mark.parametrize(
    "flag",
    ["--save", "--summary-dir", "--cache-dir", "--load", "--load-pretrained", "--train-data", "--deepspeed_config"],
)
def test_a_url_is_refused_without_its_password(flag):
    before = sorted(Path().iterdir())
    line = pretrain(f"--train-iters 1 {flag} s3://me:secret@bucket/x").refused("URL", "s3://")
    assert "secret" not in line
    assert sorted(Path().iterdir()) == before


def _save_under_the_numbers_of_epochs():
    args = get_args(["--save", "ck", "--experiment-name", "glm", "--keep-last", "1"])
    initialize_distributed(args)
    for epoch in (1, 2, 3, 3):
        save_checkpoint(100 * epoch, nn.Linear(2, 2), None, None, args, tag=str(epoch))


def test_a_scripts_own_numbers_are_pruned_and_replaced():
    launch(_save_under_the_numbers_of_epochs, 1).succeeded()
    assert folders() == ["3"]


def _another_run_moves_in():
    def swap(trainer):
        if trainer.progress.iteration == 2:
            os.rename("ck/glm", "ck/moved")
            os.rename("ck/other", "ck/glm")

    spies.after("step", swap)


def test_a_run_does_not_save_among_the_checkpoints_of_one_that_took_its_place():
    pretrain(f"{RUN} --experiment-name other").succeeded()
    pretrain(RUN, 1, _another_run_moves_in).refused("ck/glm now holds another run")
    assert folders() == ["4"]


def test_a_padded_copy_is_kept_and_a_link_follows_its_checkpoint_aside():
    pretrain(f"{RUN} --exit-interval 1").succeeded()
    shutil.copytree("ck/glm/1", "ck/glm/001")
    pretrain(RUN).succeeded()
    assert folders() == ["001", "4"]
    Path("ck/glm/good").symlink_to("4")
    pretrain("--train-iters 4 --overwrite").succeeded()
    assert Path("ck/glm/good").resolve() == Path("ck/glm/superseded-1/4").resolve()
