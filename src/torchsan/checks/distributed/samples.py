"""Now and then, takes checksums of a step and trades them with the next rank of each group."""

import math
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.checks.distributed import checksums, records
from torchsan.checks.distributed.channel import CUT_OFF, Channel, ChannelError
from torchsan.checks.distributed.checksums import Checksums
from torchsan.checks.distributed.recorder import Recorder
from torchsan.checks.distributed.records import Collective
from torchsan.checks.distributed.teams import WrapperCalled
from torchsan.core import events, optimizers
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

INTERVALS = ((16, 1), (256, 17), (None, 127))
"""Up to so many backward passes, a sample after every so many. Primes meet each optimizer."""
MOST_WAITING = 16
MOST_TRADES = 3
LATE_KEYS = 13
MOST_GROUPS = 4
MOST_CALLS = 4
REDUCTIONS = ("all_reduce", "reduce_scatter")


class Sample(NamedTuple):
    """What another rank sees of one update."""

    number: int
    """Of the backward pass before it."""
    layout: int
    """A checksum of the parameters' shapes."""
    counts: dict[str, int]
    """The collectives so far, in each group. Ranks that differ in this are at different points."""
    weights: Sequence[float] = ()
    gradients: Sequence[float] = ()
    data: Sequence[float] = ()


@dataclass(eq=False)
class Update:
    """A sample, with what only this rank knows of it."""

    sample: Sample
    checksums: Checksums
    parameters: list[int]
    """Their ids. Even a weak reference would keep `torch.utils.swap_tensors` from working."""
    sizes: list[int]
    step: int
    site: Site
    data_site: Site | None
    synced: dict[int, bool]
    """By the id of each DDP wrapper that was called: whether once outside `no_sync`."""
    is_posted: bool = False
    trades: int = 0
    """How often the peers' samples were looked for."""


@dataclass
class _Step:
    inputs: list[Tensor] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    calls: int = 0
    has_other_inputs: bool = False
    is_loss_shared: bool = False
    """The program made a collective of its own before the backward pass."""
    is_work_shared: bool = False
    """That one moved activations, as when the ranks split each sequence between them."""
    site: Site | None = None
    synced: dict[int, bool] = field(default_factory=dict)


class Group(NamedTuple):
    peer: int
    is_data_parallel: bool
    """DDP or FSDP reduces gradients in it."""


Comparison = Callable[[Update, Sample, Group], object]


class Sampler:
    def __init__(self, monitor: Monitor, recorder: Recorder, channel: Channel) -> None:
        self._monitor = monitor
        self._recorder = recorder
        self._channel = channel
        self.comparisons: list[Comparison] = []
        self.is_cut_off = False
        self._groups: dict[str, Group] = {}
        self._backward_passes = 0
        self._due = 1
        self._step = _Step()
        self._batch: list[Tensor] = []
        self._updates: list[Update] = []
        self._may_trade = False
        self._lock = threading.RLock()

    @property
    def _is_armed(self) -> bool:
        return self._backward_passes + 1 >= self._due and not (self.is_cut_off or _is_capturing())

    def fetched(self, event: events.BatchFetched) -> None:
        self._batch = checksums.of_data(event.batch) if self._is_armed else []
        self._begin_forward()

    def _begin_forward(self) -> None:
        """The collectives since the last update were for its logs."""
        if not (self._step.calls or self._step.losses):
            self._step.is_loss_shared = self._step.is_work_shared = False

    def called(self, event: WrapperCalled) -> None:
        step, wrapper = self._step, event.wrapper
        if not (self._is_armed and torch.is_grad_enabled()):
            return
        self._begin_forward()
        step.synced[id(wrapper)] = (
            step.synced.get(id(wrapper)) or wrapper.require_backward_grad_sync
        )
        step.calls += 1
        if step.calls <= MOST_CALLS:
            step.site = step.site or self._monitor.sites.live()
            with self._monitor.checking():
                step.inputs += checksums.of_data(event.inputs)
                step.has_other_inputs |= not checksums.is_plain(event.inputs)

    def backward(self, event: events.BackwardStarts) -> None:
        step = self._step
        if self._is_armed and event.into_grad and len(step.losses) < MOST_CALLS:
            step.losses += checksums.of_data(event.roots[:1])
            step.site = step.site or self._recorder.backward_site
        self._backward_passes += event.into_grad

    def update(self, event: events.UpdateStarts) -> None:
        step, self._step, passes = self._step, _Step(), self._backward_passes
        if self._may_trade and not _is_capturing():
            self._trade_alone(patience=math.inf)  # No collective has come since the last update.
        self._may_trade = bool(self._updates) and not self.is_cut_off
        if passes < self._due or self.is_cut_off or not self._groups or _is_capturing():
            return
        interval = next(every for until, every in INTERVALS if until is None or passes < until)
        self._due = (passes // interval + 1) * interval
        parameters = optimizers.parameters(event.optimizer)
        norms = checksums.norms([*parameters, *(each.grad for each in parameters)])
        layout = zlib.crc32(repr([tuple(each.shape) for each in parameters]).encode())
        counts = {name: self._recorder.counts[name] for name in self._groups}
        del self._updates[MOST_WAITING - 1 :]  # The first ones tell where the ranks parted.
        self._updates.append(
            Update(
                Sample(passes, layout, counts),
                Checksums([*norms, *self._data(step)]),
                list(map(id, parameters)),
                [each.numel() for each in parameters],
                self._monitor.session.step,
                self._monitor.sites.live(),
                step.site,
                step.synced,
            )
        )
        self._may_trade = True

    def _data(self, step: _Step) -> list[Tensor]:
        """Each rank may take its own part of a batch, or have its own targets for one input."""
        if step.is_work_shared:
            return []
        if step.inputs and self._batch and not step.has_other_inputs:
            return [*step.inputs, *self._batch]
        if step.inputs or self._batch or not step.is_loss_shared:
            return [*step.inputs, *self._batch, *step.losses] if step.losses else []
        return []

    def before(self, collective: Collective) -> None:
        """Trading here is safe: no rank can end, and close the store, before this call is made."""
        step, name = self._step, collective.group
        if collective.issuer == "program" and not step.losses and collective.op != "barrier":
            step.is_loss_shared = True
            step.is_work_shared |= collective.op != "all_reduce" and "float" in str(
                collective.dtype
            )
        is_reduction = collective.op in REDUCTIONS
        by_wrapper = collective.issuer == "ddp" or (is_reduction and collective.issuer != "program")
        known = self._groups.get(name)
        if known is not None and by_wrapper and not known.is_data_parallel:
            self._groups[name] = Group(known.peer, True)
        elif known is None and (is_reduction or by_wrapper) and len(self._groups) < MOST_GROUPS:
            peer = records.next_after(self._recorder.rank, collective.ranks)
            self._groups[name] = Group(peer, by_wrapper)
        if self._may_trade and not _is_capturing():
            self._may_trade = False
            self._compare(MOST_TRADES)
            self._post()

    def finish(self) -> None:
        """The rank leaves the job."""
        self._trade_alone(patience=0)

    def _trade_alone(self, patience: float) -> None:
        """With no collective to come, rank 0 may be closing the store just now."""
        self._post()
        if self._recorder.rank == 0 or not self._channel.is_held_by_rank_0:
            self._compare(patience)

    def _post(self) -> None:
        with self._lock:
            for update in self._updates:
                if not update.is_posted and (values := update.checksums.values()) is not None:
                    count = len(update.parameters)
                    update.is_posted = True
                    update.sample = sample = update.sample._replace(
                        weights=values[:count],
                        gradients=values[count : 2 * count],
                        data=values[2 * count :],
                    )
                    self._channel.post_quietly(_key(self._recorder.rank, sample.number), sample)

    def _compare(self, patience: float) -> None:
        """In order, as far as the peers have got."""
        # The last rank of a group compares nothing: its pair with the first would add no news.
        groups = {name: g for name, g in self._groups.items() if g.peer > self._recorder.rank}
        try:
            with self._lock:
                while self._updates and self._compared(self._updates[0], groups, patience):
                    del self._updates[0]
        except ChannelError:
            self.is_cut_off = True
            self._monitor.session.cannot_see(CUT_OFF)

    def _compared(self, update: Update, groups: dict[str, Group], patience: float) -> bool:
        if not update.is_posted:
            return False
        mine, theirs = update.sample, {}
        for peer in {group.peer for group in groups.values()}:
            fields = self._channel.read(_key(peer, mine.number))
            if fields and (sample := Sample(*fields)).number == mine.number:
                theirs[peer] = sample
        # It is there once the peer has made the same update, and then a collective with this rank.
        may_come = update.trades < patience
        update.trades += math.isfinite(patience)
        if may_come and any(group.peer not in theirs for group in groups.values()):
            return False
        for name, group in groups.items():
            if group.peer in theirs and _are_alike(mine, theirs[group.peer], name):
                for compare in self.comparisons:
                    compare(update, theirs[group.peer], group)
        return True


def _key(rank: int, number: int) -> str:
    """Later samples take the places of earlier ones, so that the store does not grow."""
    first = INTERVALS[0][0] or 0
    return f"samples/{rank}/{number if number <= first else first + 1 + number % LATE_KEYS}"


def _are_alike(mine: Sample, theirs: Sample, group: str) -> bool:
    same_moment = mine.number == theirs.number and mine.counts.get(group) == theirs.counts.get(
        group
    )
    return same_moment and mine.layout == theirs.layout


def _is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and even asking an event is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
