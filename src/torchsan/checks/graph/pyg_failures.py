"""Finds the malformed graph behind an index that is refused, or behind an exception.

A layer cannot get through edges that are out of range, so a healthy call needs no check of its own.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from torchsan._compat import autograd
from torchsan.checks.graph import features, ids, pyg_graphs, pyg_history
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.checks.graph.pyg_graphs import Flaw, dense
from torchsan.core import frames
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

_PER_NODE = re.compile(r"y|.*_mask")
_WANTS_INTEGERS = re.compile(r"ind(ex|ices).*\b(int|long)|int(32|64).*ind(ex|ices)", re.IGNORECASE)
_OUT_OF_BOUNDS = re.compile(r"ind(ex|ices).*(bound|range)")


def _is_layer(module: object) -> bool:
    home = sys.modules.get("torch_geometric.nn.conv.message_passing")
    return home is not None and isinstance(module, home.MessagePassing)


def _layer_calls(stack: Iterable[FrameType]) -> Iterator[tuple[Any, Mapping[str, Any], Any]]:
    """Each layer, its arguments by name, and its features or sizes. The frames go outwards."""
    for frame in stack:
        called = frame.f_code is autograd.module_call_code()
        if not called and frame.f_code.co_name not in ("propagate", "edge_updater"):
            continue
        names = frame.f_locals
        if not _is_layer(layer := names.get("self")):
            continue
        if called:
            parameters = inspect.signature(layer.forward).parameters  # type: ignore[union-attr]
            given = {**dict(zip(parameters, names["args"], strict=False)), **names["kwargs"]}
            yield layer, given, given.get("x", given.get("pos"))
        else:
            # A `propagate` that PyG has generated names its arguments, and has other `kwargs`.
            given = names["kwargs"] if isinstance(names.get("kwargs"), dict) else {}
            yield layer, {**names, **given}, names.get("mutable_size")


def in_layer() -> bool:
    return any(_layer_calls(frames.running()))


def _counts(layer: Any, nodes: Any) -> pyg_graphs.Counts:
    def count(side: Any) -> int | None:
        if isinstance(side, Tensor):
            return side.shape[layer.node_dim if side.dim() > 1 else 0] if side.dim() else None
        return side if isinstance(side, int) else None

    sides = nodes if isinstance(nodes, list | tuple) and len(nodes) == 2 else (nodes, nodes)
    return count(sides[0]), count(sides[1])


def _layer_flaws(stack: Iterable[FrameType]) -> Iterator[tuple[Flaw, Tensor]]:
    """The faults of what the running layers were given, each with its `edge_index`."""
    for layer, given, nodes in reversed(list(_layer_calls(stack))):
        if (edge_index := dense(given.get("edge_index"))) is None:
            continue
        if fault := ids.shape_fault(edge_index) or ids.dtype_fault(edge_index):
            yield Flaw(fault), edge_index
            continue
        counts = _counts(layer, nodes)
        edges = GraphEvidence("pyg", edge_index[0], edge_index[1], *counts)
        if fault := ids.range_fault(edges):
            yield Flaw(fault, edges), edge_index
        for key in pyg_graphs.EDGE_FEATURES:
            if (values := dense(given.get(key))) is not None and values.dim():
                sizes = len(values), edge_index.shape[1]
                if fault := features.count_fault(key, *sizes, "edge", nodes=counts[1]):
                    yield Flaw(fault), edge_index


def _graph_flaws(edge_index: Tensor | None = None) -> Iterator[Flaw]:
    held = None if edge_index is None else pyg_history.holder(edge_index)
    for graph in [*([held[0]._parent()] if held else []), *pyg_history.recent_graphs()]:
        yield from pyg_graphs.form_flaws(graph)
        yield from pyg_graphs.range_flaws(graph)
        yield from pyg_graphs.feature_flaws(graph)


def _is_same(graphs: Fault, layers: Fault) -> bool:
    keys = layers.details.keys() & {"value", "bound", "shape", "dtype"}
    return graphs.code == layers.code and all(
        graphs.details.get(key) == layers.details[key] for key in keys
    )


def _lacks_rows(graphs: Fault, layers: Fault) -> bool:
    """Whether the layer's bad id is a node of the graph, whose features stop short of it."""
    rows, edge = graphs.details, layers.details
    if rows.get("attribute") not in ("x", "pos") or "end" not in edge:
        return False
    return bool(rows["value"] == edge["bound"] <= edge["value"] < rows["bound"])


def _traced_back(flaw: Flaw, edge_index: Tensor) -> Flaw:
    """The same fault in a graph, if the layer's arguments came from one."""
    facts = flaw.fault.details
    candidates = list(_graph_flaws(edge_index))
    for matches in (_is_same, _lacks_rows):
        if found := next((each for each in candidates if matches(each.fault, flaw.fault)), None):
            return found
    held = pyg_history.holder(edge_index)
    if held is None or flaw.edges is None or not pyg_graphs.holds_ids(held[1]):
        return flaw
    # A graph that fits its own node count is not to blame for the features that a layer is given.
    graph = held[0]._parent()
    end = pyg_graphs.end_stores(graph, held[0])[facts["end"] == "target"]
    return flaw if pyg_graphs.node_count(graph, end)[0] is not None else flaw._replace(subject=held)


def _names_node(flaw: Flaw, value: object, bound: object) -> bool:
    """Whether `value` is one of the flaw's bad ids, among nodes that number `bound`."""
    if flaw.edges is None or not isinstance(value, int):
        return False
    return any(
        bool((ids.outside(end, count) & (end.long() == value)).any())
        for end, count in flaw.edges.ends
        if value < 0 or count == bound
    )


def behind_index(fault: Fault) -> Flaw | None:
    index = fault.details.get("value"), fault.details.get("bound")
    for flaw, edge_index in _layer_flaws(frames.running()):
        if "shape" in flaw.fault.details or _names_node(flaw, *index):
            return _traced_back(flaw, edge_index)
    return next((flaw for flaw in _graph_flaws() if _names_node(flaw, *index)), None)


def _label_flaws() -> Iterator[Flaw]:
    """Labels and masks need not be one for each node; a length near the count suggests it."""
    for graph in pyg_history.recent_graphs():
        for store in graph.stores:
            count, measure = pyg_graphs.node_count(graph, store)
            for key in filter(_PER_NODE.fullmatch, store._mapping):
                rows = pyg_graphs.rows(graph, store, key)
                if count and rows and count < 2 * rows and "ptr" not in store._mapping:
                    whose = pyg_graphs.whose(store, None)
                    if fault := features.count_fault(key, rows, count, "node", whose):
                        yield Flaw(fault, subject=(store, key), measure=measure)


def _inferred_count_flaws() -> Iterator[Flaw]:
    for graph in pyg_history.recent_graphs():
        for store in graph.stores:
            edges = pyg_graphs.edges_of(graph, store, "edge_index")
            if edges is None or edges.edge_type or edges.source_count or not len(edges.source):
                continue
            count = int(max(edges.source.max(), edges.target.max())) + 1
            for key in store._mapping:
                rows = pyg_graphs.rows(graph, store, key) or 0
                if count < rows != len(edges.source) and not pyg_graphs.holds_ids(key):
                    fault = features.inferred_count_fault(key, rows, count)
                    yield Flaw(fault, subject=(store, "edge_index"))


def _explains(flaw: Flaw, text: str, in_library: bool) -> bool:
    facts = flaw.fault.details
    numbers = set(re.findall(r"-?\d+", text))
    if "dtype" in facts:
        return _WANTS_INTEGERS.search(text) is not None
    if "shape" in facts:
        return in_library or "to unpack" in text
    quoted = {str(facts["value"]), str(facts["bound"])} <= numbers
    if flaw.edges is None:
        return quoted
    return in_library or quoted or _OUT_OF_BOUNDS.search(text) is not None


def explain(monitor: Monitor, error: Exception) -> None:
    if "torch_geometric.data" not in sys.modules:
        return
    stack = [frame for frame, _ in reversed(frames.of_error(error))]
    in_library = any(f.f_globals.get("__name__", "").startswith("torch_geometric") for f in stack)

    def candidates() -> Iterator[Flaw]:
        yield from (_traced_back(*found) for found in _layer_flaws(stack))
        yield from _graph_flaws()
        yield from _label_flaws()
        yield from _inferred_count_flaws()

    flaw = next((each for each in candidates() if _explains(each, str(error), in_library)), None)
    if flaw is not None:
        pyg_history.report(monitor, flaw, Site.of_traceback(error.__traceback__), raises=False)
