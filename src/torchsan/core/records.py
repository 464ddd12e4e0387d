"""What the op log keeps of an op. It holds no tensor, as that would keep an autograd graph alive."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchsan._compat.ops import OpInfo
from torchsan.core.batches import Batch
from torchsan.core.sites import Site
from torchsan.findings import Phase


class Slot:
    """What is known of the values in a storage. On an accelerator it is filled in at the read."""

    fact: Any = None
    """What a family has concluded from them."""
    low: float | None = None
    high: float | None = None
    record: Record | None = None
    """The op that wrote them, until the read."""

    def __init__(self, fact: Any = None) -> None:
        self.fact = fact

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "record": None}


class Logged(NamedTuple):
    """A tensor as an op met it."""

    slot: Slot | None
    dtype: torch.dtype
    shape: Sequence[int]
    kind: type
    kept: Tensor | UntypedStorage | weakref.ref[UntypedStorage] | None
    """The tensor while its op runs; later its storage, if that is small or still there."""
    strides: Sequence[int] = ()
    offset: int = 0

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, tuple(self.shape), tuple(self.strides))


class Entry(NamedTuple):
    """One result of an op."""

    info: OpInfo
    bound: dict[str, Any]
    """The op's arguments by name, with a `Logged` for each tensor."""
    result: Logged
    site: Site
    phase: Phase
    step: int
    batch: Batch | None
    node: str | None
    """In a backward pass, the class of the node whose own op this is."""


Record = tuple[Any, ...]
"""An `Entry` in plain tuples, which cost far less to make: see `entry_of`."""


def entry_of(record: Record) -> Entry:
    info, names, arguments, result, _, _, context = record
    bound = dict(zip(names, map(_argument, arguments), strict=False))
    return Entry(info, bound, Logged(*result), *context)


def output_number(record: Record) -> int | None:
    """Which of the op's results it is, if the op can be called again as it is recorded."""
    return record[4]


def _argument(argument: Any) -> Any:
    if type(argument) is list:
        return list(map(_argument, argument))
    return Logged(*argument) if type(argument) is tuple else argument
