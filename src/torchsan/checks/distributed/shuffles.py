"""A `DistributedSampler` that gives the same order in each epoch of training."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from torchsan.core import events
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.notices import after
from torchsan.core.patches import patched
from torchsan.core.sites import Site

ENOUGH_UPDATES = 2
"""A pass with fewer was an evaluation, or a look at one batch."""
MOST_DATASETS = 16


@dataclass
class _Pass:
    order: tuple[object, ...]
    """All that the order depends on."""
    epoch: int
    indices: Iterator[int]
    site: Site | None = None
    optimizer: weakref.ref[Optimizer] | None = None
    updates: int = 0
    repeats: int = 0


def install(monitor: Monitor) -> None:
    monitor.provide(Shuffles(monitor))
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    undo.enter_context(patched(DistributedSampler, "__iter__", after(_began)))


def _began(monitor: Monitor, indices: Iterator[int], sampler: DistributedSampler[int]) -> None:
    if not monitor.session.is_trial:
        monitor.part(Shuffles).begin(sampler, indices)


class Shuffles:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._running: dict[int, _Pass] = {}
        self._trained: dict[int, _Pass] = {}
        """By the id of a dataset, its last pass that was trained on."""
        self._fetched: int | None = None
        self._is_subscribed = False

    def begin(self, sampler: DistributedSampler[int], indices: Iterator[int]) -> None:
        key = id(sampler.dataset)
        self._running.pop(key, None)
        # A subclass may reorder what it gets. Every rank has the fault, and the first reports it.
        is_plain = type(sampler).__iter__ is DistributedSampler.__iter__
        if not (sampler.shuffle and is_plain and sampler.rank == 0):
            return
        if len(self._running) >= MOST_DATASETS:
            self._running.clear()
            self._trained.clear()
        order = _Same(sampler.dataset), sampler.seed + sampler.epoch, sampler.total_size
        self._running[key] = _Pass(order, sampler.epoch, indices)
        if not self._is_subscribed:
            self._is_subscribed = True
            self._monitor.events.subscribe(events.BatchFetched, self._fetch)
            self._monitor.events.subscribe(events.UpdateStarts, self._update)

    def _fetch(self, event: events.BatchFetched) -> None:
        self._fetched = id(event.dataset)
        if (running := self._running.get(self._fetched)) and running.site is None:
            running.site = self._monitor.sites.live()

    def _update(self, event: events.UpdateStarts) -> None:
        key, self._fetched = self._fetched, None
        if key is None or (running := self._running.get(key)) is None:
            return
        running.updates += 1
        if running.updates != ENOUGH_UPDATES:
            return
        running.optimizer = weakref.ref(event.optimizer)
        before, self._trained[key] = self._trained.get(key), running
        if before is None or (before.order, before.optimizer) != (running.order, running.optimizer):
            return
        running.repeats = before.repeats + 1
        # One pass that was cut short may have been a warm-up.
        if running.repeats > 1 or not operator.length_hint(before.indices):
            self._monitor.reporter.report(_fault(running), running.site, phase="input")


class _Same:
    """Equal for one object, without keeping it alive. A list has no weak reference."""

    def __init__(self, dataset: object) -> None:
        try:
            self._get: Callable[[], object] = weakref.ref(dataset)
        except TypeError:
            self._get = id(dataset).__int__

    def __eq__(self, other: object) -> bool:
        mine, theirs = self._get(), other._get() if isinstance(other, _Same) else None
        return mine is theirs or (isinstance(mine, int) and mine == theirs)

    __hash__ = None  # type: ignore[assignment]


def _fault(running: _Pass) -> Fault:
    return Fault(
        "repeated-shuffle",
        f"the `DistributedSampler` is still at epoch {running.epoch}, so this epoch has the same "
        "batches as the last, in the same order",
        "call `loader.sampler.set_epoch(epoch)` before each pass over the loader",
        details={"value": running.epoch},
        severity="warning",
    )
