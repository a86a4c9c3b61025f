"""`mastercopy diff`: which tensors differ between two checkpoints, and by how much."""

from collections.abc import Sequence
from typing import Any

from commands.reporting import reporting, table, tool_parser
from commands.verify import PATH_HELP
from mastercopy.errors import some_of


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("diff", __doc__)
    parser.add_argument("first", metavar="A", help=PATH_HELP)
    parser.add_argument("second", metavar="B", help="another")
    options = parser.parse_args(argv)

    from mastercopy.formats.imports.huggingface import HuggingFaceFiles
    from mastercopy.formats.imports.opening import open_any
    from mastercopy.tools.examine import compare
    from model.registry import open_huggingface

    with reporting(options.json) as report:
        sources = [open_any(options.first), open_any(options.second)]
        is_ours = any("model" in source.record for source in sources)
        for index, source in enumerate(sources):
            if is_ours and isinstance(source, HuggingFaceFiles) and source.attachment("config.json"):
                sources[index] = open_huggingface(source)
        report.result = {"first": sources[0].location, "second": sources[1].location, **compare(*sources)}
        report.lines = _lines(report.result, *(source.location for source in sources))


def _lines(found: dict[str, Any], first: str, second: str) -> list[str]:
    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.3g}"

    rows = []
    for name, each in found["changed"].items():
        change = " to ".join(map(str, each.get("shapes", ()))) or each["change"]
        rows.append((name, change, figure(each.get("max_abs")), figure(each.get("relative"))))
    lines = [*table([("tensor", "change", "largest", "relative norm"), *rows]), ""] if rows else []
    lines.append(f"Between {first} and {second}, {found['identical']} tensors are identical, and {len(rows)} differ.")
    if found["only_rounding"]:
        lines.append("The difference is only half-precision rounding.")
    for key, location in (("only_in_first", first), ("only_in_second", second)):
        if found[key]:
            lines.append(f"Only in {location}: {some_of(found[key])}")
    return lines
