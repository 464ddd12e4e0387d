"""Reads PyG's graphs, and finds their faults. It leaves them as they are, and causes no warning."""

import functools
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.graph import batches, features, ids
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.core.fault import Fault
from torchsan.core.ranges import INTEGERS

NODE_FEATURES = ("x", "feat", "pos", "batch", "node_type", "n_id", "node_attr", "node_feat")
EDGE_FEATURES = ("edge_attr", "edge_weight", "edge_type")
EVENT_FEATURES = ("t", "msg")
MOST_GRAPHS = 1 << 24
"""A `batch` with larger values holds something else."""
_IDS = re.compile(r"((train|val|test)_)?((pos|neg)_)?edge(_label)?_index|face|src|dst")
_OTHER_SIDE = re.compile(r"(x|pos)_.*|.*_(x|pos)")

Field = tuple[Any, str]
"""A store, and the name of one of its attributes."""
Counts = tuple[int | None, int | None]


class Flaw(NamedTuple):
    fault: Fault
    edges: GraphEvidence | None = None
    subject: Field | None = None
    measure: Field | None = None
    """The attribute that gave the count which the subject does not fit."""


def is_graph(value: object) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


@functools.lru_cache(maxsize=1024)
def holds_ids(key: str) -> bool:
    return _IDS.fullmatch(key) is not None


def dense(value: object) -> Tensor | None:
    """The plain tensor of an attribute, if it has readable values."""
    if type(value).__name__ in ("EdgeIndex", "Index"):
        value = getattr(value, "_data", None)
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    return None if value.is_meta or dispatch.is_wrapped(value) else value


def overrides(graph: Any, method: str) -> bool:
    """Whether the graph's class says for itself how its attributes are batched."""
    home = getattr(type(graph), method).__module__.removeprefix("torch_geometric.data.")
    return home not in ("data", "hetero_data", "temporal")


def is_batch(graph: Any) -> bool:
    return isinstance(graph, sys.modules["torch_geometric.data"].Batch)


def is_temporal(graph: Any) -> bool:
    return isinstance(graph, sys.modules["torch_geometric.data"].TemporalData)


def whose(store: Any, number: int | None) -> str:
    key = store._key
    kind = (
        "" if key is None else f" of `{key}`" if isinstance(key, str) else f" of ({', '.join(key)})"
    )
    return kind + ("" if number is None else f" in graph {number} of the batch")


def rows(graph: Any, store: Any, key: str) -> int | None:
    value = store._mapping.get(key)
    if not getattr(value, "shape", None):
        return None
    dim = graph.__cat_dim__(key, value, store) if overrides(graph, "__cat_dim__") else 0
    return value.shape[dim] if isinstance(dim, int) else None


def node_count(graph: Any, store: Any) -> tuple[int | None, Field | None]:
    """The count that the store states. One that PyG would infer from the edges proves nothing."""
    if store is None:
        return None, None
    if "num_nodes" in store._mapping:
        return int(store._mapping["num_nodes"]), (store, "num_nodes")
    for key in store._mapping:
        if key in NODE_FEATURES and (count := rows(graph, store, key)) is not None:
            return count, (store, key)
    return None, None


def end_stores(graph: Any, store: Any) -> tuple[Any, Any]:
    if not isinstance(store._key, tuple):
        return store, store
    return graph._node_store_dict.get(store._key[0]), graph._node_store_dict.get(store._key[2])


def own_counts(graph: Any, store: Any, key: str) -> Counts:
    """The node counts that the graph's own `__inc__` implies."""
    try:
        with warnings.catch_warnings(action="ignore"):
            step = torch.as_tensor(graph.__inc__(key, store[key], store)).flatten().tolist()
    except Exception:
        return None, None  # It may need attributes that the graph is yet to get.
    return step[0] or None, step[-1] or None


def _limits(graph: Any, store: Any, key: str, stated: Counts) -> Counts:
    if overrides(graph, "__inc__"):
        return own_counts(graph, store, key)
    if store._key is not None or stated[0] is None:
        return stated
    # A plain `Data` also serves for bipartite graphs, and for features with time in front.
    mapping = store._mapping
    others = [rows(graph, store, name) or 0 for name in mapping if _OTHER_SIDE.fullmatch(name)]
    if "num_nodes" not in mapping and getattr(mapping.get("x"), "ndim", 0) > 2:
        others.append(mapping["x"].shape[-2])
    widest = max([stated[0], *others])
    return widest, widest


def edges_of(
    graph: Any, store: Any, key: str, number: int | None = None, counts: Counts | None = None
) -> GraphEvidence | None:
    values = dense(store._mapping.get(key))
    if values is None:
        return None
    if key == "src":
        source, target = values, dense(store._mapping.get("dst"))
        if target is None or source.dim() != 1 or target.dim() != 1:
            return None
        count = store._mapping.get("num_nodes")
        return GraphEvidence("pyg", source, target, count, count, graph_number=number)
    if values.dim() != 2 or len(values) not in ((3, 4) if key == "face" else (2,)):
        return None
    if key == "face":
        source, target = values.t().flatten(), values.roll(-1, 0).t().flatten()
    else:
        source, target = values.unbind()
    if counts is None:
        sources, targets = (node_count(graph, end)[0] for end in end_stores(graph, store))
        counts = _limits(graph, store, key, (sources, targets))
    kind = store._key if isinstance(store._key, tuple) else None
    return GraphEvidence("pyg", source, target, *counts, kind, key, number)


def id_keys(graph: Any, store: Any) -> list[str]:
    if is_temporal(graph):
        return ["src"]
    return [key for key in store._mapping if holds_ids(key) and key not in ("src", "dst")]


def is_plainly_valid(store: Any) -> bool:
    """A quick look at the commonest graph: `x` and `edge_index`. False proves nothing."""
    mapping = store._mapping
    x, edge_index = mapping.get("x"), mapping.get("edge_index")
    if type(x) is not Tensor or type(edge_index) is not Tensor or not edge_index.is_cpu:
        return False
    if "num_nodes" in mapping or sum(map(holds_ids, mapping)) > 1 or not x.dim():
        return False
    return edge_index.layout is torch.strided and ids.within(edge_index, x.shape[0])


def range_flaw(graph: Any, store: Any, key: str, edges: GraphEvidence | None) -> Flaw | None:
    fault = edges and (ids.length_fault(edges) or ids.range_fault(edges))
    if not fault:
        return None
    is_target = fault.details.get("end") == "target"
    measure = node_count(graph, end_stores(graph, store)[is_target])[1]
    return Flaw(fault, edges, (store, "dst" if key == "src" and is_target else key), measure)


def range_flaws(graph: Any, number: int | None = None) -> Iterator[Flaw]:
    for store in graph.stores:
        for key in id_keys(graph, store):
            if flaw := range_flaw(graph, store, key, edges_of(graph, store, key, number)):
                yield flaw


def form_flaws(graph: Any, number: int | None = None) -> Iterator[Flaw]:
    for store in graph.stores:
        if (values := dense(store._mapping.get("edge_index"))) is not None:
            owner = whose(store, number)
            if fault := ids.shape_fault(values, owner) or ids.dtype_fault(values, owner):
                yield Flaw(fault, subject=(store, "edge_index"))


def feature_flaws(graph: Any, number: int | None = None) -> Iterator[Flaw]:
    for store in graph.stores:
        nodes, stated_by = node_count(graph, store)
        owner = whose(store, number)
        groups: list[tuple[Any, tuple[str, ...], int | None, Field | None]] = []
        if is_temporal(graph):
            groups.append(("edge", EVENT_FEATURES, rows(graph, store, "src"), (store, "src")))
        elif not overrides(graph, "__inc__"):
            groups.append(("node", NODE_FEATURES, nodes, stated_by))
        if (edges := edges_of(graph, store, "edge_index", counts=(None, None))) is not None:
            groups.append(("edge", EDGE_FEATURES, len(edges.source), (store, "edge_index")))
        for unit, keys, count, measure in groups:
            for key in keys:
                if count is None or (found := rows(graph, store, key)) is None:
                    continue
                if found != count and unit == "edge" and found == _hyperedges(graph, store):
                    continue
                if fault := features.count_fault(key, found, count, unit, owner, nodes):
                    yield Flaw(fault, subject=(store, key), measure=measure)


def _hyperedges(graph: Any, store: Any) -> int | None:
    """In a hypergraph the targets are the edges, and `edge_attr` has a row for each."""
    return own_counts(graph, store, "edge_index")[1] if overrides(graph, "__inc__") else None


def crossing_flaw(graph: Any, store: Any) -> Flaw | None:
    """For a graph whose `batch` vectors say that it is a batch."""
    starts = []
    for end in end_stores(graph, store):
        vector = None if end is None else dense(end._mapping.get("batch"))
        if vector is None or vector.dim() != 1 or vector.dtype not in INTEGERS:
            return None
        if len(vector) != node_count(graph, end)[0] or (vector.diff() < 0).any():
            return None
        if not ids.within(vector, MOST_GRAPHS):
            return None
        starts.append(batches.starts_of(vector.bincount()))
    edges = edges_of(graph, store, "edge_index")
    if edges is None or not all(ids.within(*end) for end in edges.ends):
        return None
    if [count for _, count in edges.ends] != [int(each[-1]) for each in starts]:
        return None  # One end of the edges lies in something that `batch` does not describe.
    fault = batches.crossing_fault(edges, starts[0], starts[1])
    return Flaw(fault, edges, (store, "edge_index")) if fault else None


def flaws(graph: Any) -> list[Flaw]:
    """Everything that is wrong with a graph that is taken to be complete."""
    found = [*form_flaws(graph), *range_flaws(graph)]
    if not found:
        found += filter(None, (crossing_flaw(graph, store) for store in graph.stores))
    return [*found, *feature_flaws(graph)]
