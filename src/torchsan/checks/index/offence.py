"""The bad elements of a tensor, as plain facts, and the base of the rules that look for them."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchsan._compat.tensors import unexpanded
from torchsan.core.preconditions import Rule
from torchsan.core.ranges import first_position
from torchsan.findings import words

INDEX_DTYPES = frozenset({torch.int64, torch.int32})
FLOAT_DTYPES = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
ROWS_LISTED = 20


def overloads(*names: str) -> list[Any]:
    """Every form of those of these ops that this version of torch has."""
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    return [getattr(packet, form) for packet in packets for form in packet.overloads()]


def extremes(tensor: Tensor) -> tuple[Any, Any]:
    """The least and the greatest element of a tensor that has some. Both are NaN if one is."""
    low, high = unexpanded(tensor).aminmax()
    return low.item(), high.item()


def counts_up(tensor: Tensor) -> bool:
    """Whether each row, or each column, is a run of consecutive integers that starts near 0."""
    values = tensor.long().squeeze()
    runs = [values.diff(dim=dim) == 1 for dim in (-1, 0) if values.dim() and values.shape[dim] > 3]
    return any(run.all() for run in runs) and 0 <= int(values.min()) <= 2


@dataclass(frozen=True)
class Offence:
    """What is wrong with a tensor. It holds no tensor, so a hint may keep it."""

    value: Any
    """The first offender in row-major order."""
    bound: int | None
    position: list[int]
    count: int
    rows: list[int]
    shape: list[int]
    dtype: str
    low: Any
    high: Any
    """With `low`, the extremes of the good and the bad values together."""

    @classmethod
    def of(
        cls, values: Tensor, offenders: Tensor, bound: int | None, read: Tensor | None = None
    ) -> Offence:
        """`read` marks the values that count, where some are padding."""
        flat = offenders.reshape(-1)
        position = list(first_position(flat.view(values.shape)))
        bad_rows = flat.view(len(values), -1).any(1).nonzero() if values.dim() else flat[:0]
        low, high = extremes(values if read is None else values[read])
        return cls(
            value=values[tuple(position)].item(),
            bound=bound,
            position=position,
            count=int(flat.sum()),
            rows=bad_rows.flatten()[:ROWS_LISTED].tolist(),
            shape=list(values.shape),
            dtype=words.dtype_name(values.dtype),
            low=low,
            high=high,
        )

    @property
    def total(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def details(self) -> dict[str, Any]:
        keys = ("value", "bound", "count", "position", "rows", "shape", "dtype")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    def label(self, things: str, state: str) -> str:
        return words.offenders(self.count, self.total, things, state, self.position)


@dataclass
class EachElement(Rule):
    """A rule that each element keeps or breaks by itself."""

    on_host: bool = field(default=False, kw_only=True)
    """CUDA's kernel reads the values too, and raises an ordinary error that a program may catch."""

    @abstractmethod
    def offenders(self, values: Tensor) -> Tensor:
        """Which of `values` break the rule, computed without a sync."""

    def broken(self) -> Tensor:
        return self.offenders(unexpanded(self.subject)).any()

    def harmless(self) -> Tensor | None:
        if self.on_host:
            return None
        # Strides stay, as algorithms, results and random draws follow them. `masked_fill` loses them.
        values = unexpanded(self.subject)
        return torch.where(self.offenders(values), 0, values).expand_as(self.subject)

    def offence(self, bound: int | None = None) -> Offence:
        return Offence.of(self.subject, self.offenders(self.subject), bound)
