"""`mastercopy verify`: exit with status 0 only if the checkpoint that a path names is whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from commands.reporting import reporting, tool_parser
from mastercopy.errors import CheckpointError, Unsupported
from mastercopy.remote.url import as_location

if TYPE_CHECKING:
    from mastercopy.sources.base import Source

PATH_HELP = "a checkpoint of ours, of 2021 GLM, DeepSpeed, FSDP or Hugging Face; a run folder means its current tag"


def open_verified(kind: str, where: str) -> "Source":
    """Open a checkpoint, check every checksum that it has, and raise if a part of it is missing."""
    from mastercopy.sources.opening import HUGGING_FACE, identify, open_identified
    from mastercopy.trainer_folder import is_ours, open_state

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


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("verify", __doc__)
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    options = parser.parse_args(argv)

    from mastercopy.examine import refuse_placeholders
    from mastercopy.sources.opening import downloaded_unless_ours, identify

    with reporting(options.json) as report:
        report.result = {"path": str(as_location(options.path)), "whole": False}
        source = open_verified(*identify(downloaded_unless_ours(options.path)))
        refuse_placeholders(source)
        checksummed = source.is_checksummed
        if not checksummed:
            for name in source.tensors:
                source.read(name)
                for key in source.moments.get(name, []):
                    source.read_moment(name, key)
        report.result = {"path": source.location, "kind": source.kind, "whole": True, "checksummed": checksummed}
        proof = "every checksum matches" if checksummed else "every tensor reads, but the format has no checksums"
        report.lines = [f"{source.location} is whole: {proof}."]
