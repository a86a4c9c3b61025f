"""What the library publishes opens, and takes the place of nothing that it should not."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import commands
import mastercopy
import mastercopy.hf
from mastercopy.storage import atomic_folder, manifest
from tests.support import filesystems
from tests.support.launch import launch


@pytest.mark.parametrize("is_indented", [False, True], ids=["too large", "too large once it is indented"])
def test_a_checkpoint_that_would_not_open_replaces_nothing(is_indented):
    extra = ["x" * (63 << 20), [0] * (1 << 18)] if is_indented else "x" * (65 << 20)
    model = nn.Linear(2, 2)
    mastercopy.save("ck", model, extra="good")
    with pytest.raises(mastercopy.CheckpointError, match=f"{manifest.MAX_BYTES >> 20} MiB"):
        mastercopy.save("ck", model, extra=extra)
    assert mastercopy.load("ck", model) == "good"
    assert list(Path().glob(".ck*")) == []


def _save_again_and_again():
    """The two processes share no process group."""
    model, value = nn.Linear(200, 200), int(os.environ.pop("RANK"))
    os.environ["WORLD_SIZE"] = "1"
    nn.init.constant_(model.weight, value)
    Path(f"ready-{value}").touch()
    while len(list(Path().glob("ready-*"))) < 2:
        pass
    for _ in range(20):
        mastercopy.save("ck", model, extra=value)


def test_two_savers_on_one_path_take_turns():
    launch(_save_again_and_again, 2).succeeded()
    model = nn.Linear(200, 200)
    value = mastercopy.load("ck", model)
    assert torch.all(model.weight == value)
    assert list(Path().glob(".ck*")) == []


def test_a_write_protected_checkpoint_is_not_replaced():
    model = nn.Linear(2, 2)
    mastercopy.save("ck", model, extra="kept")
    filesystems.write_protect("ck")
    with pytest.raises(mastercopy.CheckpointError, match="write-protected"):
        mastercopy.save("ck", model)
    assert mastercopy.load("ck", model) == "kept"


def test_a_new_folder_never_replaces_files_and_leaves_nothing_beside_it():
    def write(meanwhile=lambda: None):
        with atomic_folder.whole_or_absent(Path("parent/out")) as folder:
            (folder / "ours").touch()
            meanwhile()

    Path("parent/out").mkdir(parents=True)
    with pytest.raises(OSError, match=r"not empty|exists"):
        write(meanwhile=Path("parent/out/theirs").touch)
    assert sorted(path.name for path in Path("parent").rglob("*")) == ["out", "theirs"]
    Path("parent/out/theirs").unlink()
    write()
    assert sorted(path.name for path in Path("parent").rglob("*")) == ["ours", "out"]


@pytest.mark.parametrize("url", ["s3://", Path("gs://bucket/x"), "HTTPS://key@127.0.0.1/x", "zip::s3://bucket/x"])
def test_no_url_becomes_a_local_folder(url):
    model = nn.Linear(2, 2)
    mastercopy.save("ck", model)
    Path("s3:").mkdir()  # as the first release left one
    before = sorted(Path().rglob("*"))
    for call in (mastercopy.save, mastercopy.load):
        with pytest.raises(mastercopy.CheckpointError, match="is a URL"):
            call(url, model)
    for command in (
        ["export", "ck", url, "--format", "safetensors"],
        ["import", "ck", url],
        ["inspect", url],
        ["demo", url],
        ["selftest", "--save", url],
        ["grid", "--summarize", url],
    ):
        with pytest.raises(SystemExit, match="is a URL"):
            commands.main(list(map(str, command)))
    assert sorted(Path().rglob("*")) == before


def test_the_transformers_trainer_refuses_urls():
    def trainer(output):
        return mastercopy.hf.Trainer(nn.Linear(2, 2), transformers.TrainingArguments(output, use_cpu=True))

    for call in (trainer, trainer("out").save_model, trainer("out").train):
        with pytest.raises(mastercopy.CheckpointError, match="is a URL"):
            call("s3://bucket/x")
    assert not Path("s3:").exists()


def test_control_characters_in_names_stay_text(capsys):
    name, escaped = "a\x1b[2J\nerror: forged", r"a\u001b[2J\u000aerror: forged"
    mastercopy.save(name, nn.ModuleDict({name: nn.Linear(2, 2)}))
    with pytest.raises(mastercopy.CheckpointError) as error:
        mastercopy.load(name, nn.Linear(2, 2))
    assert str(error.value).count(escaped) == 3
    for command in (
        ["inspect", name],
        ["verify", name],
        ["export", name, f"{name}-out", "--trainable-only", "--format", "safetensors"],
    ):
        commands.main(command)
        printed = capsys.readouterr().out
        assert escaped in printed
        assert "\x1b" not in printed
        assert "\nerror" not in printed
