"""Which batch of a DataLoader the program is working on, and which of its rows a fault lies in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchsan._compat.tensors import tensors_in
from torchsan.findings import Remark

MOST_ROWS = 20
TENSORS_COMPARED = 4


class Batch(NamedTuple):
    number: int
    """Counted from 0 in each epoch."""
    size: int | None


class Rows(NamedTuple):
    batch: Batch
    rows: tuple[int, ...]

    def remark(self) -> Remark:
        words = f"number {self.batch.number} of the epoch"
        if len(self.rows) > 1 and len(self.rows) == self.batch.size:
            words += f", all {self.batch.size} rows"
        elif self.rows:
            listed = ", ".join(map(str, self.rows))
            words += f", row{'s' * (len(self.rows) > 1)} {listed} of {self.batch.size}"
        return Remark("batch", words + " (counted from 0)")


class Loader(NamedTuple):
    workers: int = 0
    seed: int = 0
    """A worker's seed is this and its id."""
    batch_size: int | None = None


@dataclass
class Epoch:
    """One pass over a loader."""

    reads_ahead: bool
    loader: Loader = Loader()  # noqa: RUF009
    fetched: int = 0
    backward_passes: int = 0
    sizes: tuple[int | None, ...] = ()
    """Of the last few batches."""


class Batches:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.pinned: Batch | None = None
        """The batch that is being fetched, or run again."""

    def now(self) -> Batch | None:
        epoch = self.epoch
        if self.pinned is not None or epoch is None or not epoch.fetched:
            return self.pinned
        number = epoch.fetched - 1
        if epoch.reads_ahead:
            # Accelerate is one batch ahead, and Trainer a whole accumulation window more.
            trains = epoch.backward_passes or torch.is_grad_enabled() or epoch.fetched <= 2
            number = min(number, epoch.backward_passes) if trains else number - 1
        behind = epoch.fetched - number
        return Batch(number, epoch.sizes[-behind] if behind <= len(epoch.sizes) else None)


def splits(batch: Batch | None, shape: Sequence[int]) -> bool:
    """Whether the first dimension runs over the batch's rows, perhaps flattened with the next."""
    if not (batch and batch.size and shape and shape[0]):
        return False
    return shape[0] == batch.size or (len(shape) <= 2 and shape[0] % batch.size == 0)


def rows_of(batch: Batch | None, shape: Sequence[int], bad: Sequence[int]) -> Rows | None:
    """`bad` are positions along the first dimension of a tensor of this shape."""
    if batch is None or not batch.size or not splits(batch, shape):
        return batch and Rows(batch, ())
    each = shape[0] // batch.size
    return Rows(batch, tuple(sorted({position // each for position in bad}))[:MOST_ROWS])


def size_of(batch: Any) -> int | None:
    """The number of samples. It is not known where the tensors differ in length, as flat ids do."""
    tensors = itertools.islice(tensors_in(batch), TENSORS_COMPARED)
    lengths = {each.shape[0] for each in tensors if each.dim() and not each.is_nested}
    return lengths.pop() if len(lengths) == 1 else None
