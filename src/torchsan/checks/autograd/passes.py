"""The latest backward passes, and the line that made an autograd node."""

import weakref
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from torchsan._compat import autograd
from torchsan.core import events
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

KEPT_PASSES = 16
KEPT_CALLS = 256


class Pass(NamedTuple):
    site: Site
    next_node: int
    """The nodes that existed as it began have lower sequence numbers."""
    step: int
    keeps_graph: bool
    roots: list[weakref.ref[Tensor]]


class Maker(NamedTuple):
    site: Site
    is_exact: bool
    """False for the call of a model whose ops were not seen."""


class Passes:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.latest: deque[Pass] = deque(maxlen=KEPT_PASSES)
        self.first_node = autograd.next_sequence_number()
        self._unseen: deque[tuple[int, int, Site]] = deque(maxlen=KEPT_CALLS)
        self._call_began: int | None = None
        monitor.events.subscribe(events.BackwardStarts, self._backward_starts)
        if monitor.settings.level == "watch":
            monitor.events.subscribe(events.CallStarts, self._call_starts)
            monitor.events.subscribe(events.CallEnded, self._call_ended)

    def maker_of(self, node: Any) -> Maker | None:
        number = autograd.sequence_number(node)
        if number < self.first_node:
            return None
        for first, end, call in self._unseen:
            if first <= number < end:
                return Maker(call, False)
        if len(self._unseen) == KEPT_CALLS and number < self._unseen[0][0]:
            return None
        site = self._monitor.sites.of_node(node)
        return Maker(site, True) if site and site.location else None

    def _backward_starts(self, event: events.BackwardStarts) -> None:
        monitor, roots = self._monitor, list(map(weakref.ref, event.roots))
        number, step = autograd.next_sequence_number(), monitor.session.step
        self.latest.append(Pass(monitor.sites.live(5), number, step, event.keeps_graph, roots))

    def _call_starts(self, event: events.CallStarts) -> None:
        self._call_began = None if event.is_backward else autograd.next_sequence_number()

    def _call_ended(self, event: events.CallEnded) -> None:
        first, end = self._call_began, autograd.next_sequence_number()
        if first is not None and end > first and not self._monitor.sees_ops:
            self._unseen.append((first, end, self._monitor.sites.live(5)))
