"""Finding finished runs, and reading what they left."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError, printable

FINAL_RESULTS = "test_results.json"


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    results: dict[str, Any]
    provenance: dict[str, Any]  # empty for a run of the first release, or of the 2021 code
    fixes_global_batch: bool

    def learnt_nothing(self) -> bool:
        if self.provenance:
            return self.provenance.get("updates") == 0
        log = self.folder / "log.txt"
        return log.is_file() and b"nothing was learnt" in log.read_bytes()


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read the runs in `paths`, and those one level below."""
    found: list[Path] = []
    for path in paths:
        inside = [path] if _has_results(path) else sorted(filter(_has_results, path.glob("*/")))
        if not inside and not path.is_file():
            print(f"Notice: {printable(path)} holds no results, and is left out.")
        found += inside
    if not found:
        raise MastercopyError("none of the folders holds a results.json. Give the runs/<name> folder of a grid.")
    return [_read(folder) for folder in dict.fromkeys(found)]


def _has_results(folder: Path) -> bool:
    return not folder.name.startswith("superseded-") and any(folder.glob("*results.json"))


def _read(folder: Path) -> Run:
    from data_utils.json_files import read_object

    results = folder / "results.json" if (folder / "results.json").exists() else folder / FINAL_RESULTS
    lr, _, seed = folder.name.rpartition("-")
    has_config = (folder / "config.json").exists()
    settings: dict[str, Any] = read_object(folder / "config.json") if has_config else {"lr": lr, "seed": seed}
    provenance, given = _provenance(folder), settings.get("global_batch_size")
    settings["global_batch_size"] = given or provenance.get("global_batch_size")
    return Run(folder, settings, read_object(results), provenance, fixes_global_batch=bool(given))


def _provenance(folder: Path) -> dict[str, Any]:
    from data_utils.json_files import read_object

    return read_object(folder / "provenance.json") if (folder / "provenance.json").exists() else {}


def changed_inputs(folder: Path) -> list[str]:
    """Give the task's files whose content is no longer what the finished run in `folder` read."""
    from mastercopy.disk import checksum

    files = _provenance(folder).get("files", {})
    return [name for name, recorded in files.items() if Path(name).is_file() and checksum(Path(name)) != recorded]
