"""`mastercopy verify`: exit with status 0 only if a checkpoint, or every checkpoint of a run, is whole."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commands.reporting import reporting, tool_parser
from mastercopy.errors import CheckpointError, MastercopyError, Unsupported, url_scheme
from mastercopy.storage import manifest
from mastercopy.storage.disk import Stamp
from mastercopy.storage.location import Location, Url, as_location

if TYPE_CHECKING:
    from mastercopy.checkpoint.source import Source

KINDS_HELP = "a checkpoint of ours, of 2021 GLM, DeepSpeed, FSDP or Hugging Face"
PATH_HELP = f"{KINDS_HELP}; a run folder means its current tag"
_ATTEMPTS = 100
_PROOFS = {True: "every checksum matches", False: "every tensor reads, but the format has no checksums"}


def open_verified(kind: str, where: str) -> "Source":
    """Open a checkpoint, check every checksum that it has, and raise if a part of it is missing."""
    from mastercopy.formats.imports.opening import HUGGING_FACE, identify, open_identified
    from mastercopy.formats.trainer_folder import is_ours, open_state

    source = open_identified(kind, where)
    if is_ours(Path(where)):
        source.record = open_state(Path(where)).record
        source.is_checksummed = True
    elif kind == HUGGING_FACE:
        masters_kind, masters_path = identify(where, prefer_masters=True)
        if masters_kind != kind:
            try:
                masters = open_verified(masters_kind, masters_path)
            except Unsupported as error:
                raise Unsupported(f"{error} To use only the weights beside it, give the path of their file.") from error
            source.record = masters.record
            source.kind = f"{source.kind} beside a {masters.kind} that `import` can rescue"
    if source.missing_files:
        raise CheckpointError(f"{where} lacks {source.missing_files}.")
    return source


def _verify(path: str, checked: set[object]) -> dict[str, Any]:
    """Verify one checkpoint. Hard-linked files already in `checked` are not hashed again."""
    from mastercopy.checkpoint.reading import FileList, NativeCheckpoint
    from mastercopy.formats.imports.opening import OURS, downloaded_unless_ours, identify
    from mastercopy.tools.examine import refuse_placeholders

    kind, where = identify(downloaded_unless_ours(path))
    if kind == OURS and not url_scheme(where):
        folder = Path(where)
        listed = FileList(folder)
        for name, entry in sorted(listed.files.items()):
            if (key := (Stamp.of(folder / name), str(entry))) not in checked:
                manifest.check_file(folder / name, entry, name in listed.shared)
                checked.add(key)
        source: Source = NativeCheckpoint(folder, listed)
    else:
        source = open_verified(kind, where)
    refuse_placeholders(source)
    if not source.is_checksummed:
        for name in source.tensors:
            source.read(name)
            for moment in source.moments.get(name, []):
                source.read_moment(name, moment)
    source.discard()
    return {"path": source.location, "kind": source.kind, "whole": True, "checksummed": source.is_checksummed}


def _manifest_at(place: Location) -> bytes | None:
    file = place / manifest.FILE_NAME
    with suppress(OSError, MastercopyError):
        return file.read() if isinstance(file, Url) else file.read_bytes()
    return None


def _verify_run(place: Location) -> list[dict[str, Any]]:
    """Verify every checkpoint of a run, and return the results, current checkpoint last. [] if `place` is no run.

    If a running job prunes or replaces a checkpoint meanwhile, that is not damage: the new one is checked.
    """
    from mastercopy.runs.locating import run_at
    from mastercopy.runs.store import BEST_TRACKER, TRACKER
    from mastercopy.runs.tags import BEST

    results: dict[str, dict[str, Any]] = {}
    checked: set[object] = set()
    for _ in range(_ATTEMPTS):
        run = run_at(place)
        tracked = run.read_tracker(TRACKER)
        tags = run.tags()
        copies = [name for name in run.all_with_manifests() if name not in tags] if tags else []
        names = sorted([*copies, *tags], key=lambda name: name == tracked)
        for name in [name for name in names if name not in results]:
            folder = run.folder(name)
            before = _manifest_at(folder)
            try:
                results[name] = _verify(str(folder), checked)
            except (MastercopyError, OSError) as error:
                if run_at(place).describe(name) and _manifest_at(run.folder(name)) == before:
                    results[name] = {"path": str(folder), "whole": False, "error": str(error)}
        expected = {TRACKER: tracked, BEST_TRACKER: run.read_tracker(BEST_TRACKER) and BEST}
        lost = {tracker: name for tracker, name in expected.items() if name and name not in names}
        if names and results.keys() >= set(names) and not lost:
            return [results[name] for name in names]
        if run_at(place).read_tracker(TRACKER) == tracked and run_at(place).tags() == tags:
            if not names:
                return []
            for tracker, name in lost.items():
                problem = f"{place / tracker} names the checkpoint {name[:40]!r}, which is not there"
                raise CheckpointError(f"{problem}. Put it back, or delete that file.")
    raise CheckpointError(f"{place} changes faster than it can be checked. Verify it once its job has ended.")


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("verify", __doc__)
    parser.add_argument("path", metavar="PATH", help=f"{KINDS_HELP}, or a run's folder")
    options = parser.parse_args(argv)

    with reporting(options.json) as report:
        place = as_location(options.path)
        report.result = {"path": str(place), "whole": False}
        results = (_verify_run(place) if _manifest_at(place) is None else []) or [_verify(options.path, set())]
        errors = [each["error"] for each in results if not each["whole"]]
        report.result = results[-1] | {"whole": not errors, "checkpoints": results}
        if errors:
            count = f"{len(errors)} of the {len(results)} checkpoints in {place} failed. " if len(results) > 1 else ""
            raise CheckpointError(count + " ".join(errors))
        for each in results:
            report.lines.append(f"{each['path']} is whole: {_PROOFS[each['checksummed']]}.")
