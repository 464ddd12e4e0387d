"""Family `graph`: the indices of a sparse tensor, checked as it is built.

Only the public constructors are checked. Kernels use private ones, and may fill in indices later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import sparse
from torchsan.checks.graph import ids, pointers
from torchsan.checks.graph.causes import Stray, likely_cause
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition
from torchsan.core.ranges import INTEGERS
from torchsan.findings.words import counted

aten = torch.ops.aten

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


@dataclass
class Coordinates(Rule):
    """The subject has a row of indices for each of `sizes`. A size that is inferred is None."""

    sizes: Sequence[int | None]

    def holds(self) -> bool:
        return all(map(ids.within, self._rows(), self.sizes))

    def broken(self) -> Tensor:
        return self._outside().any()

    def harmless(self) -> Tensor | None:
        if 0 in self.sizes:
            return None
        return self.subject.masked_fill(self._outside().view_as(self.subject), 0)

    def cpu_raises(self) -> bool:
        return False

    def fault(self) -> Fault:
        rows, outside = self._rows(), self._outside()
        bad = outside.any(0)
        entry = int(bad.nonzero()[0])
        row = int(outside[:, entry].nonzero()[0])
        value, bound = int(rows[row, entry]), self.sizes[row]
        other = min(1, len(rows) - 1) if row == 0 else 0
        first, second = sorted((row, other))
        edges = GraphEvidence(
            "sparse", rows[first], rows[second], self.sizes[first], self.sizes[second]
        )
        details = ids.describe_bad(edges, bad)
        limit = "indices start at 0"
        if bound is not None:
            limit = f"its size is {bound} ({ids.valid_ids(bound)})"
        if len(rows) == 1:
            del details["bad_edges"]  # They have only one end.
        return Fault(
            code="edge-out-of-range",
            message=f"entry {entry} of a sparse tensor has index {value} {self._along(row)}, "
            f"but {limit}",
            hint=likely_cause(Stray(edges, value, bound, rows[row].long())),
            label=f"out of range: {details['count']:,} of {counted(len(bad), 'entry', 'entries')}",
            details={"value": value, "bound": bound, **details},
        )

    def _along(self, row: int) -> str:
        return f"in dimension {row}"

    def _rows(self) -> Tensor:
        return self.subject.reshape(len(self.sizes), -1)

    def _outside(self) -> Tensor:
        return torch.stack(list(map(ids.outside, self._rows(), self.sizes)))


@dataclass
class PlainIndices(Coordinates):
    """The indices beside the pointers of a compressed layout."""

    line: str

    def _along(self, row: int) -> str:
        return f"in the dimension of its {self.line}s"


@dataclass
class InRowOrder(Rule):
    """For indices that are said to be coalesced.

    Repeats and the order within a row are let be, as PyG's own `EdgeIndex` makes such tensors.
    """

    def broken(self) -> Tensor:
        return self._drops().any()

    def harmless(self) -> Tensor:
        return self.subject

    def cpu_raises(self) -> bool:
        return False

    def fault(self) -> Fault:
        entry = int(self._drops().nonzero()[0]) + 1
        before, row = self.subject[0, entry - 1 : entry + 1].tolist()
        return ids.malformed(
            f"a sparse tensor is said to be coalesced, but entry {entry} is in row {row}, "
            f"after one in row {before}",
            "leave out `is_coalesced=True`, and call `.coalesce()` to sort the entries",
            value=row,
        )

    def _drops(self) -> Tensor:
        return self.subject[0, 1:] < self.subject[0, :-1]


@dataclass
class Pointers(Rule):
    entries: int
    line: str

    def broken(self) -> Tensor:
        return (self.subject != self.harmless()).any()

    def harmless(self) -> Tensor:
        return pointers.in_order(self.subject, self.entries)

    def cpu_raises(self) -> bool:
        return False

    def fault(self) -> Fault:
        fault = pointers.pointer_fault(self.subject, self.entries, self.line)
        assert fault is not None
        return fault


@dataclass
class WrongLength(Rule):
    """Known from the shapes alone, so it is given only if it is broken."""

    details: Fault

    def broken(self) -> Tensor:
        return torch.tensor(True)

    def cpu_raises(self) -> bool:
        return False

    def fault(self) -> Fault:
        return self.details


@precondition(aten.sparse_coo_tensor.indices, aten.sparse_coo_tensor.indices_size)
def coordinate(
    indices: Tensor,
    values: Tensor,
    size: Sequence[int] | None = None,
    *,
    is_coalesced: bool | None = None,
    **_: Any,
) -> Iterator[Rule]:
    if indices.dim() != 2 or not indices.numel() or indices.dtype not in INTEGERS:
        return
    if size is None:
        yield Coordinates(indices, [None] * len(indices))
    elif len(size) == len(indices) + values.dim() - 1:
        yield Coordinates(indices, size[: len(indices)])
    if is_coalesced:
        yield InRowOrder(indices)


@precondition(
    aten.sparse_compressed_tensor.comp_plain_value,
    aten.sparse_compressed_tensor.comp_plain_value_size,
    layout="SparseCsr",
)
def compressed(
    starts: Tensor,
    indices: Tensor,
    values: Tensor,
    size: Sequence[int] | None = None,
    *,
    layout: torch.layout | None = None,
    **_: Any,
) -> Iterator[Rule]:
    batch_dims = starts.dim() - 1
    if not starts.numel() or batch_dims < 0 or indices.dim() != starts.dim():
        return
    if not {starts.dtype, indices.dtype} <= INTEGERS or values.dim() < starts.dim():
        return
    block = values.shape[batch_dims + 1 :][:2] if layout in BLOCKED else (1, 1)
    counts: list[int | None] = [None, None]
    if size is not None and len(size) >= batch_dims + 2 and len(block) == 2 and all(block):
        counts = [size[batch_dims + dim] // block[dim] for dim in (0, 1)]
    names = ["block row", "block column"] if layout in BLOCKED else ["row", "column"]
    major, minor = (0, 1) if layout in BY_ROW else (1, 0)
    given, lines, entries = starts.shape[-1], counts[major], indices.shape[-1]
    if lines is not None and given != lines + 1:
        message = f"there are {counted(given, 'pointer')} for {counted(lines, names[major])}"
        hint = f"give {lines + 1}: one for the start of each {names[major]}, and then the total"
        yield WrongLength(starts, ids.malformed(message, hint, value=given, bound=lines + 1))
    yield Pointers(starts, entries, names[major])
    if indices.numel():
        yield PlainIndices(indices, [counts[minor]], names[minor])


def rules_of(tensor: Tensor) -> Iterator[Rule]:
    """The rules of the constructor, for a sparse tensor that exists."""
    if tensor.layout is torch.sparse_coo:
        return coordinate(*sparse.coordinate_parts(tensor), tensor.shape)
    if tensor.layout in BY_ROW:
        parts = tensor.crow_indices(), tensor.col_indices()
    else:
        parts = tensor.ccol_indices(), tensor.row_indices()
    return compressed(*parts, tensor.values(), tensor.shape, layout=tensor.layout)
