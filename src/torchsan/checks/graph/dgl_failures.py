"""Gives the edge and the cause for what DGL refuses itself, from the frames of its error."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torchsan.checks.graph import features, ids
from torchsan.checks.graph.dgl_graphs import UNNAMED, Found, Relation
from torchsan.checks.graph.dgl_hooks import built
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.checks.graph.reporting import report
from torchsan.core import frames
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

Names = Mapping[str, Any]
Explanation = tuple[Fault, GraphEvidence | None, Site | None]


def _given(names: Names, kind: Any, sources: int | None, targets: int | None) -> Found | None:
    if "arrays" not in names:
        return None
    relation = Relation(kind, names["sparse_fmt"], names["arrays"], sources, targets)
    fault = ids.dtype_fault(relation.arrays[0]) or ids.dtype_fault(relation.arrays[1])
    return (fault, None) if fault else relation.fault()


def _graph(names: Names) -> Iterator[Explanation]:
    if found := _given(names, UNNAMED, names["num_nodes"], names["num_nodes"]):
        yield *found, None


def _typed(sources: str, targets: str) -> Callable[[Names], Iterator[Explanation]]:
    def explain_typed(names: Names) -> Iterator[Explanation]:
        late = "srctype" in names  # Each of the constructors loops over the edge types twice.
        keys = ("srctype", "etype", "dsttype") if late else ("sty", "ety", "dty")
        if keys[0] in names:
            kind = tuple(names[key] for key in keys)
            counts = names[sources].get(kind[0]), names[targets].get(kind[2])
            if found := _given(names, kind, *((None, None) if names["need_infer"] else counts)):
                yield *found, None

    return explain_typed


def _node_features(names: Names) -> Iterator[Explanation]:
    if "nfeats" not in names:
        return
    graph, rows, count = names["self"], names["nfeats"], names["num_nodes"]
    kind = graph.ntypes[names["ntid"]]
    whose = "" if kind == UNNAMED[0] else f" of `{kind}`"
    note = built.get(graph._graph)
    if rows > count and note is not None and note.has_inferred_counts:
        yield features.inferred_count_fault(names["key"], rows, count, whose), None, note.site
    elif fault := features.count_fault(names["key"], rows, count, "node", whose):
        yield fault, None, None


def _edge_features(names: Names) -> Iterator[Explanation]:
    if "nfeats" not in names:
        return
    graph, rows, count = names["self"], names["nfeats"], names["num_edges"]
    kind = graph.canonical_etypes[names["etid"]]
    whose = "" if kind == UNNAMED else f" of ({', '.join(kind)})"
    if fault := features.count_fault(names["key"], rows, count, "edge", whose):
        yield fault, None, None


def _operands(names: Names, operands: Mapping[str, int]) -> Iterator[Explanation]:
    """`operands` says what each argument of a kernel has a row for, in DGL's numbering."""
    index = names["gidx"]
    source, target = map(index.num_nodes, index.metagraph.find_edge(0))
    owners: list[tuple[str, Literal["node", "edge"], int]] = [
        ("the source nodes' features", "node", source),
        ("the edges' features", "edge", index.num_edges(0)),
        ("the target nodes' features", "node", target),
    ]
    for name, owner in operands.items():
        if getattr(names[name], "ndim", 0) and index.number_of_etypes() == 1:
            words, unit, count = owners[owner]
            if fault := features.operand_fault(words, len(names[name]), count, unit):
                yield fault, None, None


def _aggregated(names: Names) -> Iterator[Explanation]:
    return _operands(names, {"u": 0, "e": 1})


def _paired(names: Names) -> Iterator[Explanation]:
    if "out" in names:  # By now the targets are numbers.
        yield from _operands(names, {"lhs": names["lhs_target"], "rhs": names["rhs_target"]})


FRAMES: dict[tuple[str, str], Callable[[Names], Iterator[Explanation]]] = {
    ("dgl.convert", "graph"): _graph,
    ("dgl.convert", "heterograph"): _typed("num_nodes_dict", "num_nodes_dict"),
    ("dgl.convert", "create_block"): _typed("num_src_nodes", "num_dst_nodes"),
    ("dgl.heterograph", "_set_n_repr"): _node_features,
    ("dgl.heterograph", "_set_e_repr"): _edge_features,
    ("dgl._sparse_ops", "_gspmm"): _aggregated,
    ("dgl._sparse_ops", "_gsddmm"): _paired,
}


def explain(monitor: Monitor, error: Exception) -> None:
    if type(error).__name__ != "DGLError":
        return
    entries = frames.of_traceback(error.__traceback__)
    for depth, (frame, _) in enumerate(entries):
        if read := FRAMES.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            # The site ends here: Cython's frames below have no path that marks them as a library's.
            for explanation in read(frame.f_locals):
                report(monitor, *explanation, Site(entries[depth::-1]), raises=False)
