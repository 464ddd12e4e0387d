"""Gets batches out of a loader."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from torchsan.core.ledger import sanitizer_errors
from torchsan.findings import Finding


@dataclass(frozen=True)
class Batch:
    number: int
    samples: list[Any] | None
    """The index in the data set of each row."""
    data: Any = None
    errors: list[Finding] | None = None
    """What kept the loader from making it."""

    @property
    def size(self) -> int | None:
        return len(self.samples) if self.samples else None


def fetch(
    loader: Iterable[Any],
    findings_for: Callable[[Exception], list[Finding]],
    cannot_see: Callable[[str], None],
) -> Generator[Batch, None, None]:
    samples: deque[list[Any]] = deque()
    iterator = iter(_recorded(loader, samples))
    for number in itertools.count():
        try:
            data, errors = _next(iterator, findings_for)
        except StopIteration:
            return
        except Exception as failure:
            failure.add_note(f"torchsan.preflight stopped as the loader made batch {number}")
            raise
        yield Batch(number, samples.popleft() if samples else None, data, errors)
        if errors and not _is_indexed(loader):
            cannot_see(f"the batches after {number}, as the loader cannot go on after an error")
            return


def _next(
    iterator: Iterator[Any], findings_for: Callable[[Exception], list[Finding]]
) -> tuple[Any, list[Finding]]:
    try:
        return next(iterator), []
    except StopIteration:
        raise
    except Exception as failure:
        refusals = [error.finding for error in sanitizer_errors(failure)]
        return None, refusals[:1] or findings_for(failure)


def count(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _is_indexed(loader: object) -> TypeGuard[DataLoader[Any]]:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


def generators_of(loader: object) -> list[torch.Generator]:
    """The generators that decide a loader's order."""
    batcher = getattr(loader, "batch_sampler", None)
    owners = loader, batcher, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)
    found = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in found if isinstance(each, torch.Generator)]


class _Recording:
    def __init__(self, sampler: Any, samples: deque[list[Any]]) -> None:
        self._sampler, self._samples = sampler, samples

    def __iter__(self) -> Iterator[Any]:
        for indices in self._sampler:
            self._samples.append(list(indices))
            yield indices

    def __len__(self) -> int:
        return len(self._sampler)


def _recorded(loader: Iterable[Any], samples: deque[list[Any]]) -> Iterable[Any]:
    """A loader like `loader` that notes in `samples` the data set's indices of each batch."""
    if not _is_indexed(loader):
        return loader
    duplicate = copy.copy(loader)
    # Workers of its own, so that the random state of the user's is left alone.
    vars(duplicate).update(persistent_workers=False, in_order=True)
    if loader.batch_sampler is not None:
        vars(duplicate).update(batch_sampler=_Recording(loader.batch_sampler, samples))
    return duplicate


class _CloneTensors(TorchFunctionMode):
    """`deepcopy` of a view would copy all that it is a view of, often the whole data set."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def copied(batch: Any) -> Any:
    with _CloneTensors():
        return copy.deepcopy(batch)
