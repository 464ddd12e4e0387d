"""Numbers this rank's collectives, and keeps the last of them."""

import dataclasses
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchsan._compat import autograd, distributed
from torchsan._compat.tensors import tensors_in
from torchsan.checks.distributed import records
from torchsan.checks.distributed.journal import KEPT, Journal
from torchsan.checks.distributed.records import NEW_GROUP, PAIRED, Collective, Frames, State
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings.words import dtype_name

MOST_FRAMES = 3
MOST_SOURCE = 200
MOST_GROUPS = 512
"""Each tag of a `send` makes a group, and a program may use a new tag for each message."""
CHECKED_AT_A_CALL = 4
LAST_FEW = 2

Key = tuple[str, int]


class _Group(NamedTuple):
    ranks: list[int]
    members: str
    backends: dict[str, str]


class Recorder:
    def __init__(self, monitor: Monitor, rank: int, journal: Journal | None) -> None:
        self._monitor = monitor
        self.rank = rank
        self._journal = journal
        self.counts: dict[str, int] = {}
        self.calls = 0
        self.batches = 0
        self.backward_site: Site | None = None
        """An accelerator's backward pass runs in threads that have no stack of the user's."""
        self.listeners: list[Callable[[Collective], object]] = []
        """Each is called before a collective is launched."""
        self._recent: deque[Collective] = deque(maxlen=KEPT)
        self._running: dict[Key, tuple[Collective, Any]] = {}
        self._groups: dict[str, _Group | None] = {}
        self._sites: weakref.WeakKeyDictionary[Site, tuple[Any, ...]] = weakref.WeakKeyDictionary()
        self._counts_pairs = True
        self._thread = threading.get_ident()
        self._has_other_threads = False
        self._cpu_time = 0.0
        self._lock = threading.RLock()

    def around(
        self,
        operation: distributed.Operation,
        group: dist.ProcessGroup,
        args: tuple[Any, ...],
        launch: distributed.Launch,
    ) -> Any:
        collective = None
        with self._monitor.checking():
            collective = self._enter(operation, group, args)
        if collective is None:
            return launch()
        try:
            result = launch()
        except Exception:
            self._take_back(collective)
            raise
        if collective.tracked:
            with self._lock:
                self._running[collective.key] = collective, distributed.work_of(result)
        return result

    def around_new_group(self, make: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if (made := distributed.made_group(args)) is None:
                return make(*args, **kwargs)
            number, ranks = made
            with self._monitor.checking(), self._lock:
                call = Collective(
                    NEW_GROUP, records.pack(ranks), number, NEW_GROUP, **self._caller()
                )
                self._add(call)
                if self.rank in ranks:
                    self._running[call.key] = call, None
            try:
                return make(*args, **kwargs)
            finally:
                with self._lock:
                    self._running.pop((NEW_GROUP, number), None)

        return recorded

    def _enter(
        self, operation: distributed.Operation, handle: dist.ProcessGroup, args: tuple[Any, ...]
    ) -> Collective | None:
        group = self._group(handle)
        shown = list(tensors_in(args[operation.shown or 0]))
        if group is None or not shown:
            return None
        backend = group.backends.get(shown[0].device.type)
        name, members = f"{handle.group_name}/{backend}", group.members
        peer = None if operation.peer is None else args[operation.peer]
        if peer is not None and not 0 <= peer < len(group.ranks):
            return None  # The backend refuses it.
        peer = None if peer is None else group.ranks[peer]
        if operation.name in PAIRED:
            if peer is None or len(self.counts) >= MOST_GROUPS:
                self._counts_pairs = False
            if not self._counts_pairs or peer is None or peer == self.rank:
                return None
            ends = (self.rank, peer) if operation.name == "send" else (peer, self.rank)
            name, members = f"{name}/{ends[0]}>{ends[1]}/{args[3]}", records.pack(ends)
        with self._lock:
            collective = Collective(
                name,
                members,
                self.counts.get(name, 0) + 1,
                operation.name,
                *_payload(operation, args, shown),
                peer=peer,
                tracked=backend == "gloo" and shown[0].is_cpu,
                **self._caller(),
            )
            self._add(collective)
        for listener in self.listeners:
            listener(collective)
        return collective

    def _add(self, collective: Collective) -> None:
        self.counts[collective.group] = collective.number
        self.calls += 1
        self._recent.append(collective)
        if self._journal is not None:
            self._journal.add(collective)
        self.drop_finished(CHECKED_AT_A_CALL)
        if len(self._running) > MOST_GROUPS:  # A send ends only if the program waits for it.
            del self._running[next(iter(self._running))]

    def _take_back(self, collective: Collective) -> None:
        """The backend has refused its arguments, and has not counted it."""
        with self._lock:
            if self._recent[-1] is collective:
                self._recent.pop()
                self.counts[collective.group] -= 1
                if self._journal is not None:
                    self._journal.take_back()

    def _group(self, handle: dist.ProcessGroup) -> _Group | None:
        try:
            if (name := handle.group_name) not in self._groups:
                ranks = dist.get_process_group_ranks(handle)
                pairs = (pair.split(":") for pair in dist.get_backend_config(handle).split(","))
                group = _Group(ranks, records.pack(ranks), dict(pairs))
                self._groups[name] = group if len(ranks) > 1 else None
        except (KeyError, ValueError, RuntimeError):
            return None  # It was made by hand, and torch.distributed does not know its ranks.
        return self._groups[name]

    def _caller(self) -> dict[str, Any]:
        site = self._monitor.sites.live()
        if site not in self._sites:
            issuer = distributed.issuer(place.file for place in reversed(site.stack))
            self._sites[site] = issuer, frames_of(site), sorted(site.silenced)
        issuer, frames, silenced = self._sites[site]
        if threading.get_ident() != self._thread:
            if not autograd.in_backward():
                self._has_other_threads = True
            elif not frames and self.backward_site is not None:
                frames = frames_of(self.backward_site)
                issuer = issuer if site.stack else "gradients"
        moment = {"step": self._monitor.session.step, "batches": self.batches}
        return {"issuer": issuer, "frames": frames, "silenced": silenced, **moment}

    def drop_finished(self, most: int | None = None) -> None:
        """A handle keeps its tensors alive, so it is held no longer than needed."""
        with self._lock:
            for key, (_, work) in list(itertools.islice(self._running.items(), most)):
                if work is not None and work.is_completed():
                    del self._running[key]

    def position(self) -> object:
        """A value that stays the same while the rank stands still."""
        frames = traceback.walk_stack(self._frame()) if self._frame() else ()
        return self.calls, [(id(frame), frame.f_lasti) for frame, _ in frames]

    def _frame(self) -> Any:
        return sys._current_frames().get(self._thread)

    def state(self, *, is_still: bool) -> State:
        """From any thread."""
        frames = list(traceback.walk_stack(self._frame())) if self._frame() else []
        here = frames_of(Site((frame, frame.f_lasti) for frame, _ in frames))
        with self._lock:
            running = [collective for collective, _ in self._running.values()][:KEPT]
            recent = {each.key: each for each in (*running, *self._recent)}
            counts = dict(self.counts)
        waits = [each for each in recent.values() if each in running or not each.tracked]
        waits = waits if is_still else []
        top = frames[0][0].f_code.co_filename if frames else ""
        is_idle = self._is_idle()
        in_call = bool(waits) and self._is_inside(waits[-1], here, top, is_idle)
        return State(
            self.rank,
            counts,
            list(recent.values()),
            [each.key for each in waits],
            blocked=in_call and not (self._has_other_threads or has_working_threads()),
            counts_pairs=self._counts_pairs,
            frames=here,
            step=self._monitor.session.step,
            batches=self.batches,
        )

    def _is_inside(self, collective: Collective, here: Frames, top: str, is_idle: bool) -> bool:
        """Whether the thread is sure to wait for it, and does not work on while it is open."""
        is_last = collective.tracked and collective is self._recent[-1]
        if not (is_last and collective.frames == here):
            return False
        is_ddps = collective.issuer in ("gradients", "ddp") and distributed.waits_for_ddp(top)
        return distributed.waits_for_call(top) or (is_ddps and is_idle)

    def _is_idle(self) -> bool:
        """Whether the main thread has used no CPU time since this was last asked."""
        is_main = self._thread == threading.main_thread().ident
        if not (is_main and hasattr(time, "pthread_getcpuclockid")):
            return False
        before = self._cpu_time
        self._cpu_time = time.clock_gettime(time.pthread_getcpuclockid(self._thread))
        return self._cpu_time == before

    def past(self) -> State:
        """Its last collectives alone."""
        with self._lock:
            recent = list(self._recent)[-LAST_FEW:]
            return State(self.rank, dict(self.counts), recent, counts_pairs=self._counts_pairs)

    def close(self) -> None:
        with self._lock:
            self._running.clear()


def _payload(
    operation: distributed.Operation, args: tuple[Any, ...], shown: list[torch.Tensor]
) -> tuple[list[int] | None, str | None, int | None]:
    """The shape, the dtype and the size."""
    if operation.shown is None:
        return None, None, None
    first, size = shown[0], None
    if operation.sized is not None and not first.is_sparse:
        size = sum(each.numel() for each in tensors_in(args[operation.sized]))
    shape = list(first.shape) if len(shown) == 1 else [sum(each.numel() for each in shown)]
    return shape, dtype_name(first.dtype), size


def has_working_threads() -> bool:
    """Whether the program has a second thread that it waits for, which may yet make a collective."""
    return any(
        each is not threading.main_thread() and not each.daemon for each in threading.enumerate()
    )


def frames_of(site: Site) -> Frames:
    """The blamed line, then the user's lines that led to it."""
    if site.location is None:
        return []
    own = [place for place in reversed(site.stack) if not place.library] or [site.location]
    return [
        [place.file, place.line, place.function]
        if len(place.source or "") > MOST_SOURCE
        else list(dataclasses.astuple(place))
        for place in own[:MOST_FRAMES]
    ]
