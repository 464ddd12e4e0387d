"""The rule that most kernels share: integers that must lie below a bound."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, UntypedStorage

from torchsan._compat.tensors import covers_storage
from torchsan.checks.index.causes import Cause, Overrun, likely_cause
from torchsan.checks.index.offence import EachElement, Offence, counts_up, extremes
from torchsan.core.fault import Fault
from torchsan.core.preconditions import IndexRule
from torchsan.findings.words import counted


@dataclass(frozen=True)
class Use:
    """What an op does with its integers, in the user's terms."""

    target: str
    """What they point into. It may name `{size}` (the bound and its unit), `{dim}`, `{shape}`."""
    causes: Sequence[Cause]
    unit: tuple[str, str] = ("element", "elements")
    noun: tuple[str, str] = ("index", "indices")
    code: str = "index-out-of-range"
    wraps: bool = False
    """Whether negative ones count from the end."""
    cpu_raises: bool = True


@dataclass
class InRange(EachElement, IndexRule):
    bound: int
    use: Use
    shape: Sequence[int] = ()
    """With `dim`, the tensor that is indexed."""
    dim: int = 0
    whole: weakref.ref[UntypedStorage] | None = field(default=None, kw_only=True)

    @property
    def least(self) -> int:
        return -self.bound if self.use.wraps else 0

    def read(self, values: Tensor) -> Tensor | None:
        """Which of `values` the kernel reads as indices; None for all."""
        return None

    def offenders(self, values: Tensor) -> Tensor:
        values = values.long()  # A narrower dtype would wrap the bounds.
        outside = (values < self.least) | (values >= self.bound)
        read = self.read(values)
        return outside if read is None else outside & read

    def holds(self) -> bool:
        low, high = extremes(self.subject)
        return (high < self.bound and (low >= 0 or low >= self.least)) or not self.broken()

    def harmless(self) -> Tensor | None:
        return super().harmless() if self.bound else None

    def limits(self) -> tuple[int, int, int | None] | None:
        reads_all = type(self).read is InRange.read and self.subject.dtype is torch.int64
        is_simple = reads_all and self.bound and not self.on_host
        return (self.least, self.bound - 1, None) if is_simple else None

    def cpu_raises(self) -> bool:
        return self.use.cpu_raises

    def fault(self) -> Fault:
        use, values = self.use, self.subject
        offence = Offence.of(values, self.offenders(values), self.bound, self.read(values.long()))
        size = counted(self.bound, *use.unit).replace(",", "")
        target = use.target.format(size=size, dim=self.dim, shape=list(self.shape))
        valid = f"valid: {self.valid()}" if self.bound else "none is valid"
        overrun = Overrun(
            offence.value,
            self.bound,
            offence.low,
            offence.high,
            tuple(self.shape),
            self.dim,
            counts_up(values),
            self._highest_around(),
        )
        return Fault(
            code=use.code,
            message=f"{use.noun[0]} {offence.value} is out of range for {target} ({valid})",
            hint=functools.partial(likely_cause, use.causes, overrun),
            label=offence.label(use.noun[1], "out of range"),
            details=offence.details,
        )

    def with_copy(self, copy: Tensor) -> Self:
        whole = self._whole()
        return replace(self, subject=copy, whole=None if whole is None else weakref.ref(whole))

    def _whole(self) -> UntypedStorage | None:
        """The storage that the subject is a slice of."""
        values = self.subject
        # Labels that are one column of a table have nothing to do with its other columns.
        is_column = 1 not in values.stride() and values.numel() > 1
        if covers_storage(values) or (is_column and self.use.code != "index-out-of-range"):
            return None
        return values.untyped_storage()

    def _highest_around(self) -> int | None:
        if (whole := self.whole() if self.whole else self._whole()) is None:
            return None
        return int(self.used(self.subject.new_empty(0).set_(whole).long()).max())

    def used(self, values: Tensor) -> Tensor:
        """Any values of this kind, with 0 for those that mark something else."""
        return values

    def valid(self) -> str:
        return f"{self.least} to {self.bound - 1}" if self.least < self.bound - 1 else "only 0"


@dataclass
class Padded(InRange):
    """Only the first `lengths` entries of each row are read."""

    lengths: Tensor | Sequence[int] = ()

    def read(self, values: Tensor) -> Tensor:
        lengths = torch.as_tensor(self.lengths, device=values.device)
        return torch.arange(values.shape[-1], device=values.device) < lengths.unsqueeze(-1)

    def broken(self) -> Tensor:
        return self.offenders(self.subject).any()

    def harmless(self) -> Tensor | None:
        return torch.where(self.offenders(self.subject), 0, self.subject) if self.bound else None
