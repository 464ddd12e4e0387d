"""Which line gave each attribute of a PyG graph its value."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.graph import reporting
from torchsan.checks.graph.pyg_graphs import Field, Flaw, dense, holds_ids
from torchsan.core.fault import Fault
from torchsan.core.identity import ByIdentity
from torchsan.core.monitor import Monitor
from torchsan.core.ranges import INTEGERS
from torchsan.core.sites import Site

MARK = "_torchsan_graph"
"""On the storage of an attribute, so that its views lead back to the graph."""
MOST_RECENT = 64
_WIRING = {"edge_index": "batch", "batch": "edge_index"}

_order = itertools.count()


class Assignment(NamedTuple):
    site: Site | None
    order: int
    resized: bool = False
    """It replaced a value of another size, or may have: it came from a file or a worker."""
    by_library: bool = False
    """PyG's own code set it, as a transform does."""
    batched: bool = False
    """The value is what batching made of the graphs' own."""
    cause: Fault | None = None
    """The fault that was found in this value, or in the first graph's part of it, before its use."""
    version: int | None = None


class History:
    __slots__ = ("assignments", "built", "is_shared", "judged")

    def __init__(self, built: Assignment | None = None, *, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self.built = built
        """It stands for each attribute that has no assignment of its own."""
        self.assignments: dict[str, Assignment] = {}
        self.judged: set[object] = set()
        """The uses that were checked since the last assignment."""


histories: ByIdentity[History] = ByIdentity()
_recent: deque[weakref.ref[Any]] = deque(maxlen=MOST_RECENT)
rewired: deque[weakref.ref[Any]] = deque(maxlen=4)
"""Batches whose edges are the program's own, until a layer has run on them."""


def forget() -> None:
    histories.clear()
    _recent.clear()
    rewired.clear()


def history(store: Any) -> History:
    """The store's own history, which may be changed."""
    past = histories.get(store)
    if past is not None and not past.is_shared:
        return past
    own = histories.set(store, History(past.built if past else None))
    own.assignments.update(past.assignments if past else ())
    return own


def assignment(held: Field | None) -> Assignment | None:
    if held is None or (past := histories.get(held[0])) is None:
        return None
    return past.assignments.get(held[1], past.built)


def build(store: Any, site: Site) -> None:
    """A constructor has given the store all that it holds."""
    built = Assignment(site, next(_order))
    histories.set(store, History(built))
    for key, value in store._mapping.items():
        if holds_ids(key):
            carry(store, key, value, built)


def build_like(store: Any, model: History) -> None:
    """The same at less cost: the store shares a history until it has one of its own to tell."""
    _recent.append(histories.watch(store, model))


def assign(store: Any, key: str, value: Any, site: Site | None, **how: Any) -> None:
    carry(store, key, value, Assignment(site, next(_order), **how))


def carry(store: Any, key: str, value: Any, assigned: Assignment, *, same: bool = False) -> None:
    """Let `value` stand for what was assigned: that tensor itself (`same`), or a copy of it."""
    past = history(store)
    past.judged.clear()
    is_ids = holds_ids(key)
    may_index = is_ids or (assigned.batched and getattr(value, "dtype", None) in INTEGERS)
    if may_index and (values := dense(value)) is not None:
        if not same:
            assigned = Assignment(*assigned[:-1], dispatch.version(values))
        reference = weakref.ref(store)
        setattr(values.untyped_storage(), MARK, (reference, key))
        if is_ids:
            _recent.append(reference)
    past.assignments[key] = assigned
    if not assigned.batched and _WIRING.get(key) in store._mapping:
        rewired.append(weakref.ref(store))


def is_changed(held: Field) -> bool:
    """Whether the ids were written in place since they were assigned."""
    past, values = assignment(held), dense(held[0]._mapping.get(held[1]))
    if past is None or past.version is None or values is None:
        return False
    return dispatch.version(values) != past.version


def holder(tensor: Tensor) -> Field | None:
    """The attribute that `tensor` is, or is a view of."""
    storage = tensor.untyped_storage()
    reference, key = getattr(storage, MARK, (None, ""))
    if reference is None or (store := reference()) is None or store._parent() is None:
        return None
    values = dense(store._mapping.get(key))
    return (store, key) if values is not None and values.untyped_storage() is storage else None


def recent_graphs() -> Iterator[Any]:
    """The graphs that were last given edges, newest first."""
    stores = (reference() for reference in reversed(list(_recent)))
    graphs = (store._parent() for store in stores if store is not None)
    return iter({id(graph): graph for graph in graphs if graph is not None}.values())


def may_be_left_over(flaw: Flaw) -> bool:
    """Whether the subject outlived the edges or nodes that it describes, and may never be used.

    PyG's own `AddSelfLoops` leaves `edge_attr` so, `LineGraph` `x`, and `FixedPoints` `face`.
    """
    if flaw.subject is None or flaw.measure is None:
        return False
    measure = assignment(flaw.measure)
    if flaw.subject[1] == "edge_index" and (measure is None or flaw.measure[1] == "num_nodes"):
        return False
    if measure is None:  # The graph is a slice of a data set, which may have been transformed.
        return True
    if flaw.measure[1] == "edge_index":
        return measure.resized
    return measure.by_library and blamed(flaw) is measure


def pin(flaw: Flaw) -> None:
    """Keep the blame where it is now, through whatever slices the graph later."""
    if flaw.subject is not None and (line := blamed(flaw)) is not None:
        store, key = flaw.subject
        history(store).assignments[key] = line._replace(cause=flaw.fault)


def pinned_flaws(store: Any) -> Iterator[Flaw]:
    """The faults that wait for an attribute of the store to be used."""
    for key, assigned in history(store).assignments.items():
        if assigned.cause is not None and key in store._mapping:
            yield Flaw(assigned.cause, subject=(store, key))


def blamed(flaw: Flaw) -> Assignment | None:
    """The subject's assignment, unless the count that it must fit was replaced afterwards."""
    subject, measure = assignment(flaw.subject), assignment(flaw.measure)
    if measure is None or not measure.resized or (subject and subject.cause):
        return subject
    return measure if subject is None or measure.order > subject.order else subject


def report(monitor: Monitor, flaw: Flaw, used: Site | None = None, **how: Any) -> None:
    line = blamed(flaw) or Assignment(None, 0)
    fault = line.cause if line.cause and line.cause.code == flaw.fault.code else flaw.fault
    changed = "end" in flaw.fault.details and flaw.subject is not None and is_changed(flaw.subject)
    reporting.report(monitor, fault, flaw.edges, line.site, used, changed=changed, **how)
