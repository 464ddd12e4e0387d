"""Programs for the `graph` family. Each builds the fault again in the library that the user had."""

from collections.abc import Callable, Iterator

import torch

from torchsan.findings import Finding
from torchsan.repro.case import KeptGraph
from torchsan.repro.program import Input, Program

Builder = Callable[[KeptGraph, Finding], Iterator[Program]]

_DATA = "from torch_geometric.data import Data"
_DGL = "import dgl"


def programs(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    if build := _BY_CODE.get((graph.library, finding.code)):
        yield from build(graph, finding)


def _ends(graph: KeptGraph) -> dict[str, Input]:
    return {name: Input(ids) for name, ids in graph.ends.items()}


def _size(graph: KeptGraph, end: int) -> int:
    """A graph that states no size can still have a negative id."""
    count = graph.counts[end]
    largest = (int(ids.max()) for ids in graph.ends.values())
    return max(0, *largest) + 1 if count is None else count


def _types(graph: KeptGraph) -> tuple[str, str, str] | None:
    """Two node types, where one would not do."""
    if graph.edge_type and graph.edge_type[0] != graph.edge_type[2]:
        return graph.edge_type
    return ("source", "to", "target") if graph.counts[0] != graph.counts[1] else None


def _pyg_range(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    edges = "torch.stack([source, target])"
    if (types := _types(graph)) is None:
        imports, body = _DATA, [f"graph = Data(edge_index={edges}, num_nodes={_size(graph, 0)})"]
    else:
        imports = "from torch_geometric.data import HeteroData"
        body = [
            "graph = HeteroData()",
            f"graph[{types[0]!r}].num_nodes = {_size(graph, 0)}",
            f"graph[{types[2]!r}].num_nodes = {_size(graph, 1)}",
            f"graph[{', '.join(map(repr, types))}].edge_index = {edges}",
        ]
    yield Program(_ends(graph), (*body, "graph.validate()"), imports=(imports,))


def _dgl_range(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    if (types := _types(graph)) is None:
        built = f"graph = dgl.graph((source, target), num_nodes={_size(graph, 0)})"
    else:
        sizes = {types[0]: _size(graph, 0), types[2]: _size(graph, 1)}
        built = f"graph = dgl.heterograph({{{types!r}: (source, target)}}, {sizes!r})"
    accepted = 'assert torch.stack(graph.edges()).min() >= 0, f"DGL accepted {graph.edges()}"'
    check = (accepted,) if finding.details["value"] < 0 else ()
    yield Program(_ends(graph), (built,), check, imports=(_DGL,))


def _sparse_range(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    body = (
        f"indices, size = torch.stack([source, target]), {_size(graph, 0), _size(graph, 1)}",
        "torch.sparse_coo_tensor(indices, torch.ones(len(source)), size, check_invariants=True)",
    )
    yield Program(_ends(graph), body)


def _dgl_overflow(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    built = f"graph = dgl.graph((source, target), idtype=torch.{finding.details['dtype']})"
    check = (
        "kept = torch.stack(graph.edges())",
        'assert (kept == torch.stack([source, target])).all(), f"the ids became {kept}"',
    )
    yield Program(_ends(graph), (built,), check, imports=(_DGL,))


def _crossing(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    """The one bad edge, in a batch of two graphs with the boundary between its ends."""
    edge = finding.details["bad_edges"][0]
    source, target = edge["source"], edge["target"]
    last = max(source, target)
    boundary = min(finding.details["bound"], last)
    inputs = {"source": Input(torch.tensor([source])), "target": Input(torch.tensor([target]))}
    body: tuple[str, ...] = (
        f"batch = (torch.arange({last + 1}) >= {boundary}).long()",
        "graph = Data(edge_index=torch.stack([source, target]), batch=batch)",
    )
    if graph.library == "dgl":
        body = (
            f"graph = dgl.graph((source, target), num_nodes={last + 1})",
            f"graph.set_batch_num_nodes(torch.tensor([{boundary}, {last + 1 - boundary}]))",
            "batch = torch.repeat_interleave(graph.batch_num_nodes())",
        )
    check = 'assert batch[source] == batch[target], "the edge leads from one graph into another"'
    yield Program(inputs, body, (check,), imports=(_DGL if graph.library == "dgl" else _DATA,))


def _rows(count: int, dtype: torch.dtype = torch.float32) -> Input:
    return Input(torch.zeros((), dtype=dtype).expand(count), is_users=False)


def _features(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    """Self-loops stand for the graph, as only the counts matter."""
    name, rows, count = (finding.details[key] for key in ("attribute", "value", "bound"))
    unit = "edge" if finding.message.rstrip("s").endswith("edge") else "node"
    inputs = {"features": _rows(rows), f"{unit}s": _rows(count)}
    loops = f"ids = torch.arange(len({unit}s))"
    if graph.library == "dgl":
        body = (loops, "graph = dgl.graph((ids, ids))", f"graph.{unit[0]}data[{name!r}] = features")
        yield Program(inputs, body, imports=(_DGL,))
        return
    stated = ", num_nodes=len(ids)" * (finding.code == "feature-count-mismatch")
    built = f"graph = Data(edge_index=torch.stack([ids, ids]){stated})"
    counts = f'f"{{len(features)}} rows for {{graph.num_{unit}s}} {unit}s"'
    check = f"assert len(features) == graph.num_{unit}s, {counts}"
    yield Program(inputs, (loops, built, f"graph[{name!r}] = features"), (check,), imports=(_DATA,))


def _pyg_malformed(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    if {"shape", "dtype"} & finding.details.keys():
        # Not an input: 3 rows of 2 are as few as still look like a list of pairs.
        shape = [min(size, 3) for size in finding.details.get("shape", (2, 1))]
        dtype = finding.details.get("dtype", "long")
        body = (
            f"edge_index = torch.zeros({shape}, dtype=torch.{dtype})",
            "SimpleConv()(torch.zeros(1, 1), edge_index)",
        )
        yield Program({}, body, imports=("from torch_geometric.nn import SimpleConv",))


def _dgl_malformed(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    if graph.ends:
        yield Program(_ends(graph), ("dgl.graph((source, target))",), imports=(_DGL,))


def _pyg_shift(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    """What PyG does to an attribute for its name alone, with no `__inc__` of the user's."""
    name = finding.details["attribute"]
    if ("index" in name) == ("not shifted" in finding.message):
        return
    body = (
        "graph = Data(num_nodes=2)",
        f"graph[{name!r}] = torch.tensor([1])",
        f"first, second = Batch.from_data_list([graph, graph])[{name!r}]",
    )
    check = (
        'assert second == 1, f"the second graph\'s 1 was shifted by a node count, to {second}"'
        if "index" in name
        else 'assert second == 3, f"node 1 of the second graph should be 3, but is {second}"'
    )
    yield Program({}, body, (check,), imports=("from torch_geometric.data import Batch, Data",))


def _dgl_no_neighbours(graph: KeptGraph, finding: Finding) -> Iterator[Program]:
    body = ("graph = dgl.graph(([0], [1]))", "GraphConv(1, 1)(graph, torch.zeros(2, 1))")
    yield Program({}, body, imports=(_DGL, "from dgl.nn import GraphConv"))


_BY_CODE: dict[tuple[str, str], Builder] = {
    ("pyg", "edge-out-of-range"): _pyg_range,
    ("dgl", "edge-out-of-range"): _dgl_range,
    ("sparse", "edge-out-of-range"): _sparse_range,
    ("dgl", "edge-id-overflow"): _dgl_overflow,
    ("pyg", "malformed-edges"): _pyg_malformed,
    ("dgl", "malformed-edges"): _dgl_malformed,
    ("pyg", "wrong-batch-shift"): _pyg_shift,
    ("dgl", "zero-in-degree"): _dgl_no_neighbours,
    **{(library, "edge-crosses-graphs"): _crossing for library in ("pyg", "dgl")},
    **{
        (library, code): _features
        for library in ("pyg", "dgl")
        for code in ("feature-count-mismatch", "isolated-nodes-dropped")
    },
}
