"""`mastercopy inspect`: what a checkpoint is, whether it is whole, and what precision its values really have."""

from collections.abc import Sequence
from typing import Any

from commands.reporting import reporting, table, tool_parser
from commands.verify import PATH_HELP, open_verified
from mastercopy.errors import CheckpointError, Unsupported, some_of


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("inspect", __doc__)
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    options = parser.parse_args(argv)

    from mastercopy.formats.imports.opening import downloaded_unless_ours, identify
    from mastercopy.tools.examine import describe

    with reporting(options.json) as report:
        kind, where = identify(downloaded_unless_ours(options.path))
        try:
            source = open_verified(kind, where)
            found = describe(source)
        except Unsupported:  # an unsupported format does not mean that the checkpoint is damaged
            raise
        except CheckpointError as error:
            report.result = {"path": where, "whole": False, "problem": str(error)}
            report.lines = [f"{where}: NOT WHOLE", str(error)]
            return
        report.result = {"path": where, "kind": source.kind, "whole": not found["placeholders"], **found}
        report.lines = _format_report(report.result, checksummed=source.is_checksummed)


def _format_report(found: dict[str, Any], checksummed: bool) -> list[str]:
    state = "whole" if checksummed else "readable (the format has no checksums)"
    facts = [found["kind"], state if found["whole"] else "NOT WHOLE"]
    if found["step"] is not None:
        facts.append(f"step {found['step']}")
    facts.append("with optimizer state" if found["has_optimizer"] else "no optimizer state")
    rows = [("tensors", "count", "values", "dtype", "precision")]
    rows += [(g["name"], g["tensors"], f"{g['values']:,}", g["dtype"], g["precision"]) for g in found["groups"]]
    lines = [f"{found['path']}: {', '.join(facts)}", "", *table(rows), ""]
    counts = found["values_by_precision"]
    total = sum(counts.values())
    shares = (f"{count / total:.1%} {name}" for name, count in counts.items() if count)
    lines.append(f"{total:,} values: {', '.join(shares)}")
    if found["not_finite"]:
        lines.append(f"NaN or infinity in: {some_of(found['not_finite'])}")
    if found["unread_state"]:
        lines.append(f"State that is not read: {some_of(found['unread_state'])}")
    if found["placeholders"]:
        lines.append(f"Empty placeholders, as a ZeRO-3 model has outside its engine: {some_of(found['placeholders'])}")
    return lines + found["oversized_files"]
