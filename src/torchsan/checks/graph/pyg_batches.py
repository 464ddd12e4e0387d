"""Checks PyG graphs as they are batched. A healthy batch is looked at once, not graph by graph."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.graph import (
    batches,
    features,
    ids,
    pyg_feeders,
    pyg_graphs,
    pyg_history,
    pyg_shifts,
    pyg_unfixed,
)
from torchsan.checks.graph.pyg_graphs import Flaw, dense, overrides
from torchsan.checks.graph.reporting import CHECKED, as_warning
from torchsan.core.monitor import Monitor
from torchsan.core.ranges import INTEGERS


def check(monitor: Monitor, batch: Any, slices: Any, shifts: Any, graphs: Sequence[Any]) -> None:
    monitor.session.checked[CHECKED] += len(graphs)
    site = monitor.sites.live()
    pyg_feeders.note_batched(graphs[0].stores[0])
    flaws: list[Flaw] = []
    for store in batch.stores:
        own, added = (t if store._key is None else t.get(store._key, {}) for t in (slices, shifts))
        pyg_history.history(store).built = pyg_history.Assignment(site, 0, batched=True)
        for key in own:
            value = store._mapping.get(key)
            if key == "edge_index" or getattr(value, "dtype", None) in INTEGERS:
                built = pyg_history.assignment((_example(graphs, store, key), key))
                pyg_history.assign(store, key, value, built.site if built else site, batched=True)
        for flaw in _id_flaws(batch, store, own, added, graphs):
            if pyg_history.may_be_left_over(flaw):
                _keep_as_cause(store, flaw)
            else:
                flaws.append(flaw)
        for flaw in _size_flaws(batch, store, own, graphs):
            if _shows_at_use(store, own, flaw):
                _keep_as_cause(store, flaw)
                if pyg_history.may_be_left_over(flaw):
                    continue
            flaws.append(flaw._replace(fault=as_warning(flaw.fault)))
    pyg_shifts.remember(batch)
    for flaw in _one_for_each_cause(flaws):
        pyg_history.report(monitor, flaw)


def _one_for_each_cause(flaws: Sequence[Flaw]) -> Iterator[Flaw]:
    """The first flaw of each code and line, with the numbers of all the graphs that have one."""
    causes: dict[object, list[Flaw]] = {}
    for flaw in flaws:
        line = pyg_history.blamed(flaw)
        place = line.site.location if line and line.site else None
        causes.setdefault((flaw.fault.code, place and (place.file, place.line)), []).append(flaw)
    for alike in causes.values():
        numbers = {flaw.fault.details.get("graph") for flaw in alike} - {None}
        yield _with_details(alike[0], graphs=sorted(numbers))


def _with_details(flaw: Flaw, **details: Any) -> Flaw:
    fault = dataclasses.replace(flaw.fault, details={**flaw.fault.details, **details})
    return flaw._replace(fault=fault)


def _shows_at_use(store: Any, slices: Any, flaw: Flaw) -> bool:
    """Whether the flaw is of features whose total length is wrong too."""
    key = flaw.fault.details["attribute"]
    if flaw.fault.code != "feature-count-mismatch":
        return False
    due = slices.get("edge_index") if key in pyg_graphs.EDGE_FEATURES else store._mapping.get("ptr")
    return due is not None and int(slices[key][-1]) != int(due[-1])


def _keep_as_cause(store: Any, flaw: Flaw) -> None:
    """If the batch's attribute is used after all, the first graph's flaw is what went wrong."""
    key = flaw.subject[1] if flaw.subject else ""
    own = pyg_history.assignment((store, key))
    if own is not None and own.cause is None:
        site = (pyg_history.blamed(flaw) or own).site
        pyg_history.assign(store, key, store[key], site, batched=True, cause=flaw.fault)


def explain(monitor: Monitor, graphs: Sequence[Any], error: Exception) -> None:
    """Batching has failed, as it does on edges of unlike shapes."""
    for number, graph in enumerate(graphs):
        for flaw in pyg_graphs.form_flaws(graph, number) if pyg_graphs.is_graph(graph) else ():
            if "shape" in flaw.fault.details and not overrides(graph, "__cat_dim__"):
                pyg_history.report(monitor, flaw, plain=error)


def _example(graphs: Sequence[Any], store: Any, key: str) -> Any:
    """The store that the batch's value is blamed on: the first, or one that corrupted its dtype."""
    if (
        key == "edge_index"
        and (values := dense(store[key])) is not None
        and values.is_floating_point()
    ):
        return next(s for g in graphs if (s := _part(g, store))[key].is_floating_point())
    return _part(graphs[0], store)


def _part(graph: Any, store: Any) -> Any:
    return next((each for each in graph.stores if each._key == store._key), store)


def _node_starts(batch: Any, store: Any) -> list[Tensor] | None:
    """For sources and targets, if the ids were shifted by the graphs' node counts."""
    ends = pyg_graphs.end_stores(batch, store)
    starts = [None if end is None else end._mapping.get("ptr") for end in ends]
    return None if starts[0] is None or starts[1] is None else [starts[0], starts[1]]


def _own_starts(store: Any, key: str, shifts: Any, last: Any) -> list[Tensor] | None:
    """The same for a class with its own `__inc__`. The shifts lack the last graph's counts."""
    sources, targets = pyg_graphs.own_counts(last, _part(last, store), key)
    if sources is None or targets is None or not isinstance(shifts, Tensor):
        return None
    shifts = shifts.reshape(len(shifts), -1)
    ends = (shifts[:, 0], sources), (shifts[:, -1], targets)
    return [torch.cat([starts, starts[-1:] + count]) for starts, count in ends]


def _id_flaws(
    batch: Any, store: Any, slices: Any, shifts: Any, graphs: Sequence[Any]
) -> Iterator[Flaw]:
    is_own = overrides(batch, "__inc__")
    for key in pyg_graphs.id_keys(batch, store):
        if (values := dense(store._mapping.get(key))) is None:
            continue
        if overrides(batch, "__cat_dim__") and batch.__cat_dim__(key, values, store) not in (-1, 1):
            starts = None
        elif is_own:
            starts = _own_starts(store, key, shifts[key], graphs[-1])
        else:
            starts = _node_starts(batch, store)
        if starts is None or values.dim() != 2 or not _is_whole(key, values, slices[key], starts):
            # A batch of one is not shifted, so its graph is judged as it would be alone.
            yield from _of_each(store, key, graphs, None if is_own or len(graphs) < 2 else starts)


def _is_whole(key: str, values: Tensor, edge_starts: Tensor, starts: list[Tensor]) -> bool:
    if len(values) != 2 and key != "face":
        return False
    if starts[0] is starts[1]:
        return batches.stay_in_parts(values, edge_starts, starts[0])
    return all(map(batches.stay_in_parts, values, (edge_starts, edge_starts), starts))


def _of_each(
    store: Any, key: str, graphs: Sequence[Any], starts: list[Tensor] | None
) -> Iterator[Flaw]:
    for number, graph in enumerate(graphs):
        part = _part(graph, store)
        values = dense(part._mapping.get(key))
        if values is None or part is store:
            continue
        counts = starts and tuple(int(each[number + 1] - each[number]) for each in starts)
        edges = pyg_graphs.edges_of(graph, part, key, number, counts)  # type: ignore[arg-type]
        if flaw := pyg_graphs.range_flaw(graph, part, key, edges):
            pyg_unfixed.dismiss(part)
            yield flaw
            if pyg_history.may_be_left_over(flaw):
                return
        elif starts and edges and values.dtype in INTEGERS:
            source, target = (
                end.long() + int(first[number])
                for (end, _), first in zip(edges.ends, starts, strict=True)
            )
            shifted = dataclasses.replace(edges, source=source, target=target)
            if fault := ids.cast_fault(shifted, store[key].dtype):
                yield Flaw(fault, edges, (part, key))
        elif starts and key == "edge_index" and values.shape[1:] == (2,):
            whose = pyg_graphs.whose(part, number)
            if fault := ids.shape_fault(values, whose):
                yield Flaw(fault, subject=(part, key))


def _size_flaws(batch: Any, store: Any, slices: Any, graphs: Sequence[Any]) -> Iterator[Flaw]:
    node_starts = store._mapping.get("ptr")
    if overrides(batch, "__cat_dim__"):
        return
    pairs = [(node_starts, slices[key]) for key in pyg_graphs.NODE_FEATURES if key in slices]
    if not pairs and node_starts is not None and "edge_index" in slices:
        yield from _dropped_nodes(batch, store, slices, graphs)
    if getattr(slices.get("edge_index"), "ndim", 0) == 1:
        edge_starts = slices["edge_index"]
        pairs += [(edge_starts, slices[key]) for key in pyg_graphs.EDGE_FEATURES if key in slices]
    if any(_differ(*pair) for pair in pairs):
        for number, graph in enumerate(graphs):
            part = _part(graph, store)
            found = [
                _with_details(flaw, graph=number)
                for flaw in pyg_graphs.feature_flaws(graph, number)
                if flaw.subject and flaw.subject[0] is part and flaw.subject[1] in slices
            ]
            yield from found
            if found and all(map(pyg_history.may_be_left_over, found)):
                return  # A healthy program has this in every graph, and must not pay for each.


def _differ(first: object, second: object) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return second.dim() == 1 and not torch.equal(first.cpu(), second.cpu())


def _dropped_nodes(batch: Any, store: Any, slices: Any, graphs: Sequence[Any]) -> Iterator[Flaw]:
    """An attribute that follows the inferred node counts, but is longer in some graphs."""
    if overrides(batch, "__inc__") or any("node" in key for key in store._mapping):
        return
    counts = store.ptr.diff().cpu()
    for key, starts in slices.items():
        if not isinstance(starts, Tensor) or "edge" in key or "index" in key:
            continue
        rows = starts.diff()
        if starts.dim() != 1 or not _differ(starts, slices["edge_index"]):
            continue
        follows = rows.min() < rows.max() or getattr(store[key], "ndim", 0) > 1
        if follows and (rows >= counts).all() and ((rows == counts) & (rows > 1)).any():
            for number in (rows > counts).nonzero()[:1, 0].tolist():
                part = _part(graphs[number], store)
                sizes = int(rows[number]), int(counts[number])
                fault = features.inferred_count_fault(key, *sizes, pyg_graphs.whose(part, number))
                yield _with_details(Flaw(fault, subject=(part, "edge_index")), graph=number)
