"""Op rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Kernel = Callable[..., Any]
"""Takes an op's arguments, and gives its result."""


@dataclass(frozen=True)
class Call:
    """An op and its arguments."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
