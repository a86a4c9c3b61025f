"""`mastercopy verify`: exit with status 0 only if the checkpoint that a path names is whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from commands.reporting import reporting, tool_parser
from mastercopy.errors import CheckpointError, Unsupported, some_of

if TYPE_CHECKING:
    from mastercopy.sources.base import Source

PATH_HELP = "a checkpoint of ours, of 2021 GLM, DeepSpeed, FSDP or Hugging Face; a run folder means its current tag"


def open_whole(kind: str, where: str) -> "Source":
    """Open a source, checking every checksum that it has."""
    from mastercopy.sources.opening import HUGGING_FACE, identify, open_identified
    from mastercopy.trainer_folder import is_ours, open_state

    source = open_identified(kind, where)
    if is_ours(Path(where)):
        source.record, source.is_checksummed = open_state(Path(where)).record, True
    elif kind == HUGGING_FACE and (beside := identify(where, prefer_masters=True))[0] != kind:
        try:
            masters = open_whole(*beside)
        except Unsupported as error:
            raise Unsupported(f"{error} To use only the weights beside it, give the path of their file.") from error
        source.record = masters.record
        source.kind = f"{source.kind} beside a {masters.kind} that `import` can rescue"
    if source.lacks:
        raise CheckpointError(f"{where} lacks {source.lacks}.")
    return source


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("verify", __doc__)
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    options = parser.parse_args(argv)

    from mastercopy.examine import placeholders
    from mastercopy.sources.opening import identify

    with reporting(options.json) as report:
        report.result = {"path": options.path, "whole": False}
        source = open_whole(*identify(options.path))
        if empty := placeholders(source):
            raise CheckpointError(f"{source.location} holds empty placeholders for {some_of(empty)}.")
        for name in [] if source.is_checksummed else source.tensors:
            source.read(name)
            for key in source.moments.get(name, []):
                source.read_moment(name, key)
        report.result = {
            "path": source.location,
            "kind": source.kind,
            "whole": True,
            "checksummed": source.is_checksummed,
        }
        proof = (
            "every checksum matches" if source.is_checksummed else "every tensor reads, but the format has no checksums"
        )
        report.lines = [f"{source.location} is whole: {proof}."]
