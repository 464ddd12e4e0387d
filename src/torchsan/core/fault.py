"""What a check returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchsan.findings import Place, Remark, Severity

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True)
class Context:
    """What is known around a fault. A hint may be chosen from it."""

    path: str | None = None
    """The innermost module's path in the model, such as `transformer.wte`."""
    module: Module | None = None
    model: Module | None = None
    """The outermost module."""
    location: Place | None = None
    stack: tuple[Place, ...] = ()
    origin: Place | None = None
    origin_op: str | None = None
    """The op that made the bad value, such as `aten.arange.default`."""


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    hint: str | Callable[[Context], str]
    label: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain numbers, strings, lists and dicts only: they go into the JSON report."""
    severity: Severity = "error"
    remarks: tuple[Remark, ...] = ()
