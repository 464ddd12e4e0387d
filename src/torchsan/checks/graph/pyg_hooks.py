"""PyG: a graph is filled in step by step, so each step is noted, and it is judged at its use."""

import sys
from contextlib import ExitStack, nullcontext
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torchsan._compat import dispatch
from torchsan.checks.graph import (
    pyg_batches,
    pyg_feeders,
    pyg_graphs,
    pyg_history,
    pyg_shifts,
    pyg_unfixed,
)
from torchsan.checks.graph.pyg_history import History, histories
from torchsan.checks.graph.pyg_indexing import Indexing
from torchsan.checks.graph.pyg_tables import Tables
from torchsan.checks.graph.reporting import CHECKED, as_warning
from torchsan.core import events
from torchsan.core.monitor import Monitor, active
from torchsan.core.notices import Function, after, before
from torchsan.core.patches import patched
from torchsan.core.sites import Site

_PYG = "torch_geometric."
USES = {
    "Data": ("edge_subgraph", "subgraph", "to_heterogeneous"),
    "HeteroData": ("edge_subgraph", "subgraph", "to_homogeneous"),
}
SETTERS = frozenset({"__init__", "__setattr__", "__setitem__", "update"})
"""These functions of PyG's only pass on their caller's value, as its properties do."""
BLIND_TRANSFORMS = frozenset({"Compose", "NormalizeFeatures", "ToDevice"})


def install(monitor: Monitor) -> None:
    monitor.share(_patch)
    tables = Tables(monitor)
    indexing = Indexing(monitor, tables)
    on = monitor.events.subscribe
    on(events.PreconditionChecked, indexing.used)
    on(events.PreconditionBroken, indexing.refused)
    on(events.ValueRead, indexing.leaves)


def install_in_transforms(monitor: Monitor) -> None:
    monitor.share(_patch_transforms)


def _patch(undo: ExitStack) -> None:
    data = sys.modules["torch_geometric.data"]
    batch, dataset, storage = (
        sys.modules[f"{data.__name__}.{name}"] for name in ("batch", "in_memory_dataset", "storage")
    )
    patches = [
        (storage.BaseStorage, "__setitem__", _noting),
        (storage.BaseStorage, "__copy__", _copying),
        (storage.BaseStorage, "__deepcopy__", _copying),
        (storage.BaseStorage, "__getstate__", before(_check_pickled)),
        (storage.BaseStorage, "__setstate__", after(_note_loaded)),
        (data.Data, "__init__", _constructing),
        (data.TemporalData, "__init__", _constructing),
        (data.TemporalData, "index_select", before(_check_events)),
        (batch, "collate", _batching),
        (dataset, "collate", before(_check_dataset)),
        *((getattr(data, kind), "validate", before(_validated)) for kind in USES),
        *((getattr(data, kind), use, before(_check_cut)) for kind in USES for use in USES[kind]),
    ]
    for patch in patches:
        undo.enter_context(patched(*patch))
    undo.callback(pyg_history.forget)
    undo.callback(pyg_shifts.forget)
    undo.callback(pyg_feeders.forget)


def _patch_transforms(undo: ExitStack) -> None:
    transform = sys.modules["torch_geometric.transforms"].BaseTransform
    undo.enter_context(patched(transform, "__call__", before(_check_transformed)))


def _noting(assign: Function) -> Function:
    @dispatch.uncompiled
    def noted(store: Any, key: str, value: Any) -> None:
        # In this order, as it runs for each attribute of each sample, mostly with no monitor.
        if not is_dynamo_compiling() and (monitor := active()) and not is_compiling():
            caller = sys._getframe(1)
            if not _is_pygs(caller, "separate"):  # It takes a graph out of a checked batch.
                try:
                    _note(monitor, store, key, value, caller)
                except Exception as error:
                    monitor.session.bug(error)
        assign(store, key, value)

    return noted


def _note(monitor: Monitor, store: Any, key: str, value: Any, caller: FrameType) -> None:
    if not isinstance(key, str) or not (isinstance(value, Tensor | int) or hasattr(value, "shape")):
        return
    old, past = store._mapping.get(key), pyg_history.assignment((store, key))
    if past is not None and _is_pygs(caller, "apply"):  # `to`, `clone` and their like
        pyg_history.carry(store, key, value, past, same=value is old)
        return
    resized = old is not None and _size(old) != _size(value)
    if pyg_graphs.holds_ids(key) or key == "num_nodes" or resized:
        pyg_unfixed.dismiss(store)
    elif old is not None and past is not None and not past.batched:
        return  # New values for the same rows cause no fault.
    by_library = _is_pygs_choice(caller, key)
    resized |= by_library and key == "num_nodes"  # It takes over from the features' rows.
    site = monitor.sites.live()
    pyg_history.assign(store, key, value, site, resized=resized, by_library=by_library)


def _is_pygs(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(_PYG)


def _is_pygs_choice(frame: FrameType, key: str) -> bool:
    while frame.f_globals.get("__name__", "").startswith(_PYG):
        name = frame.f_code.co_name
        if frame.f_back is None or not (name in SETTERS or name == key):
            return True
        frame = frame.f_back
    return False


def _size(value: Any) -> object:
    return value if isinstance(value, int) else getattr(value, "shape", ())


def _copying(copy: Function) -> Function:
    @dispatch.uncompiled
    def copied(store: Any, *memo: Any) -> Any:
        result = copy(store, *memo)
        if not is_compiling() and (past := histories.get(store)) is not None:
            pyg_unfixed.dismiss(store)  # The copy may be the one that is fixed.
            histories.set(result, History(past.built))
            for key, assigned in past.assignments.items():
                pyg_history.carry(result, key, result._mapping.get(key), assigned, same=not memo)
        return result

    return copied


def _unnoted(monitor: Monitor, fill: Function, args: Any, kwargs: Any) -> Any:
    """Run a function that fills a whole graph, which then gets one note for all its attributes."""
    monitor.thread.in_check = True
    try:
        return fill(*args, **kwargs)
    finally:
        monitor.thread.in_check = False


def _constructing(initialise: Function) -> Function:
    @dispatch.uncompiled
    def constructed(graph: Any, /, *args: Any, **kwargs: Any) -> None:
        monitor = None if is_compiling() or not (args or kwargs) else active()
        if monitor is None:
            return initialise(graph, *args, **kwargs)
        _unnoted(monitor, initialise, (graph, *args), kwargs)
        try:
            caller = sys._getframe(1)
            if not pyg_feeders.adopts(graph._store, caller, monitor.sites):
                site = monitor.sites.live()
                pyg_feeders.note_built(site, caller)
                with dispatch.without_modes():  # Not `checking`: there may be very many graphs.
                    _note_built(monitor, graph, site)
        except Exception as error:
            monitor.session.bug(error)

    return constructed


def _note_built(monitor: Monitor, graph: Any, site: Site) -> None:
    store = graph._store
    pyg_history.build(store, site)
    # A subclass's own constructor is still running, and an accelerator would have to be waited for.
    if pyg_graphs.is_plainly_valid(store) or not type(graph).__module__.startswith(_PYG):
        return
    if any(isinstance(v, Tensor) and monitor.log.defers(v) for v in store._mapping.values()):
        return
    with monitor.checking():
        if flaw := next(pyg_graphs.range_flaws(graph), None):
            pyg_unfixed.hold(monitor, store, flaw.edges, site)


def _note_loaded(monitor: Monitor, _: None, store: Any, state: Any) -> None:
    # The store of one node or edge type is restored before it can be known whether it is a batch's.
    site, batched = monitor.sites.live(), "_slice_dict" in state or store._key is not None
    for key, value in store._mapping.items():
        if isinstance(key, str):
            # A count that was set after the features may be a transform's.
            how = {"batched": batched, "by_library": key == "num_nodes"}
            pyg_history.assign(store, key, value, site, resized=True, **how)
    if "_slice_dict" in state:
        pyg_shifts.remember(state["_parent"])


def _batching(collate: Function) -> Function:
    @dispatch.uncompiled
    def checked(cls: Any, data_list: Any, *args: Any, **kwargs: Any) -> Any:
        monitor = None if is_compiling() else active()
        if monitor is None:
            return collate(cls, data_list, *args, **kwargs)
        graphs = data_list if isinstance(data_list, list | tuple) else list(data_list)
        # Batching runs several ops for each graph. They are no glue that `watch` has a use for.
        is_unseen = monitor.batches.pinned is not None and not monitor.sees_ops
        try:
            with monitor.resting() if is_unseen else nullcontext():
                batch, slices, shifts = _unnoted(monitor, collate, (cls, graphs, *args), kwargs)
        except (RuntimeError, IndexError) as error:
            with monitor.checking():
                pyg_batches.explain(monitor, graphs, error)
            raise
        with monitor.checking():
            pyg_batches.check(monitor, batch, slices, shifts, graphs)
        return batch, slices, shifts

    return checked


def _check_ids(monitor: Monitor, graph: Any) -> None:
    monitor.session.checked[CHECKED] += 1
    for flaw in pyg_graphs.range_flaws(graph):
        if not pyg_history.may_be_left_over(flaw):
            pyg_history.report(monitor, flaw)


def _check_cut(monitor: Monitor, graph: Any, *_: Any, **__: Any) -> None:
    """PyG passes features of the wrong length on as they are, and they may never be used."""
    _check_ids(monitor, graph)
    for flaw in pyg_graphs.feature_flaws(graph):
        if not pyg_history.may_be_left_over(flaw):
            pyg_history.pin(flaw)


def _check_whole(monitor: Monitor, graph: Any) -> None:
    _check_ids(monitor, graph)
    for flaw in pyg_graphs.feature_flaws(graph):
        if not pyg_history.may_be_left_over(flaw):
            pyg_history.pin(flaw)
            pyg_history.report(monitor, flaw._replace(fault=as_warning(flaw.fault)))


def _check_transformed(
    monitor: Monitor, transform: Any, data: Any = None, *_: Any, **__: Any
) -> None:
    """A transform of the program's own may be the one that fixes the graph."""
    kind = type(transform)
    is_pygs = kind.__module__.startswith(_PYG) and kind.__name__ not in BLIND_TRANSFORMS
    if is_pygs and pyg_graphs.is_graph(data):
        _check_ids(monitor, data)


def _check_events(monitor: Monitor, events: Any, *_: Any, **__: Any) -> None:
    judged = pyg_history.history(events._store).judged
    if "sliced" not in judged:
        _check_whole(monitor, events)
        judged.add("sliced")


def _check_dataset(monitor: Monitor, cls: Any, data_list: Any, **_: Any) -> None:
    """An `InMemoryDataset` keeps only slices of its graphs, which no longer know their lines."""
    for graph in data_list if isinstance(data_list, list | tuple) else ():
        _check_whole(monitor, graph)


def _check_pickled(monitor: Monitor, store: Any) -> None:
    """The graph's lines do not go with it to a file or to another process."""
    graph, past = store._parent(), histories.get(store)
    if graph is None or past is None:
        return
    for key in pyg_graphs.id_keys(graph, store):
        if key in past.assignments and not past.assignments[key].batched:
            edges = pyg_graphs.edges_of(graph, store, key)
            flaw = pyg_graphs.range_flaw(graph, store, key, edges)
            if flaw and not pyg_history.may_be_left_over(flaw):
                pyg_history.report(monitor, flaw)


def _validated(monitor: Monitor, graph: Any, *_: Any, **__: Any) -> None:
    pyg_unfixed.dismiss_all(graph)
