"""One fault, as frozen data. The terminal, JSON, Markdown and HTML all show these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
Phase = Literal["forward", "backward", "optimizer", "input"]


@dataclass(frozen=True)
class Place:
    """A line of source. It carries its text, so a saved report reads the same on any machine."""

    file: str
    line: int
    function: str | None = None
    source: str | None = None
    column: int | None = None
    """With `end_column`, the expression's span in `source`: characters, counted from 0."""
    end_column: int | None = None
    library: bool = False


@dataclass(frozen=True)
class Remark:
    """An observed fact under the source line, such as `= cause: ...`."""

    title: str
    text: str
    place: Place | None = None


@dataclass(frozen=True)
class Finding:
    """A fault: what happened, where, with which values, and what to do about it."""

    code: str
    family: str
    severity: Severity
    message: str
    hint: str
    phase: Phase = "forward"
    op: str | None = None
    module: str | None = None
    location: Place | None = None
    stack: tuple[Place, ...] = ()
    origin: Place | None = None
    step: int = 0
    rank: int | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""
    """The words beside the caret."""
    remarks: tuple[Remark, ...] = ()
    count: int = 1
    """How often the same cause came up."""

    @property
    def cause(self) -> tuple[str, str | None, int | None]:
        """Findings that agree in this are one finding."""
        if self.location is None:
            return self.code, self.op, None
        return self.code, self.location.file, self.location.line
