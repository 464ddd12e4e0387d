"""Offsets: the places at which a sequence is cut into bags, segments or the groups of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from torchsan.checks.index.offence import INDEX_DTYPES, Offence, overloads
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition
from torchsan.findings.words import counted

ALIGNED_BYTES = 16


@dataclass
class Offsets(Rule):
    """Each row holds the places at which a sequence is cut."""

    size: int
    unit: str
    first: Literal["any", "zero", "unread"] = "any"
    hint: str = (
        "offsets say where each group starts: if you have the groups' lengths, use "
        "`lengths.cumsum(0) - lengths`; if you sliced or joined batches, compute them anew"
    )

    def _offenders(self) -> Tensor:
        offsets = self.subject
        first, others = offsets[..., :1], offsets[..., 1:]
        if self.first == "unread":
            first = torch.zeros_like(first)
        offsets = torch.cat([first, others], -1)
        wrong_start = first != 0 if self.first == "zero" else first < 0
        falls = torch.cat([wrong_start, others < offsets[..., :-1]], -1)
        return falls | (offsets < 0) | (offsets > self.size)

    def broken(self) -> Tensor:
        return self._offenders().any()

    def harmless(self) -> Tensor:
        return torch.where(self.broken(), 0, self.subject)

    def cpu_raises(self) -> bool:
        return self.first == "zero" and bool(self.subject[0] != 0 or self.subject[-1] > self.size)

    def _problem(self, offence: Offence) -> str:
        *row, at = offence.position
        if not 0 <= offence.value <= self.size:
            return f"is out of range for {self.size} {self.unit} (valid: 0 to {self.size})"
        if at == 0:
            return "comes first, but the first offset must be 0"
        return f"follows {int(self.subject[(*row, at - 1)])}, but offsets must not decrease"

    def fault(self) -> Fault:
        offence = Offence.of(self.subject, self._offenders(), self.size)
        return Fault(
            code="invalid-offsets",
            message=f"offset {offence.value} {self._problem(offence)}",
            hint=self.hint,
            label=offence.label("offsets", "wrong"),
            details=offence.details,
        )


@dataclass
class LastOffset(Rule):
    """With `include_last_offset`. No kernel refuses a short one, so this only warns."""

    size: int

    def broken(self) -> Tensor:
        return self.subject[-1] < self.size

    def harmless(self) -> Tensor:
        return self.subject

    def cpu_raises(self) -> bool:
        return False

    def fault(self) -> Fault:
        last = int(self.subject[-1])
        return Fault(
            code="invalid-offsets",
            severity="warning",
            message=f"the last offset is {last}, but there are {self.size} ids, and the last bag "
            f"or its gradient takes in the other {counted(self.size - last, 'id')} all the same",
            hint=f"with `include_last_offset` the last offset must be `len(ids)`, {self.size} here; "
            f"if the ids after it are padding, cut them off: `ids[: offsets[-1]]`",
            details={"value": last, "bound": self.size},
        )


@dataclass
class GroupEnds(Offsets):
    """The offsets of `grouped_mm`. Each group but the last must hold a `multiple` of elements."""

    multiple: int = 1
    asserts: bool = True
    """Without that, PyTorch slices at any offsets, and leaves part of the result unwritten."""

    def _offenders(self) -> Tensor:
        is_inner = torch.arange(1, len(self.subject) + 1, device=self.subject.device)
        misaligned = (self.subject % self.multiple != 0) & (is_inner < len(self.subject))
        return super()._offenders() | misaligned

    def harmless(self) -> Tensor:
        return super().harmless() if self.asserts else self.subject

    def fault(self) -> Fault:
        plain = replace(self, multiple=1)
        if plain.holds():
            fault = super().fault()
            value = fault.details["value"]
            return replace(
                fault,
                message=f"offset {value} is no multiple of {self.multiple}, as this kernel needs",
                hint=f"pad each group to a multiple of {self.multiple}, which is {ALIGNED_BYTES} bytes",
            )
        return replace(Offsets.fault(plain), severity="error" if self.asserts else "warning")


ENDS_HINT = "these offsets say where each group ends: use `counts.cumsum(0, dtype=torch.int32)`"


@precondition(*overloads("_grouped_mm"))
def grouped(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: object) -> Iterator[Rule]:
    # Packed float4 has two numbers in an element, and its offsets count the numbers.
    if (
        offs is None
        or offs.dtype not in INDEX_DTYPES
        or offs.dim() != 1
        or "float4" in str(a.dtype)
    ):
        return
    by_rows = a.stride(-1) == 1, b.stride(-1) == 1
    match a.dim(), b.dim():
        case 2, 3:
            size, unit, item = a.shape[0], "rows", 0 if by_rows[0] else a.element_size()
        case 2, 2:
            size, unit, item = a.shape[1], "columns", a.element_size() * (by_rows != (False, True))
        case 3, 2:
            size, unit, item = b.shape[1], "columns", b.element_size() if by_rows[1] else 2
        case _:
            return
    asserts = _has_grouped_kernel(a)
    multiple = ALIGNED_BYTES // item if item and asserts else 1
    if offs.numel():
        yield GroupEnds(offs, size, unit, hint=ENDS_HINT, multiple=multiple, asserts=asserts)


@precondition(*overloads("_scaled_grouped_mm"))
def scaled_grouped(a: Tensor, b: Tensor, *rest: Any) -> Iterator[Rule]:
    return grouped(a, b, *rest[2:3])


@precondition(*overloads("_scaled_grouped_mm_v2"))
def scaled_grouped_by_recipe(a: Tensor, b: Tensor, *rest: Any) -> Iterator[Rule]:
    return grouped(a, b, *rest[6:7])


def _has_grouped_kernel(a: Tensor) -> bool:
    """Hopper and Blackwell have one for bfloat16 and float8. Elsewhere PyTorch loops on the host."""
    is_narrow = a.dtype is torch.bfloat16 or a.element_size() == 1
    return a.is_cuda and is_narrow and torch.cuda.get_device_capability(a.device)[0] in (9, 10)
