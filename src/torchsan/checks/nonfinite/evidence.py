"""What is kept of the op that produced a NaN or Inf: numbers only, never a tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchsan.findings import Phase
from torchsan.findings.words import number

NAN, INF, NEG_INF = "nan", "inf", "-inf"


def kinds_between(low: float, high: float) -> frozenset[str]:
    """The non-finite values in a tensor with this minimum and maximum. A NaN hides the others."""
    if math.isnan(low) or math.isnan(high):
        return frozenset({NAN})
    return frozenset([INF] * (high == math.inf) + [NEG_INF] * (low == -math.inf))


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: tuple[int, ...] | None = None
    """None for a Python number."""
    low: float | None = None
    high: float | None = None
    value: float | None = None
    """At the result's first bad element, where the op pairs elements."""

    @property
    def holds(self) -> frozenset[str]:
        if self.low is None or self.high is None:
            return frozenset()
        return kinds_between(self.low, self.high)

    @property
    def least(self) -> float:
        """The value at the bad element, else the lowest; NaN if neither is known."""
        return next((v for v in (self.value, self.low) if v is not None), math.nan)

    @property
    def largest(self) -> float:
        """The value at the bad element, else the one furthest from 0; NaN if neither is known."""
        ends = [v for v in (self.low, self.high) if v is not None]
        return self.value if self.value is not None else max(ends, key=abs, default=math.nan)

    @property
    def may_be_zero(self) -> bool:
        if self.value is not None:
            return self.value == 0
        return self.low is None or self.high is None or self.low <= 0 <= self.high

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name} = {number(self.least)}"
        kind = f"{self.dtype} {list(self.shape)}"
        if self.value is not None:
            return f"{self.name} = {number(self.value)} ({kind})"
        if self.low is None or self.high is None:
            return f"{self.name}: {kind}"
        span = (
            "holds nan" if NAN in self.holds else f"from {number(self.low)} to {number(self.high)}"
        )
        return f"{self.name}: {kind}, {span}"


MISSING = Operand("", "")


@dataclass(frozen=True)
class Evidence:
    op: str
    """`log`, for the in-place and foreach forms too."""
    phase: Phase
    operands: tuple[Operand, ...]
    result: Operand
    position: tuple[int, ...] | None = None
    count: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The op's other arguments, such as `dim`."""
    node: str | None = None
    """In the backward pass, the op whose derivative this is: `Sqrt`."""

    def __getitem__(self, name: str | int) -> Operand:
        if isinstance(name, int):
            return self.operands[name] if name < len(self.operands) else MISSING
        return next((operand for operand in self.operands if operand.name == name), MISSING)

    @property
    def produced(self) -> str:
        """`nan`, `inf` or `-inf`."""
        return str(self.result.value) if self.result.value is not None else min(self.result.holds)

    @property
    def tiny(self) -> str:
        """For a hint: a small number that the dtype can tell from 0."""
        return "1e-4" if self.result.dtype == "float16" else "1e-8"

    @property
    def gap(self) -> str:
        """For a hint: a small number that the dtype can add to 1."""
        return {"float16": "1e-3", "bfloat16": "1e-2"}.get(self.result.dtype, "1e-6")

    def only_by_rounding(self, low: float, high: float = math.inf) -> bool:
        """Whether the first operand leaves this range by so little that a clamp is the fix."""
        operand = self[0]
        ends = [v for v in (operand.low, operand.high, operand.value) if v is not None]
        slack = max(1e-4, 2 * float(self.gap))
        return bool(ends) and all(low - slack <= each <= high + slack for each in ends)

    @property
    def met_inf(self) -> bool:
        """Whether an operand was infinite already, where the result is bad."""
        return any(
            math.isinf(each.value) if each.value is not None else bool(each.holds - {NAN})
            for each in self.operands
        )
