"""The parts of `Finding.details` that are shown as more than text.

All are optional, and in a saved report any may have another form: such a part is left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchsan.findings import Finding


@dataclass(frozen=True)
class Reproducer:
    source: str
    files: list[str]


def reproducer(finding: Finding) -> Reproducer | None:
    match finding.details.get("repro"):
        case {"source": str(source), "files": [*files]}:
            return Reproducer(source, list(map(str, files)))
        case {"source": str(source)}:
            return Reproducer(source, [])
    return None


def rows(value: object) -> list[Mapping[str, Any]]:
    if not isinstance(value, list | tuple):
        return []
    return [row for row in value if isinstance(row, Mapping)]


def as_float(value: Any) -> float | None:
    """A saved report spells its non-finite numbers as strings."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
