"""Counts, lengths, offsets and masks, which must agree with the size of what they divide up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from torchsan._compat.tensors import unexpanded
from torchsan.checks.index.causes import CAST_FROM_NONFINITE, NONFINITE_CAST_HINT
from torchsan.checks.index.offence import INDEX_DTYPES, EachElement, Offence
from torchsan.checks.index.offsets import Offsets
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition
from torchsan.findings.words import counted, dtype_name

aten = torch.ops.aten

SIGNED_DTYPES = INDEX_DTYPES | {torch.int16, torch.int8}
DIFFERENCE_HINT = (
    "if these are differences of boundaries, two boundaries are out of order or one lies past the "
    "end; if {value} marks padding, use 0 for it"
)
BINCOUNT_HINT = (
    "if {value} marks padding or unlabelled data, count the rest: `values[values >= 0]`; "
    "if it is a real value, subtract the least value first"
)


@dataclass
class NotNegative(EachElement):
    name: str = ""
    hint: str = DIFFERENCE_HINT

    def offenders(self, values: Tensor) -> Tensor:
        return values < 0

    def holds(self) -> bool:
        return self.subject.min().item() >= 0

    def fault(self) -> Fault:
        offence = self.offence()
        from_nan = offence.value in CAST_FROM_NONFINITE
        return Fault(
            code="negative-count",
            message=f"{self.name} {offence.value} is negative (valid: 0 or more)",
            hint=NONFINITE_CAST_HINT if from_nan else self.hint.format(value=offence.value),
            label=offence.label("values", "negative"),
            details=offence.details,
        )


@dataclass
class Parts(Rule):
    """Each row holds the sizes of the parts of a whole."""

    whole: int
    name: str
    whole_name: str
    unchecked: bool = False
    """The kernel takes any sizes: too few leave a rest, and too many read out of bounds."""
    on_host: bool = False
    """As for `EachElement`."""

    def _wrong_sums(self) -> Tensor:
        sums = self.subject.sum(-1)
        return sums > self.whole if self.unchecked else sums != self.whole

    def broken(self) -> Tensor:
        return (self.subject < 0).any() | self._wrong_sums().any()

    def harmless(self) -> Tensor | None:
        if self.on_host:
            return None
        place = torch.arange(self.subject.shape[-1], device=self.subject.device)
        all_in_the_first = (place == 0).to(self.subject.dtype) * self.whole
        return torch.where(self.broken(), all_in_the_first, self.subject)

    def cpu_raises(self) -> bool:
        # With a negative size, `repeat_interleave` may write out of bounds before it notices.
        return not self.unchecked and not (self.subject < 0).any()

    def fault(self) -> Fault:
        signs = NotNegative(self.subject, self.name)
        if not signs.holds():
            return signs.fault()
        offence = Offence.of(self.subject.sum(-1), self._wrong_sums(), self.whole)
        return Fault(
            code="size-mismatch",
            message=f"the {self.name}s add up to {offence.value}, "
            f"but {self.whole_name} is {self.whole}",
            hint=f"if the data was filtered, padded or cut after the {self.name}s were counted, "
            f"count them again; if they were rounded, give the difference of "
            f"{abs(offence.value - self.whole)} to one of them",
            label=offence.label("sums", "wrong"),
            details=offence.details,
        )


@dataclass
class EnoughSource(Rule):
    """The subject is a mask, of which each true element takes `repeats` elements of a source."""

    repeats: int
    source: Sequence[int]

    def _needed(self) -> Tensor:
        mask = unexpanded(self.subject)
        return mask.sum() * (self.repeats * self.subject.numel() // mask.numel())

    def broken(self) -> Tensor:
        return self._needed() > math.prod(self.source)

    def harmless(self) -> Tensor:
        return (unexpanded(self.subject) & ~self.broken()).expand_as(self.subject)

    def fault(self) -> Fault:
        needed, given = int(self._needed()), math.prod(self.source)
        width = self.source[-1] if len(self.source) > 1 else 0
        in_rows = width > 1 and needed % width == 0
        return Fault(
            code="size-mismatch",
            message=f"the mask of `masked_scatter` selects {counted(needed, 'element')}, "
            f"but the source has only {given:,}",
            hint="if the mask marks placeholder tokens (for an image, say), the input has more of "
            "them than there are features: make one placeholder for each feature vector",
            label=f"{counted(needed // width, 'place')} for {counted(given // width, 'vector')} "
            f"of size {width}"
            if in_rows
            else "",
            details={
                "value": needed,
                "bound": given,
                "shape": list(self.subject.shape),
                "dtype": dtype_name(self.subject.dtype),
            },
        )


def _masked(shape: Sequence[int], mask: Tensor, source: Sequence[int]) -> Iterator[Rule]:
    if mask.dtype is not torch.bool or not mask.numel():
        return
    sizes = list(zip_longest(reversed(shape), reversed(mask.shape), fillvalue=1))
    if all(size == masked or 1 in (size, masked) for size, masked in sizes):
        yield EnoughSource(mask, math.prod(size for size, masked in sizes if masked == 1), source)


@precondition(aten.masked_scatter.default, aten.masked_scatter.out, aten.masked_scatter_.default)
def masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor, **_: object) -> Iterator[Rule]:
    return _masked(tensor.shape, mask, source.shape)


@precondition(aten.masked_scatter_backward.default, echo=True)
def masked_scatter_backward(grad: Tensor, mask: Tensor, source: Sequence[int]) -> Iterator[Rule]:
    return _masked(grad.shape, mask, source)


@precondition(aten.repeat_interleave.Tensor, aten.repeat_interleave.Tensor_out)
def repeats(counts: Tensor, *, output_size: int | None = None, **_: object) -> Iterator[Rule]:
    if counts.dtype not in INDEX_DTYPES or counts.dim() != 1 or not counts.numel():
        return
    if output_size is None:
        yield NotNegative(counts, "repeat count", on_host=True)
    elif output_size >= 0:
        yield Parts(counts, output_size, "repeat count", "`output_size`")


@precondition(aten.bincount.default, aten.bincount.out)
def bincount(values: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    if values.dtype in SIGNED_DTYPES and values.dim() == 1 and values.numel():
        yield NotNegative(values, "the `bincount` value", BINCOUNT_HINT, on_host=True)


@precondition(aten.segment_reduce.default, aten.segment_reduce.out)
def segments(
    data: Tensor,
    *_: object,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    **__: object,
) -> Iterator[Rule]:
    cuts = lengths if offsets is None else offsets
    if cuts is None or cuts.dtype not in INDEX_DTYPES or not cuts.numel():
        return
    if not -data.dim() <= axis < data.dim() or axis % data.dim() != cuts.dim() - 1:
        return
    if offsets is None:
        names = "segment length", "the size of the data"
        yield Parts(cuts, data.shape[axis], *names, unchecked=unsafe, on_host=not unsafe)
    else:
        yield Offsets(cuts, data.shape[axis], "elements")


@precondition(aten._segment_reduce_backward.default, echo=True)
def segments_backward(
    _grad: Tensor,
    _output: Tensor,
    data: Tensor,
    *_: object,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    **__: object,
) -> Iterator[Rule]:
    return segments(data, lengths=lengths, offsets=offsets, axis=axis, unsafe=True)
