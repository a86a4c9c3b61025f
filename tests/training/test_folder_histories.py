"""A stateful property test: the real program, in a run folder with which its user does as they please.

The witness knows a run by its learning rate, and a checkpoint by its files. It uses none of the product's code.
"""

import json
import os
import random
import re
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import filesystems
from tests.support.programs import SHAPE, pretrain

FOLDER = Path("ck/glm")
FLAGS = "--train-iters 999 --save-interval 1 --eval-iters 0 --batch-size 1 --lr-decay-style constant"
RATES = (1e-2, 2e-2, 3e-2)  # of the folder's first run, of the one that overwrites it, and of a stranger
STEPS, MOST_ITERATIONS = 16, 24


class Found(NamedTuple):
    path: Path
    rate: float
    iteration: int
    is_protected: bool


def read(path):
    """The checkpoint in a folder, if it is whole."""
    try:
        content = json.loads((path / "manifest.json").read_text())
        if any((path / name).stat().st_size != entry["bytes"] for name, entry in content["files"].items()):
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    record = content["record"]
    return Found(path, record["flags"]["lr"], record["iteration"], not path.stat().st_mode & 0o200)


def published():
    """Every whole checkpoint, by what neither a move changes nor a copy keeps."""
    folders = [file.parent for root in ("ck", "elsewhere") for file in Path(root).rglob("manifest.json")]
    whole = filter(None, (read(folder) for folder in folders if not re.search(r"\.(partial|retired)", folder.name)))
    return {((each.path / "manifest.json").stat().st_ino, each.rate, each.iteration): each for each in whole}


def visible():
    return [found for path in sorted(FOLDER.glob("[!.]*")) if (found := read(path))]


def train(flags, prepare=None):
    return pretrain(f"{FLAGS} {flags}", 1, prepare, shape=f"{SHAPE} --num-layers 1")


def _as_a_user(kill_at):
    filesystems.obey_permissions()
    if kill_at:
        filesystems.kill_before_change(kill_at, "ck")


class History:
    def __init__(self, seed, references):
        self.rng, self.references, self.rate = random.Random(seed), references, RATES[0]
        self.serial = count()
        Path("elsewhere").mkdir()
        self.run("--resume")

    def own(self):
        return [each for each in visible() if each.rate == self.rate]

    def free_name(self):
        latest = max((each.iteration for each in visible()), default=0)
        while True:
            name = self.rng.choice([latest + 1, latest + 2, 20261225 + next(self.serial), f"keep-{next(self.serial)}"])
            if not os.path.lexists(FOLDER / str(name)):
                return FOLDER / str(name)

    def a_checkpoint(self):
        real = sorted((each for each in visible() if not each.path.is_symlink()), key=lambda each: each.iteration)
        return self.rng.choice([*real, real[-1]]).path if real else None

    # What the user does

    def copy(self, path):
        shutil.copytree(path, self.free_name())

    def rename(self, path):
        path.rename(self.free_name())

    def link(self, path):
        self.free_name().symlink_to(self.rng.choice([path.name, path.absolute()]))

    def move_and_link(self, path):
        if not read(path).is_protected:
            path.symlink_to(path.rename(f"elsewhere/{next(self.serial)}").absolute())

    def protect(self, path):
        filesystems.write_protect(path)

    def add_a_stranger(self, _):
        shutil.copytree(self.references / str(RATES[2]) / str(self.rng.randint(1, 9)), self.free_name())

    def add_a_run_below(self, _):
        shutil.copytree(self.references / str(RATES[2]) / "1", self.free_name() / "1")

    def add_a_dangling_link(self, _):
        self.free_name().symlink_to("../../unmounted")

    def lose_the_tracker(self, _):
        (FOLDER / "latest_checkpointed_iteration.txt").unlink(missing_ok=True)

    def obstacles(self):
        """What a resume may stop for."""
        strangers = [each.path for each in visible() if each.rate != self.rate and each.path.name.isdecimal()]
        tracker = FOLDER / "latest_checkpointed_iteration.txt"
        tracked = read(FOLDER / tracker.read_text()) if tracker.exists() else None
        renamed = [each for each in self.own() if each.path.name.lstrip("0") != str(each.iteration)]
        ahead = [each.path for each in renamed if tracked and each.iteration > tracked.iteration]
        return strangers + ahead + [path for path in FOLDER.iterdir() if not path.exists()]

    # What the program does

    def resume(self, _):
        self.run("--resume")

    def resume_and_be_killed(self, _):
        self.run("--resume", kill_at=self.rng.randint(1, 30))

    def resume_without_permission(self, path):
        self.run("--resume", unreadable=path if path.name.isdecimal() else None)

    def overwrite(self, _):
        if self.rate == RATES[0]:
            self.rate = RATES[1]
            self.run("--overwrite", kill_at=self.rng.choice([None, self.rng.randint(1, 12)]))
            if not self.own():
                self.run("--overwrite")

    def run(self, mode, kill_at=None, unreadable=None):
        latest = max((each.iteration for each in self.own()), default=0) if mode == "--resume" else 0
        if latest + 2 > MOST_ITERATIONS:
            return
        keep = self.rng.choice([None, 1, 2, 3])
        flags = f"{mode} --lr {self.rate} --exit-interval {latest + 2} --keep-last {keep or 999}"
        before, obstacles = published(), self.obstacles() if FOLDER.exists() else []
        outcome = self.launch(flags, kill_at, unreadable)
        print(flags, kill_at, unreadable, outcome.statuses, sorted(os.listdir(FOLDER)) if FOLDER.exists() else [])
        after = published()
        for lost in (before[key] for key in before.keys() - after.keys()):
            later = {each.iteration for each in after.values() if each.rate == self.rate}
            assert keep, lost
            assert (lost.rate, lost.is_protected) == (self.rate, False), lost
            assert (lost.path.parent, int(lost.path.name)) == (FOLDER, lost.iteration), "it was the user's own copy"
            assert sum(iteration > lost.iteration for iteration in later) >= keep, lost
        if outcome.statuses == [1]:
            outcome.refused()
            assert mode == "--resume", outcome.output
            assert obstacles or unreadable, outcome.output
            assert after == before
            for path in obstacles:
                path.unlink() if path.is_symlink() else self.take_away(path)
            return
        steps = [int(number) for number in re.findall(r"^iteration (\d+)/", outcome.output, re.M)]
        assert steps == [latest + 1, latest + 2][: len(steps)], outcome.output
        if outcome.statuses != [-signal.SIGKILL]:
            outcome.succeeded()
            newest = max(self.own(), key=lambda each: each.iteration)
            reference = self.references / str(self.rate) / str(latest + 2)
            for name in ("model.safetensors", "optimizer.safetensors"):
                assert (newest.path / name).read_bytes() == (reference / name).read_bytes()

    def take_away(self, path):
        path.chmod(0o755)
        path.rename(f"elsewhere/{next(self.serial)}")

    @staticmethod
    def launch(flags, kill_at, unreadable):
        if not unreadable:
            return train(flags, partial(_as_a_user, kill_at))
        descriptor, mode = os.open(unreadable, os.O_RDONLY), unreadable.stat().st_mode
        os.fchmod(descriptor, 0)
        try:
            return train(flags, partial(_as_a_user, kill_at))
        finally:
            os.fchmod(descriptor, mode)
            os.close(descriptor)

    def step(self):
        edits = [self.copy, self.rename, self.link, self.move_and_link, self.protect, self.add_a_stranger]
        edits += [self.add_a_run_below, self.add_a_dangling_link, self.lose_the_tracker, self.copy, self.rename]
        runs = [self.resume, self.resume_and_be_killed] * 3 + [self.resume_without_permission, self.overwrite]
        action, path = self.rng.choice(edits + runs), self.a_checkpoint()
        print(action.__name__, path)
        if path or action == self.resume:
            action(path)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 100), marks=pytest.mark.long)], ids=["few", "many"])
def test_no_history_loses_a_checkpoint_or_resumes_the_wrong_one(seeds, monkeypatch):
    for rate in RATES:
        train(f"--save unbroken --experiment-name {rate} --lr {rate} --exit-interval {MOST_ITERATIONS}").succeeded()
    home = Path.cwd()
    for seed in seeds:
        print("seed", seed)
        (home / str(seed)).mkdir()
        monkeypatch.chdir(home / str(seed))
        shutil.copy(home / "corpus.txt", ".")
        history = History(seed, home / "unbroken")
        for _ in range(STEPS):
            history.step()
        history.resume(None)
