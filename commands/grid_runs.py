"""Finding finished runs, and reading their settings and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_utils.json_files import read_object
from mastercopy.errors import MastercopyError, printable

FINAL_RESULTS = "test_results.json"


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    results: dict[str, Any]
    provenance: dict[str, Any]  # empty for a run of the first release, or of the 2021 code
    fixes_global_batch: bool  # whether it was started with --global-batch-size

    def learnt_nothing(self) -> bool:
        """Return whether no update changed the run's weights."""
        if self.provenance:
            return self.provenance.get("updates") == 0
        log = self.folder / "log.txt"
        return log.is_file() and b"nothing was learnt" in log.read_bytes()


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read the finished runs. Each path is a run's folder, or a folder of such folders."""
    found: list[Path] = []
    for path in paths:
        inside = [path] if _has_results(path) else sorted(filter(_has_results, path.glob("*/")))
        if not inside and not path.is_file():
            print(f"Notice: {printable(path)} holds no results, and is left out.")
        found += inside
    if not found:
        raise MastercopyError("none of the folders holds a results.json. Give the runs/<name> folder of a grid.")
    return [_read_run(folder) for folder in dict.fromkeys(found)]


def _has_results(folder: Path) -> bool:
    return not folder.name.startswith("superseded-") and any(folder.glob("*results.json"))


def _read_run(folder: Path) -> Run:
    """Read one run. If it has no config.json, take its settings from the folder's name, `<lr>-<seed>`."""
    results = folder / "results.json" if (folder / "results.json").exists() else folder / FINAL_RESULTS
    lr, _, seed = folder.name.rpartition("-")
    has_config = (folder / "config.json").exists()
    settings: dict[str, Any] = read_object(folder / "config.json") if has_config else {"lr": lr, "seed": seed}
    provenance = _read_provenance(folder)
    given = settings.get("global_batch_size")
    settings["global_batch_size"] = given or provenance.get("global_batch_size")
    return Run(folder, settings, read_object(results), provenance, fixes_global_batch=bool(given))


def _read_provenance(folder: Path) -> dict[str, Any]:
    return read_object(folder / "provenance.json") if (folder / "provenance.json").exists() else {}


def changed_inputs(folder: Path) -> list[str]:
    """Return the task's files that have changed since the finished run in `folder` read them."""
    from mastercopy.disk import checksum

    files = _read_provenance(folder).get("files", {})
    return [name for name, recorded in files.items() if Path(name).is_file() and checksum(Path(name)) != recorded]
