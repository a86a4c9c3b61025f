"""What a subfolder of a run folder holds, according to its manifest. Its name may say otherwise."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mastercopy import manifest, ranks
from mastercopy.errors import DamagedCheckpoint, MastercopyError

BEST, RELEASE = "best", "release"
TAG_NAME = re.compile(rf"[0-9]+|{BEST}|{RELEASE}")
_CHECKPOINT_FILES = (manifest.FILE_NAME, "rng.json", ".safetensors", ".pt", ".bin", ".distcp")


class RunId(NamedTuple):
    """The identity of a run, which each of its checkpoints records."""

    name: str
    # The first release recorded none. If the run began under it: the last iteration of that time, and its settings.
    unnamed_until: int = -1
    unnamed_settings: str = ""

    @staticmethod
    def of(value: Any) -> "RunId | None":
        match value:
            case {"name": str(name), "unnamed_until": int(iteration), "unnamed_settings": str(settings)}:
                return RunId(name, iteration, settings)
        return None


@dataclass(frozen=True)
class Tag:
    name: str
    iteration: int  # without a manifest to read, the name's number
    has_manifest: bool = False  # one that is whole and readable
    problem: str = ""  # why it cannot be told what the folder holds; damage is not such a problem
    run: RunId | None = None
    settings: str = ""  # a digest of some, by which to tell runs apart that have no identity
    saved_as: str = ""  # the name that it was given, where that is recorded
    is_rolling: bool = False
    is_link: bool = False

    @property
    def is_renamed(self) -> bool:
        """Whether a user gave it its name, by copying, moving or linking."""
        if not self.has_manifest or self.name in (BEST, RELEASE):
            return False
        return self.name != (self.saved_as or str(self.iteration))

    @property
    def is_as_saved(self) -> bool:
        """Whether it is a numbered checkpoint that lies where it was saved."""
        return self.has_manifest and self.name.isdecimal() and not (self.is_link or self.is_renamed)

    def belongs_to(self, run: RunId | None) -> bool:
        if run is None or self.run is not None:
            return self.run == run
        return self.predates(run) and self.settings in ("", run.unnamed_settings)

    def predates(self, run: RunId) -> bool:
        """Whether the first release may have left it in the run's folder."""
        return self.run is None and self.iteration <= run.unnamed_until


def read_tag(name: str, folder: Path, presumed_iteration: int) -> Tag | None:
    """Describe `folder`. Gives None if it holds no checkpoint, as when it is the folder of another run."""
    is_link = folder.is_symlink()
    try:
        if not any(file.endswith(_CHECKPOINT_FILES) for file in os.listdir(folder)):
            return None
        status = (folder / manifest.FILE_NAME).stat()
        facts = _facts(folder, status.st_ino, status.st_size, status.st_ctime_ns)
        return Tag(name, **{"iteration": presumed_iteration, **facts}, has_manifest=True, is_link=is_link)
    except NotADirectoryError:
        return None
    except DamagedCheckpoint:
        problem = ""
    except MastercopyError as error:
        problem = str(error)
    except OSError as error:
        if is_link and not os.path.exists(folder):
            problem = f"{folder} is a link to {os.readlink(folder)}, which is missing. Mount that, or remove the link."
        elif isinstance(error, FileNotFoundError):
            problem = ""
        else:
            problem = f"{folder} cannot be read: {error.strerror}. Check its permissions and its disk."
    return Tag(name, presumed_iteration, problem=problem, is_link=is_link) if os.path.lexists(folder) else None


@lru_cache(maxsize=1 << 16)  # every save looks at all the run's checkpoints
def _facts(folder: Path, *_version_of_the_file: int) -> dict[str, Any]:
    record = manifest.read(folder)["record"]
    flags = record.get("flags", {})
    facts: dict[str, Any] = {"run": RunId.of(record.get("run")), "is_rolling": bool(record.get("rolling"))}
    facts["saved_as"] = str(record.get("tag", ""))
    if "progress" in record:
        facts["settings"] = ranks.digest([record.get("model"), flags.get("experiment_name"), flags.get("seed")])
    return facts | ({"iteration": record["iteration"]} if isinstance(record.get("iteration"), int) else {})
