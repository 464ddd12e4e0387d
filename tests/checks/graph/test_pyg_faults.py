"""Each program has one fault, and marks the line that is to blame."""

import io

import pytest
import torch
from support import error_of, findings_of, mark
from torch_geometric import EdgeIndex
from torch_geometric import transforms as T
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset, TemporalData
from torch_geometric.loader import DataLoader, TemporalDataLoader
from torch_geometric.nn import GATConv, GCNConv, GraphConv, HypergraphConv, MessagePassing, SAGEConv
from torch_geometric.utils import add_self_loops, degree, dropout_edge, subgraph, to_undirected

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")


def ring(size, first=0):
    nodes = torch.arange(size)
    return torch.stack([nodes, nodes.roll(-1)]) + first


def whole(size, **more):
    return Data(x=torch.ones(size, 2), edge_index=ring(size), **more)


def counted_from_one():
    graph = Data(x=torch.ones(4, 2), edge_index=ring(4, 1))  # culprit
    GCNConv(2, 2)(graph.x, graph.edge_index)


def edges_first_then_features():
    graph = Data()
    graph.edge_index = ring(5)  # culprit
    graph.x = torch.ones(4, 2)
    graph = graph.clone().to("cpu")
    SAGEConv(2, 2)(graph.x, graph.edge_index)


def nodes_dropped_afterwards():
    graph = whole(5)
    graph.x = graph.x[:4]  # culprit
    GATConv(2, 2)(graph.x, graph.edge_index)


def not_relabelled():
    kept, _ = subgraph(torch.tensor([2, 3, 4]), ring(5))
    graph = Data(x=torch.ones(3, 2), edge_index=kept)  # culprit
    GraphConv(2, 2)(graph.x, dropout_edge(graph.edge_index, 1e-9)[0])


def raw_ids_in_own_code():
    graph = Data(x=torch.ones(3, 2), edge_index=ring(3, 7000))  # culprit
    degree(graph.edge_index[0], 3)


def negative_id_wraps_in_own_code():
    graph = Data(x=torch.ones(3, 2))
    graph.edge_index = ring(3, -1)  # culprit
    graph.x[graph.edge_index[0]]


def reverse_relation():
    graph = HeteroData()
    graph["user"].x, graph["item"].x = torch.ones(2, 2), torch.ones(5, 2)
    graph["user", "buys", "item"].edge_index = bought = torch.tensor([[0, 1], [1, 4]])
    graph["item", "sold", "user"].edge_index = bought  # culprit
    graph.to_homogeneous()


def crosses_in_batch():
    bad = Data(x=torch.ones(3, 2), edge_index=ring(4))  # culprit
    Batch.from_data_list([whole(2), bad, whole(4)])


def in_memory_dataset():
    bad = Data(x=torch.ones(3, 2), edge_index=ring(4))  # culprit
    InMemoryDataset.collate([whole(2), bad])


def saved():
    bad = Data(x=torch.ones(3, 2), edge_index=ring(4))  # culprit
    torch.save(bad, io.BytesIO())


def subgraph_of_bad_graph():
    bad = Data(x=torch.ones(3, 2), edge_index=ring(4))  # culprit
    bad.subgraph(torch.tensor([0, 1]))


def faces_counted_from_one():
    mesh = Data(pos=torch.ones(3, 3), face=torch.tensor([[1], [2], [3]]))  # culprit
    T.FaceToEdge()(mesh)


def edge_index_class():
    bad = Data(x=torch.ones(3, 2), edge_index=EdgeIndex(ring(4)))  # culprit
    Batch.from_data_list([bad, bad])


def events():
    source, target = ring(4, -1)
    log = TemporalData(src=source, dst=target, t=torch.arange(4))  # culprit
    next(iter(TemporalDataLoader(log, batch_size=2)))


def straight_to_layer():
    GCNConv(2, 2)(torch.ones(3, 2), ring(4))  # culprit


class Mean(MessagePassing):
    def forward(self, sources, targets, links):
        return self.propagate(links, h=(sources, targets))  # culprit

    def message(self, h_j):
        return h_j


def straight_to_own_layer():
    Mean()(torch.ones(4, 2), torch.ones(3, 2), ring(4))


def narrow_ids_in_batch():
    small = Data(x=torch.ones(100, 2), edge_index=ring(100).to(torch.int8))  # culprit
    Batch.from_data_list([small, small])


def pairs_to_layer():
    graph = Data(x=torch.ones(3, 2), edge_index=ring(3).t())  # culprit
    GCNConv(2, 2)(graph.x, graph.edge_index)


def pairs_in_batch():
    graphs = [Data(x=torch.ones(n, 2), edge_index=ring(n).t()) for n in (3, 4)]  # culprit
    Batch.from_data_list(graphs)


def edgeless_graph_of_floats():
    lone = Data(x=torch.ones(1, 2), edge_index=torch.tensor([[], []]))  # culprit
    batch = Batch.from_data_list([whole(3), lone])
    SAGEConv(2, 2)(batch.x, batch.edge_index)


def stale_weights():
    graph = whole(3, edge_weight=torch.ones(3))
    graph.edge_index = to_undirected(graph.edge_index)  # culprit
    GraphConv(2, 2)(graph.x, graph.edge_index, graph.edge_weight)


def stale_weights_in_batch():
    graph = whole(3, edge_weight=torch.ones(3))
    graph.edge_index = to_undirected(graph.edge_index)  # culprit
    batch = Batch.from_data_list([whole(4, edge_weight=torch.ones(4)), graph]).to("cpu")
    GraphConv(2, 2)(batch.x, batch.edge_index, batch.edge_weight)


def weights_straight_to_layer():
    looped, _ = add_self_loops(ring(3), num_nodes=4)
    GCNConv(2, 2)(torch.ones(4, 2), looped, torch.ones(3))  # culprit


def labels_too_short():
    graph = whole(5)
    graph.y = torch.zeros(4, dtype=torch.long)  # culprit
    torch.nn.functional.cross_entropy(graph.x, graph.y)


def labels_of_isolated_nodes():
    graph = Data(edge_index=ring(3), y=torch.zeros(5, dtype=torch.long))  # culprit
    torch.nn.functional.cross_entropy(torch.ones(graph.num_nodes, 2), graph.y)


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return torch.tensor([[len(self.x_s)], [len(self.x_t)]]) if key == "edge_index" else 0


def past_the_classes_own_count():
    good = Bipartite(x_s=torch.ones(4, 2), x_t=torch.ones(4, 2), edge_index=ring(4))
    bad = Bipartite(x_s=torch.ones(4, 2), x_t=torch.ones(3, 2), edge_index=ring(4))  # culprit
    Batch.from_data_list([good, bad])


def second_edge_list_unshifted():
    graph = Data(x=torch.ones(5, 2), edge_index=ring(5), near=ring(5).t())  # culprit
    batch = Batch.from_data_list([graph, graph])
    GCNConv(2, 2)(batch.x, batch.near.t().contiguous())


def bipartite_without_inc():
    links = torch.tensor([[0, 1, 3], [0, 1, 1]])
    graph = Data(x_s=torch.ones(4, 2), x_t=torch.ones(2, 2), edge_index=links)  # culprit
    batch = Batch.from_data_list([graph, graph])
    SAGEConv(2, 2)((batch.x_s, batch.x_t), batch.edge_index)


def types_shifted_into_overrun():
    graph = Data(x=torch.ones(3, 2), type_index=torch.tensor([0, 1, 1]))  # culprit
    batch = Batch.from_data_list([graph, graph])
    torch.nn.Embedding(2, 2)(batch.type_index)


def nodes_dropped_before_batching():
    graph = whole(5)
    graph.x = graph.x[:4]  # culprit
    Batch.from_data_list([graph, whole(3)])


def left_over_features_used():
    complete = torch.ones(4, 4).fill_diagonal_(0).nonzero().t()
    line = T.LineGraph()(Data(x=torch.ones(4, 2), edge_index=complete))  # culprit
    batch = Batch.from_data_list([line, line])
    GCNConv(2, 2)(batch.x, batch.edge_index)


def left_over_faces_used():
    mesh = Data(pos=torch.rand(6, 3), face=torch.tensor([[0], [1], [4]]))
    cloud = T.FixedPoints(4)(mesh)  # culprit
    batch = Batch.from_data_list([cloud, mesh])
    batch.pos[batch.face]


def weights_that_a_subgraph_passes_on():
    part = Data(x=torch.ones(5, 2), edge_index=ring(5), edge_weight=torch.ones(7))  # culprit
    part = part.subgraph(torch.arange(3))
    GraphConv(2, 2)(part.x, part.edge_index, part.edge_weight)


def more_hyperedges_than_nodes():
    members = torch.tensor([[0, 1, 0, 1], [0, 1, 2, 2]])
    graph = Data(x=torch.ones(2, 2), hyperedge_index=members)  # culprit
    batch = Batch.from_data_list([graph, graph])
    HypergraphConv(2, 2)(batch.x, batch.hyperedge_index)


RANGE, FORM, COUNT = "edge-out-of-range", "malformed-edges", "feature-count-mismatch"
SHIFT = "wrong-batch-shift"
ERRORS = [
    (counted_from_one, RANGE, 4, 4, "start at 1"),
    (edges_first_then_features, RANGE, 4, 4, "need 5 nodes"),
    (nodes_dropped_afterwards, RANGE, 4, 4, "cut off"),
    (not_relabelled, RANGE, 3, 3, "relabel_nodes"),
    (raw_ids_in_own_code, RANGE, 7000, 3, "database"),
    (negative_id_wraps_in_own_code, RANGE, -1, 3, "padding"),
    (reverse_relation, RANGE, 4, 2, "flip(0)"),
    (crosses_in_batch, RANGE, 3, 3, ""),
    (in_memory_dataset, RANGE, 3, 3, ""),
    (saved, RANGE, 3, 3, ""),
    (subgraph_of_bad_graph, RANGE, 3, 3, ""),
    (faces_counted_from_one, RANGE, 3, 3, "start at 1"),
    (edge_index_class, RANGE, 3, 3, ""),
    (events, RANGE, -1, None, ""),
    (straight_to_layer, RANGE, 3, 3, ""),
    (straight_to_own_layer, RANGE, 3, 3, ""),
    (narrow_ids_in_batch, "edge-id-overflow", 128, 128, "torch.long"),
    (pairs_to_layer, FORM, None, None, ".t()"),
    (pairs_in_batch, FORM, None, None, ".t()"),
    (edgeless_graph_of_floats, FORM, None, None, "empty list"),
    (stale_weights, COUNT, 3, 6, "to_undirected"),
    (stale_weights_in_batch, COUNT, 3, 6, "to_undirected"),
    (weights_straight_to_layer, COUNT, 3, 7, "self-loops"),
    (labels_too_short, COUNT, 4, 5, ""),
    (labels_of_isolated_nodes, "isolated-nodes-dropped", 5, 3, "num_nodes=5"),
    (past_the_classes_own_count, RANGE, 3, 3, ""),
    (second_edge_list_unshifted, SHIFT, 1, 10, "near_index"),
    (bipartite_without_inc, SHIFT, 4, 4, "__inc__"),
    (types_shifted_into_overrun, SHIFT, 3, 6, "rename"),
    (nodes_dropped_before_batching, RANGE, 4, 4, "cut off"),
    (left_over_features_used, COUNT, 4, 6, ""),
    (left_over_faces_used, RANGE, 4, 4, ""),
    (weights_that_a_subgraph_passes_on, COUNT, 7, 5, ""),
    (more_hyperedges_than_nodes, SHIFT, 2, 4, "hyperedges"),
]


def never_used():
    Data(x=torch.ones(3, 2), edge_index=ring(4))  # culprit


def features_slip_in_batch():
    short = Data(x=torch.ones(3, 2), edge_index=ring(3), edge_attr=torch.ones(2))  # culprit
    Batch.from_data_list([short, whole(3, edge_attr=torch.ones(4))])


def isolated_last_node():
    lonely = Data(z=torch.ones(4, 2), edge_index=ring(3))  # culprit
    Batch.from_data_list([Data(z=torch.ones(3, 2), edge_index=ring(3)), lonely])


def edges_made_across_batch():
    batch = Batch.from_data_list([whole(3), whole(3)])
    batch.edge_index = ring(6)  # culprit
    GraphConv(2, 2)(batch.x, batch.edge_index)


def edges_made_across_batch_for_gcn():
    batch = Batch.from_data_list([whole(3), whole(3)])
    batch.edge_index = ring(6)  # culprit
    GCNConv(2, 2)(batch.x, batch.edge_index)


def root_unshifted():
    tree = Data(x=torch.ones(3, 2), root=torch.tensor([1]))  # culprit
    batch = Batch.from_data_list([tree, tree])
    batch.x[batch.root]


def edge_numbers_shifted_by_nodes():
    edges, pick = to_undirected(ring(3)), torch.tensor([5])
    graph = Data(torch.ones(3, 2), edges, torch.ones(6), bond_index=pick)  # culprit
    batch = Batch.from_data_list([graph, graph])
    batch.edge_attr[batch.bond_index]


def sample_numbers_shifted():
    graph = Data(x=torch.ones(3, 2), sample_index=17)  # culprit
    batch = Batch.from_data_list([graph, graph])
    batch.sample_index.tolist()


def parents_unshifted_in_each_batch():
    trees = [Data(x=torch.ones(n, 2), parent=torch.arange(n) // 2) for n in (3, 4, 5, 6)]  # culprit
    for batch in DataLoader(trees, 2):
        batch.x.relu()[batch.parent]


def root_unshifted_in_the_only_batch():
    tree = Data(x=torch.ones(3, 2), root=torch.tensor([1]))  # culprit
    batch = Batch.from_data_list([tree, tree])
    batch.x.relu()[batch.root]


WARNINGS = [
    (parents_unshifted_in_each_batch, SHIFT, 0, 11, "parent_index"),
    (root_unshifted_in_the_only_batch, SHIFT, 1, 6, "root_index"),
    (never_used, RANGE, 3, 3, ""),
    (features_slip_in_batch, COUNT, 2, 3, ""),
    (isolated_last_node, "isolated-nodes-dropped", 4, 3, "num_nodes=4"),
    (edges_made_across_batch, "edge-crosses-graphs", 3, 3, ""),
    (edges_made_across_batch_for_gcn, "edge-crosses-graphs", 3, 3, ""),
    (root_unshifted, SHIFT, 1, 6, "root_index"),
    (edge_numbers_shifted_by_nodes, SHIFT, 8, 12, "number of edges"),
    (sample_numbers_shifted, SHIFT, 20, 6, "rename"),
]


def rows(table):
    return pytest.mark.parametrize("row", table, ids=[row[0].__name__ for row in table])


def assert_is(finding, code, value, bound, hint):
    facts = finding.code, finding.details.get("value"), finding.details.get("bound")
    assert facts == (code, value, bound)
    assert mark(finding.location) == "culprit"
    assert hint in finding.hint


@rows(ERRORS)
def test_an_error_names_the_line_that_built_the_graph(row, level):
    guard = torchsan.guard(level)
    with pytest.raises(Exception), guard:  # noqa: B017  PyG may wrap the error in its own.
        row[0]()
    [finding] = [each for each in guard.findings if each.severity == "error"]
    assert_is(finding, *row[1:])


@rows(WARNINGS)
def test_a_silent_fault_gets_a_warning(row, level):
    finding = findings_of(row[0], level=level)[0]
    assert finding.severity == "warning"
    assert_is(finding, *row[1:])


def test_a_finding_names_the_edge_its_type_and_its_graph():
    def shop(item):
        graph = HeteroData(user={"x": torch.ones(2, 1)}, item={"x": torch.ones(3, 1)})
        graph["user", "buys", "item"].edge_index = torch.tensor([[0, 1, 1], [2, item, item]])
        return graph

    finding = error_of(lambda: Batch.from_data_list([shop(0), shop(3), shop(1)]))
    assert finding.message == (
        "edge 1 of (user, buys, item) in graph 1 of the batch names target node 3, "
        "but the graph has 3 `item` nodes (valid: 0 to 2)"
    )
    assert finding.label == "2 of 3 edges are bad, the first 1 -> 3"
    assert finding.details["bad_edges"][1] == {"edge": 2, "source": 1, "target": 3}
    assert (finding.details["edge_type"], finding.details["graph"]) == ("(user, buys, item)", 1)


def test_a_write_in_place_is_blamed():
    def program():
        edges = ring(3)
        graph = Data(x=torch.ones(3, 2), edge_index=edges)  # built
        edges += 1  # written
        SAGEConv(2, 2)(graph.x, graph.edge_index)

    assert mark(error_of(program).location) == "written"
    assert mark(error_of(program, level="watch").location) == "written"


def test_a_graph_that_is_built_on_demand_for_a_later_batch():
    class Rings(torch.utils.data.Dataset):
        def __getitem__(self, item):
            edges = ring(3)
            graph = Data(x=torch.ones(3, 2), edge_index=edges)  # built
            edges += int(item == 4)  # written
            return graph

    def program():
        list(DataLoader(Rings(), 2, sampler=range(6)))

    assert mark(error_of(program).location) == "written"
    assert mark(error_of(program, level="watch").location) == "written"


def test_a_change_to_one_graph_that_is_built_on_demand_leaves_the_others_alone(level):
    class Rings(torch.utils.data.Dataset):
        def __getitem__(self, item):
            graph = Data(x=torch.ones(3, 2), edge_index=ring(4 if item == 5 else 3))  # built
            if item == 3:
                graph.edge_index = ring(2)
            return graph

    finding = error_of(lambda: list(DataLoader(Rings(), 2, sampler=range(6))), level=level)
    assert (mark(finding.location), finding.details["graphs"]) == ("built", [1])


def test_a_graph_from_a_file_is_blamed_on_the_load(level):
    file = io.BytesIO()
    torch.save([whole(3), Data(x=torch.ones(3, 2), edge_index=ring(4))], file)
    file.seek(0)

    def program():
        graphs = torch.load(file, weights_only=False)  # culprit
        next(iter(DataLoader(graphs, batch_size=2)))

    assert_is(error_of(program, level=level), RANGE, 3, 3, "")


class Built(torch.utils.data.Dataset):
    def __init__(self, nodes):
        self.nodes = nodes

    def __len__(self):
        return 2

    def __getitem__(self, item):
        return Data(x=torch.ones(self.nodes, 2), edge_index=ring(4), top=1)  # culprit


def test_a_graph_that_a_worker_builds(level):
    finding = error_of(lambda: list(DataLoader(Built(3), 2, num_workers=1)), level=level)
    assert_is(finding, RANGE, 3, 3, "")


def test_a_batch_from_a_worker_is_followed_to_its_use(level):
    def program():
        for batch in DataLoader(Built(4), 2, num_workers=1):
            batch.x[batch.top]

    assert [finding.code for finding in findings_of(program, level=level)] == [SHIFT]


def test_the_programs_own_handler_still_gets_its_error(level):
    def program():
        with pytest.raises(IndexError, match="larger than 2"):
            SAGEConv(2, 2)(torch.ones(3, 2), ring(4))

    assert [finding.severity for finding in findings_of(program, level=level)] == ["note"]


def test_a_comment_on_the_line_that_built_it_silences_it():
    def program():
        bad = Data(x=torch.ones(3, 2), edge_index=ring(4))  # torchsan: ignore[edge-out-of-range]
        Batch.from_data_list([bad, bad])

    assert findings_of(program) == []


def test_the_graph_is_blamed_where_flags_are_read_later(monkeypatch):
    monkeypatch.setattr("torchsan.core.oplog.OpLog.defer_on_cpu", True)

    def program():
        graph = Data(x=torch.ones(4, 2), edge_index=ring(4, 1))  # culprit
        SAGEConv(2, 2)(graph.x, graph.edge_index)

    guard = torchsan.guard()
    with pytest.raises(torchsan.SanitizerError), guard:
        program()
    assert_is(guard.findings[0], RANGE, 4, 4, "start at 1")
