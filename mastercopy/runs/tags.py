"""Describing the checkpoints in a run folder by their manifests, since a folder's name may be misleading."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.location import Location

BEST = "best"
RELEASE = "release"
TAG_NAME = re.compile(rf"[0-9]+|{BEST}|{RELEASE}")
CHECKPOINT_FILES = (manifest.FILE_NAME, "rng.json", ".safetensors", ".pt", ".bin", ".distcp")


class RunId(NamedTuple):
    """The identity of a run, which each of its checkpoints records."""

    name: str
    # For a run begun by release 0.1.0, which recorded no id: its last saved iteration, and its settings' digest.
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
    iteration: int  # from the manifest, or else from the folder's name
    has_manifest: bool = False  # whether the manifest is whole and readable
    problem: str = ""  # why the folder is unreadable, such as permissions; empty if it is merely damaged
    run: RunId | None = None
    settings: str = ""  # a digest of some settings, to tell apart runs that have no id
    saved_as: str = ""  # the folder's original name, if the manifest records it
    is_rolling: bool = False  # a rolling checkpoint is deleted once a later one exists
    owes_validation: bool = False  # saved before its validation, so a `best` of the same iteration is newer
    is_link: bool = False

    @property
    def is_renamed(self) -> bool:
        """Return whether a user gave the checkpoint its name, by copying, moving or linking it."""
        if not self.has_manifest or self.name in (BEST, RELEASE):
            return False
        return self.name != (self.saved_as or str(self.iteration))

    @property
    def is_as_saved(self) -> bool:
        """Return whether this is a numbered checkpoint that is still where it was saved."""
        return self.has_manifest and self.name.isdecimal() and not (self.is_link or self.is_renamed)

    def belongs_to(self, run: RunId | None) -> bool:
        """Return whether `run` saved this checkpoint. Without a run id, compare the iteration and settings."""
        if run is None or self.run is not None:
            return self.run == run
        return self.predates(run) and self.settings in ("", run.unnamed_settings)

    def predates(self, run: RunId) -> bool:
        return self.run is None and self.iteration <= run.unnamed_until


@lru_cache(maxsize=1 << 16)  # every save looks at all the run's checkpoints
def tag_fields(place: Location, *_version_of_the_file: object) -> dict[str, Any]:
    """Return the `Tag` fields that a checkpoint's manifest records. The extra arguments are only the cache's key."""
    record = manifest.read(place)["record"]
    flags = record.get("flags", {})
    fields: dict[str, Any] = {"run": RunId.of(record.get("run")), "is_rolling": bool(record.get("rolling"))}
    fields["saved_as"] = str(record.get("tag", ""))
    if "progress" in record:
        fields["owes_validation"] = bool(record["progress"].get("owes_validation"))
        fields["settings"] = ranks.digest([record.get("model"), flags.get("experiment_name"), flags.get("seed")])
    if isinstance(record.get("iteration"), int):
        fields["iteration"] = record["iteration"]
    return fields
