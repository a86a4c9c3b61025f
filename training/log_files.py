"""The logs, results and TensorBoard events in a run's summary folder. Only rank 0 writes them."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mastercopy.errors import url_scheme
from mastercopy.runtime import ranks
from mastercopy.storage.disk import replace_text, unused_name
from mastercopy.storage.locking import FolderLock

METRICS, VALIDATIONS, RESULTS, FINAL_RESULTS = "metrics.jsonl", "validation.jsonl", "results.json", "test_results.json"
CONFIG, PROVENANCE, DIGESTS = "config.json", "provenance.json", "digests.jsonl"
_LOGS_AND_RESULTS = (METRICS, DIGESTS, VALIDATIONS, RESULTS, FINAL_RESULTS)
_PREDICTIONS = (
    "*-dev.jsonl",
    "*-test.jsonl",
    "*.jsonl.hyps",
    "*.jsonl.refs",
    "report.txt",
    "report.json",
    "report.png",
)
_OUTPUTS = (CONFIG, PROVENANCE, *_LOGS_AND_RESULTS, *_PREDICTIONS, "events.out.tfevents.*")


class LogFiles:
    """Writes a run's log and result files, and locks their folder until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events: Any = None
        self._resources = ExitStack()
        self.lock = self._resources.enter_context(FolderLock(folder / ".logs.lock"))

    def belong_to_another_run(self, save: str | None) -> bool:
        """Return whether the files here may be from a run with a different --save, or from an evaluation.

        Runs with the same name share this folder, whatever their --save.
        """
        try:
            config = json.loads((self.folder / CONFIG).read_text())
            recorded = config["save"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False
        if config.get("epochs") == 0:
            return True
        if url_scheme(recorded) or url_scheme(save):
            return str(recorded).rstrip("/") != str(save).rstrip("/")
        return not (recorded and save) or (os.path.exists(recorded) and not os.path.samefile(recorded, save))

    def move_aside(self) -> None:
        """Move an earlier run's files to a new `superseded-N` folder, if it left any logs or results."""
        earlier = self._matching(_OUTPUTS)
        if any(path.name in _LOGS_AND_RESULTS for path in earlier):
            target = self._new_superseded_folder()
            for path in earlier:
                os.rename(path, target / path.name)

    def rewind(self, iteration: int, owes_validation: bool, keep_copy: bool) -> None:
        """Drop the log lines after `iteration` and delete the results, since the run is about to repeat them.

        First back up the files to `superseded-N` if final results exist, or if `keep_copy` and lines would be lost.
        """
        present = [self.folder / name for name in _LOGS_AND_RESULTS if (self.folder / name).exists()]
        log_paths = [path for path in present if path.suffix == ".jsonl"]
        logs = {path: path.read_text(errors="replace").splitlines(keepends=True) for path in log_paths}
        goes_back = any(_iteration_of(line) > iteration for lines in logs.values() for line in lines)
        if (keep_copy and goes_back) or self.folder / FINAL_RESULTS in present:
            target = self._new_superseded_folder()
            for path in present:
                shutil.copy(path, target)
            for path in self._matching(_PREDICTIONS):
                os.rename(path, target / path.name)
        for path in present:
            if path in logs:
                last = iteration - 1 if owes_validation and path.name == VALIDATIONS else iteration
                replace_text(path, "".join(line for line in logs[path] if _iteration_of(line) <= last))
            else:
                path.unlink()

    def _matching(self, patterns: Sequence[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.folder.glob(pattern)]

    def _new_superseded_folder(self) -> Path:
        target = unused_name(self.folder, "superseded")
        target.mkdir()
        ranks.log(f"Notice: the earlier logs and results are kept in {target}.")
        return target

    def start_events(self, first_iteration: int) -> None:
        try:
            # Avoid SummaryWriter: it hangs the caller if a full disk kills its writer thread.
            from tensorboardX.event_file_writer import EventsWriter
        except ImportError:
            ranks.log(f"Notice: tensorboardX is not installed, so there are no TensorBoard events, only {METRICS}.")
            return
        self._events = EventsWriter(str(self.folder.absolute() / "events"))
        self._resources.callback(self._events.close)
        self._write_event(first_iteration, session_log={"status": "START"})  # hides older events from this step on

    def _write_event(self, iteration: int, **content: Any) -> None:
        if self._events is None:
            return
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=iteration, **content))
        self._events.flush()

    def write_scalars(self, iteration: int, scalars: Mapping[str, float]) -> None:
        finite = {name: value for name, value in scalars.items() if math.isfinite(value)}
        values = [{"tag": f"Train/{name}", "simple_value": value} for name, value in finite.items()]
        self._write_event(iteration, summary={"value": values})

    def append(self, name: str, line: Mapping[str, Any]) -> None:
        """Append a JSON line to the file `name`, with null in place of NaN and infinity."""
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def close(self) -> None:
        with suppress(OSError):  # each write was already flushed, and its errors reported
            self._resources.close()


class DigestLog(NamedTuple):
    path: str
    digests: list[tuple[int, str]]  # each iteration with its digest
    config: dict[str, Any]  # the config.json beside it, which has the flags of the run's last start


def digest_logs(folder: Path) -> Iterator[DigestLog]:
    """Yield each log of digests in a summary folder, the newest first."""
    superseded = sorted(folder.glob(f"superseded-*/{DIGESTS}"), key=lambda path: path.stat().st_mtime, reverse=True)
    for path in filter(Path.is_file, [folder / DIGESTS, *superseded]):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        whole = [json.loads(line) for line in lines if _iteration_of(line) < math.inf]
        config = {}
        with suppress(FileNotFoundError, ValueError):
            config = json.loads(path.with_name(CONFIG).read_text())
        yield DigestLog(str(path), [(line["iteration"], line["digest"]) for line in whole], config)


def _iteration_of(line: str) -> float:
    """Return the iteration of a log line, or infinity if the line is incomplete, so that `rewind` drops it."""
    try:
        return json.loads(line)["iteration"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):  # a line that a crash cut short
        return math.inf
