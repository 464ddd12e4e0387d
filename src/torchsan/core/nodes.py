"""Leads from an autograd node to where it was made.

An op is seen before its node exists, so the node is known by its sequence number. Each thread
counts those from 0. The session's thread has a ring by number; the nodes of others are marked.
"""

import threading
import weakref
from typing import Any, Generic, TypeVar

from torch import Tensor

from torchsan._compat import autograd
from torchsan._compat.tensors import tensors_in

S = TypeVar("S")

MOST_NODES = 1 << 17
"""A backward op finds its forward line if no more autograd nodes than this were made since."""
MOST_SKIPPED = 64
"""The commonest views make nodes too, and are not noted. So many get the site of the next op."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.last = -1
        self.unmarked: dict[int, Any] = {}


class NodeSites(Generic[S]):
    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self._last = -1
        self._ring: list[S | None] = [None] * MOST_NODES
        self._other = _Thread()
        self._results: dict[int, tuple[weakref.ref[Tensor], dict[int, S]]] = {}
        """Results in other threads whose nodes are yet to be marked, with that thread's sites."""
        self._key = f"torchsan-{id(self)}"
        self._has_marks = False

    def note(self, site: S, result: object, ahead: int = 0) -> None:
        number = autograd.next_sequence_number() - 1 + ahead
        if self._results:
            self._mark()
        if threading.get_ident() != self._owner:
            self._note_in_other_thread(site, result, number)
        elif number == self._last + 1:
            self._ring[number % MOST_NODES], self._last = site, number
        elif number > self._last:
            for each in range(max(self._last + 1, number - MOST_NODES), number + 1):
                self._ring[each % MOST_NODES] = site if number - each < MOST_SKIPPED else None
            self._last = number

    def of(self, node: Any) -> S | None:
        if node is None:
            return None
        if self._has_marks:
            self._mark()
            if (site := node.metadata.get(self._key)) is not None:
                return site
        number = autograd.sequence_number(node)
        is_kept = self._last - MOST_NODES < number <= self._last
        return self._ring[number % MOST_NODES] if is_kept else None

    def _note_in_other_thread(self, site: S, result: object, number: int) -> None:
        thread = self._other
        if number <= thread.last:
            return
        unmarked = thread.unmarked
        for each in range(max(thread.last, number - MOST_SKIPPED) + 1, number + 1):
            unmarked[each] = site
        while len(unmarked) > 4 * MOST_SKIPPED:
            unmarked.pop(min(list(unmarked)), None)
        thread.last, self._has_marks = number, True
        for tensor in tensors_in(result):
            if tensor.is_floating_point() or tensor.is_complex():
                self._results[id(tensor)] = weakref.ref(tensor), unmarked

    def _mark(self) -> None:
        for key, (ref, unmarked) in list(self._results.items()):
            tensor = ref()
            nodes = [] if tensor is None else [autograd.node_behind(tensor)]
            # Another thread may not have given its result a node yet.
            if nodes != [None] or unmarked is self._other.unmarked or not unmarked:
                self._results.pop(key, None)
            while nodes:
                node = nodes.pop()
                if node is None or self._key in node.metadata:
                    continue
                if (site := unmarked.pop(autograd.sequence_number(node), None)) is not None:
                    node.metadata[self._key] = site
                    nodes += [earlier for earlier, _ in node.next_functions]
