"""How a field of the settings describes its command-line flag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Range(NamedTuple):
    """The numbers that a flag accepts."""

    description: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < float("inf"))
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < float("inf"))
SHARE = Range("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
AT_LEAST_ONE = Range("1 or more", lambda value: 1 <= value < float("inf"))


@dataclass(frozen=True)
class Flag:
    """A flag's help and valid values, and when it has an effect."""

    help: str
    range: Range | None = None
    choices: Sequence[Any] | None = None
    only: Sequence[str] = ()  # the programs that read it, if not all that read its group
    needs: Sequence[str] = ()  # settings of which one must be on for it to have an effect
    per_task: bool = False  # whether only the tasks that list it in `own_flags` read it
    names: Sequence[str] = ()  # its spellings, if not the field's name with hyphens
    common: bool = False  # shown by --help, and not only by --help-all


def flag(default: Any, help: str, range: Range | None = None, **more: Any) -> Any:
    """Declare a field of the settings. `more` takes the other fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, range, **more)})
