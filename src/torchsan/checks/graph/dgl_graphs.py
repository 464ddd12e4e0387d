"""Reads DGL's graphs and id arrays, and finds their faults. It makes no new format of a graph."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.graph import batches, ids, pointers
from torchsan.checks.graph.evidence import EdgeType, GraphEvidence
from torchsan.core.fault import Fault

Found = tuple[Fault, GraphEvidence | None]
UNNAMED = ("_N", "_E", "_N")


@dataclass(frozen=True)
class Relation:
    """One edge type as DGL holds it: sources and targets, or pointers and indices."""

    kind: EdgeType
    format: str
    arrays: Sequence[Tensor]
    source_count: int | None
    target_count: int | None

    def edges(self) -> GraphEvidence:
        first, second = self.arrays[:2]
        if self.format != "coo":
            first = pointers.expanded(first)
        source, target = (second, first) if self.format == "csc" else (first, second)
        source_type, name, target_type = self.kind
        kind = (source_type.removeprefix("SRC/"), name, target_type.removeprefix("DST/"))
        counts = self.source_count, self.target_count
        return GraphEvidence("dgl", source, target, *counts, None if kind == UNNAMED else kind)

    def fault(self) -> Found | None:
        first, second = self.arrays[:2]
        if first.dim() != 1 or second.dim() != 1:
            return None  # DGL's own error says so.
        if self.format != "coo":
            line, count = ("row", self.target_count)
            if self.format == "csc":
                line, count = ("column", self.source_count)
            if fault := pointers.pointer_fault(first, len(second), line):
                return fault, None
            if ids.within(second, count):
                return None
        edges = self.edges()
        fault = ids.length_fault(edges) or ids.range_fault(edges)
        return (fault, edges) if fault else None


def relations(graph: Any) -> list[Relation]:
    """The arrays share DGL's memory, so they show later writes to it."""
    index = graph._graph
    created = graph.formats()["created"]
    found = []
    for number, kind in enumerate(graph.canonical_etypes):
        if "coo" in created or not created:
            form, arrays = "coo", _coordinates(index, number)
        else:
            form, arrays = created[0], graph.adj_tensors(created[0], kind)[:2]
        counts = map(index.num_nodes, index.metagraph.find_edge(number))
        found.append(Relation(kind, form, arrays, *counts))
    return found


def _coordinates(index: Any, number: int) -> Sequence[Tensor]:
    """What DGL would pickle is its own arrays, while `edges` also makes one of edge numbers."""
    arrays = index.get_relation_graph(number).__getstate__().arrays
    if len(arrays) != 2:
        return index.edges(number)[:2]
    return [sys.modules["dgl.backend"].from_dgl_nd(array) for array in arrays]


def node_size_faults(graph: Any, held: Sequence[Relation]) -> Iterator[Found]:
    """The faults of the node counts that say where a batch's graphs begin."""
    nodes = {} if graph.is_block else _sizes(graph._batch_num_nodes)
    for kind, sizes in nodes.items():
        if fault := batches.total_fault(sizes, graph.num_nodes(kind), "node"):
            yield fault, None
            return
    for relation in held:
        if relation.kind[0] in nodes and relation.kind[2] in nodes:
            starts = (batches.starts_of(nodes[kind]) for kind in relation.kind[::2])
            edges = relation.edges()
            if fault := batches.crossing_fault(edges, *starts):
                yield fault, edges


def edge_size_faults(graph: Any) -> Iterator[Found]:
    for kind, sizes in _sizes(graph._batch_num_edges).items():
        if fault := batches.total_fault(sizes, graph.num_edges(kind), "edge"):
            yield fault, None


def edge_order_faults(graph: Any, held: Sequence[Relation]) -> Iterator[Found]:
    """The edges that the edge counts put in another graph than the node counts do."""
    nodes, edges = _sizes(graph._batch_num_nodes), _sizes(graph._batch_num_edges)
    for relation in held:
        sizes = edges.get(relation.kind), nodes.get(relation.kind[0])
        if relation.format != "coo" or sizes[0] is None or sizes[1] is None:
            continue
        if len(sizes[0]) == len(sizes[1]) and int(sizes[0].sum()) == len(relation.arrays[0]):
            starts = batches.starts_of(sizes[0]), batches.starts_of(sizes[1])
            if fault := batches.misfiled_fault(relation.edges(), *starts):
                yield fault, None


def _sizes(by_type: Mapping[Any, Any] | None) -> dict[Any, Tensor]:
    return {kind: torch.as_tensor(sizes).flatten() for kind, sizes in (by_type or {}).items()}


def faults(graph: Any) -> list[Found]:
    held = relations(graph)
    found = [each for relation in held if (each := relation.fault())]
    return found or [*node_size_faults(graph, held), *edge_size_faults(graph)]
