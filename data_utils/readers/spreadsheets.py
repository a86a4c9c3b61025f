"""Escaping CSV output so that spreadsheets do not run a cell as a formula."""

import re

_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r]")  # includes the full-width forms of - = + @
_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would compute. A signed number is left as it is."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
