"""Programs that look malformed for a while, or to a careless check, and are not."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support import findings_of
from torch_geometric import EdgeIndex, seed_everything
from torch_geometric import transforms as T
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset, TemporalData
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.loader import DataLoader, RandomNodeLoader, TemporalDataLoader
from torch_geometric.nn import (
    GATConv,
    GCNConv,
    GraphSAGE,
    HypergraphConv,
    SAGEConv,
    TopKPooling,
    global_mean_pool,
    to_hetero,
)
from torch_geometric.utils import to_dense_adj, to_torch_csr_tensor

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")


def ring(size, first=0):
    nodes = torch.arange(size)
    return torch.stack([nodes, nodes.roll(-1)]) + first


def whole(size, **more):
    return Data(x=torch.rand(size, 2), edge_index=ring(size), **more)


def convolve(graph):
    return GCNConv(2, 2)(graph.x, graph.edge_index)


def mended_by_assignment():
    graph = Data(x=torch.rand(4, 2), edge_index=ring(4, 1))
    graph.edge_index -= 1
    return convolve(graph)


def mended_in_place():
    graph = Data(x=torch.rand(4, 2), edge_index=ring(4, 1))
    graph.edge_index.numpy()[:] -= 1
    return convolve(graph)


def mended_in_a_copy():
    raw = Data(x=torch.rand(4, 2), edge_index=ring(4, 1))
    graph = copy.copy(raw)
    graph.edge_index = raw.edge_index - 1
    return convolve(graph)


def virtual_node_added_edges_first():
    graph = Data(x=torch.rand(4, 2), edge_index=ring(5))
    graph.x = torch.cat([graph.x, torch.zeros(1, 2)])
    return convolve(Batch.from_data_list([graph, graph]))


def pairs_of_floats_converted_at_use():
    graph = Data(x=torch.rand(4, 2), edge_index=ring(4).t().float())
    return GCNConv(2, 2)(graph.x, graph.edge_index.t().long())


def bad_graphs_filtered_out():
    graphs = [whole(3), Data(x=torch.rand(3, 2), edge_index=ring(4))]
    return convolve(Batch.from_data_list([g for g in graphs if g.validate(raise_on_error=False)]))


def bipartite_in_plain_data():
    graph = Data(x=torch.rand(2, 2), x_source=torch.rand(5, 2), edge_index=ring(5) % 2)
    graph.edge_index[0] = torch.arange(5)
    batch = Batch.from_data_list([pickle.loads(pickle.dumps(graph))])
    return SAGEConv(2, 2)((batch.x_source, batch.x), batch.edge_index)


def time_in_front():
    return convolve(Data(x=torch.rand(2, 6, 2), edge_index=ring(6)))


class SharedIds(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return 0


def ids_of_a_shared_table():
    graph = SharedIds(x=torch.rand(2, 2), edge_index=ring(2, 50))
    return torch.nn.Embedding(60, 2)(Batch.from_data_list([graph, graph]).edge_index)


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return len(self["x" + key[-2:]]) if "index" in key else 0


def pairs_of_graphs():
    pair = Pair(x_s=torch.rand(4, 2), edge_index_s=ring(4), x_t=torch.rand(6, 2))
    pair.edge_index_t = ring(6)
    batch = Batch.from_data_list([pair] * 3, follow_batch=["x_s"])
    target = GCNConv(2, 2)(batch.x_t, batch.edge_index_t)
    return (
        global_mean_pool(GCNConv(2, 2)(batch.x_s, batch.edge_index_s), batch.x_s_batch) + target[0]
    )


def types_and_labels_as_many_as_nodes():
    graph = whole(3, z=torch.tensor([0, 2, 1]), y=torch.tensor([1]))
    batch = Batch.from_data_list([graph, graph])
    logits = global_mean_pool(torch.nn.Embedding(6, 6)(batch.z), batch.batch)
    return torch.nn.functional.cross_entropy(logits, batch.y)


def table_as_long_as_a_later_batch():
    masses = torch.rand(8)
    graphs = [whole(size, z=torch.arange(size) % 3) for size in (3, 4, 4, 4)]
    return torch.cat([masses[batch.z] for batch in DataLoader(graphs, 2)])


def table_as_long_as_the_first_batch():
    weights = torch.rand(8)
    graphs = [whole(size, y=torch.tensor([size % 3])) for size in (4, 4, 3, 4)]
    return torch.cat([weights[batch.y] for batch in DataLoader(graphs, 2)])


def table_as_long_as_every_batch():
    weights = torch.rand(8)
    graphs = [whole(4, y=torch.tensor([1])) for _ in range(4)]
    return torch.cat([weights[batch.y] for batch in DataLoader(graphs, 2)])


def table_as_long_as_the_only_batch():
    return torch.rand(8)[Batch.from_data_list([whole(4, z=torch.arange(4))] * 2).z]


def node_features_left_over_and_unused():
    complete = torch.ones(4, 4).fill_diagonal_(0).nonzero().t()
    line = T.LineGraph()(Data(x=torch.rand(4, 2), edge_index=complete))
    stored = Stored([line, line])
    stored.transform = None
    batches = map(Batch.from_data_list, ([line, line], stored, pickle.loads(pickle.dumps([line]))))
    return torch.cat([GCNConv(1, 1)(torch.ones(b.num_nodes, 1), b.edge_index) for b in batches])


def faces_left_over_and_unused():
    mesh = Data(pos=torch.rand(6, 3), face=torch.arange(6).view(3, 2))
    cloud = T.Compose([T.FixedPoints(4), T.Center()])(mesh)
    return Batch.from_data_list([cloud, cloud]).pos


def shifted_by_hand():
    batch = Batch.from_data_list([whole(size, root=1, top=0) for size in (2, 9)])
    batch.top.add_(batch.ptr[:-1])
    return batch.x[batch.root + batch.ptr[:-1]] + batch.x[batch.top]


def pooled_and_dense():
    batch = Batch.from_data_list([whole(5), whole(4), whole(6)])
    dense = to_dense_adj(batch.edge_index, batch.batch)
    batch.x, batch.edge_index, _, batch.batch, *_ = TopKPooling(2)(
        batch.x, batch.edge_index, batch=batch.batch
    )
    return convolve(batch) + dense.sum()


def batch_of_batches():
    batch = Batch.from_data_list([whole(3), whole(4)])
    return convolve(Batch.from_data_list([batch, batch])) + convolve(batch[1]).sum()


def hypergraph():
    graph = HyperGraphData(
        x=torch.rand(2, 2), edge_index=torch.tensor([[0, 1, 0, 1], [0, 1, 2, 2]])
    )
    graph.edge_attr = torch.rand(3, 2)
    batch = Batch.from_data_list([graph, graph])
    return HypergraphConv(2, 2)(batch.x, batch.edge_index)


class Stored(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__(transform=T.Compose([T.ToUndirected(), T.AddSelfLoops(), T.VirtualNode()]))
        file = io.BytesIO()
        torch.save(self.collate(graphs), file)
        file.seek(0)
        self.data, self.slices = torch.load(file, weights_only=False)


def dataset_with_transforms():
    loader = DataLoader(Stored([whole(size) for size in (3, 5, 4)]), 2, shuffle=True)
    return torch.cat([convolve(batch) for batch in loader])


def edge_features_left_over_and_unused():
    graph = T.AddSelfLoops()(whole(4, edge_attr=torch.rand(4)))
    stored = Stored([graph, graph])
    stored.transform = None
    return convolve(Batch.from_data_list([graph, graph])) + convolve(Batch.from_data_list(stored))


def link_split_and_node_loader():
    split, *_ = T.RandomLinkSplit(0.2, 0.2)(whole(12))
    parts = [convolve(part) for part in RandomNodeLoader(whole(8), 2)]
    return convolve(split)[split.edge_label_index[0]].sum() + torch.cat(parts)


def typed_graphs():
    graph = HeteroData()
    graph["user", "buys", "item"].edge_index = torch.tensor([[0, 1], [4, 0]])
    graph["user"].x, graph["item"].x = torch.rand(2, 2), torch.rand(5, 2)
    batch = Batch.from_data_list([T.ToUndirected()(graph)] * 2)
    model = to_hetero(GraphSAGE(2, 2, 1), batch.metadata())
    flat = batch.to_homogeneous()
    return model(batch.x_dict, batch.edge_index_dict)["item"].sum() + convolve(flat)


def events():
    log = TemporalData(src=torch.arange(6), dst=torch.arange(6, 12), t=torch.arange(6))
    return torch.cat([torch.rand(12)[part.dst] for part in TemporalDataLoader(log, 4)])


def other_forms_of_edges():
    typed = Data(x=torch.rand(4, 2), edge_index=EdgeIndex(ring(4), sparse_size=(4, 4)))
    adjacency = Data(x=torch.rand(4, 2), edge_index=to_torch_csr_tensor(ring(4)))
    batch = Batch.from_data_list([typed, typed])
    return GATConv(2, 2)(batch.x, batch.edge_index).sum() + convolve(adjacency)


PROGRAMS = [
    mended_by_assignment,
    mended_in_place,
    mended_in_a_copy,
    virtual_node_added_edges_first,
    pairs_of_floats_converted_at_use,
    bad_graphs_filtered_out,
    bipartite_in_plain_data,
    time_in_front,
    ids_of_a_shared_table,
    pairs_of_graphs,
    types_and_labels_as_many_as_nodes,
    table_as_long_as_a_later_batch,
    table_as_long_as_the_first_batch,
    table_as_long_as_every_batch,
    table_as_long_as_the_only_batch,
    node_features_left_over_and_unused,
    faces_left_over_and_unused,
    shifted_by_hand,
    pooled_and_dense,
    batch_of_batches,
    hypergraph,
    dataset_with_transforms,
    edge_features_left_over_and_unused,
    link_split_and_node_loader,
    typed_graphs,
    events,
    other_forms_of_edges,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_runs_as_it_does_unchecked(program, level, capfd):
    def result():
        seed_everything(0)
        return program()

    expected = result()
    with torchsan.guard(level) as run:
        assert torch.equal(result(), expected)
    assert run.findings == []
    assert "bug" not in capfd.readouterr().err


def test_compiled_layers_stay_whole(level):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv(2, 2)

        def forward(self, graph):
            return self.conv(graph.x, graph.edge_index)

    model, batch = Model(), Batch.from_data_list([whole(3), whole(4)])
    torch.compiler.reset()
    with torchsan.guard(level) as run:
        result = torch.compile(model, backend=backend, fullgraph=True)(batch.clone())
    assert torch.equal(result, model(batch))
    assert (len(graphs), run.findings) == (1, [])


def test_a_pickle_holds_nothing_of_torchsan():
    with torchsan.guard():
        assert b"torchsan" not in pickle.dumps(Batch.from_data_list([whole(3), whole(4)]))


def test_no_tensor_is_kept_alive():
    with torchsan.guard():
        batch = Batch.from_data_list([whole(3), whole(4)])
        convolve(batch)
        bad = Data(x=torch.rand(3, 2), edge_index=ring(4))  # torchsan: ignore
        kept = [weakref.ref(graph.edge_index.untyped_storage()) for graph in (batch, bad)]
        del batch, bad
        gc.collect()
        assert [reference() for reference in kept] == [None, None]


@pytest.mark.pristine
def test_no_patch_is_left_behind():
    owners = BaseStorage, Data, HeteroData, TemporalData, T.BaseTransform
    before = [dict(vars(owner)) for owner in owners]
    findings_of(lambda: None)
    assert [dict(vars(owner)) for owner in owners] == before
