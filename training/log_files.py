"""The files of a run's summary folder. They are written by rank 0 alone."""

import json
import math
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mastercopy import ranks
from mastercopy.disk import replace_text, unused_name
from mastercopy.locking import FolderLock

METRICS, VALIDATIONS, RESULTS, FINAL_RESULTS = "metrics.jsonl", "validation.jsonl", "results.json", "test_results.json"
CONFIG, PROVENANCE = "config.json", "provenance.json"
_OUTPUTS = (CONFIG, PROVENANCE, METRICS, VALIDATIONS, RESULTS, FINAL_RESULTS, "events.out.tfevents.*")


class LogFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events: Any = None
        self._open = ExitStack()
        self.lock = self._open.enter_context(FolderLock(folder / ".logs.lock"))

    def are_of_another_run(self, save: str | None) -> bool:
        """Runs of one name share this folder, whichever their --save."""
        try:
            theirs = json.loads((self.folder / CONFIG).read_text())["save"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False
        return not (theirs and save) or (os.path.exists(theirs) and not os.path.samefile(theirs, save))

    def move_aside(self) -> None:
        """For a run that is not the one that wrote here."""
        earlier = [path for pattern in _OUTPUTS for path in self.folder.glob(pattern)]
        if any(path.name in (METRICS, VALIDATIONS, RESULTS, FINAL_RESULTS) for path in earlier):
            target = self._superseded()
            for path in earlier:
                os.rename(path, target / path.name)

    def rewind(self, iteration: int, keep_copy: bool) -> None:
        """The iterations after the checkpoint are about to be made again, and the results with them."""
        present = [self.folder / name for name in (METRICS, VALIDATIONS, RESULTS, FINAL_RESULTS)]
        present = [path for path in present if path.exists()]
        logs = {
            path: path.read_text(errors="replace").splitlines(keepends=True)
            for path in present
            if path.suffix == ".jsonl"
        }
        goes_back = any(_iteration_of(line) > iteration for lines in logs.values() for line in lines)
        if (keep_copy and goes_back) or self.folder / FINAL_RESULTS in present:
            target = self._superseded()
            for path in present:
                shutil.copy(path, target)
        for path in present:
            if path in logs:
                replace_text(path, "".join(line for line in logs[path] if _iteration_of(line) <= iteration))
            else:
                path.unlink()

    def _superseded(self) -> Path:
        target = unused_name(self.folder, "superseded")
        target.mkdir()
        ranks.log(f"Notice: the earlier logs and results are kept in {target}.")
        return target

    def start_events(self, first_iteration: int) -> None:
        try:
            # SummaryWriter writes from a thread, and hangs the caller if that dies of a full disk.
            from tensorboardX.event_file_writer import EventsWriter
        except ImportError:
            ranks.log(f"Notice: tensorboardX is not installed, so there are no TensorBoard events, only {METRICS}.")
            return
        self._events = EventsWriter(str(self.folder.absolute() / "events"))
        self._open.callback(self._events.close)
        self._event(first_iteration, session_log={"status": "START"})  # TensorBoard drops what it has from here on

    def _event(self, iteration: int, **content: Any) -> None:
        if self._events is None:
            return
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=iteration, **content))
        self._events.flush()

    def plot(self, iteration: int, scalars: Mapping[str, float]) -> None:
        values = [
            {"tag": f"Train/{name}", "simple_value": value} for name, value in scalars.items() if math.isfinite(value)
        ]
        self._event(iteration, summary={"value": values})

    def append(self, name: str, line: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def close(self) -> None:
        with suppress(OSError):  # every event was flushed, and a failure reported, as it was written
            self._open.close()


def _iteration_of(line: str) -> float:
    try:
        return json.loads(line)["iteration"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):  # a line that a crash cut short
        return math.inf
