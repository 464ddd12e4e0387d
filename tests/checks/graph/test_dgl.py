import pickle

import dgl
import dgl.function as fn
import pytest
import scipy.sparse
import torch
from dgl.dataloading import GraphDataLoader
from support import error_of, findings_of, mark

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")

RATES = ("user", "rates", "film")
RANGE, FORM, COUNT = "edge-out-of-range", "malformed-edges", "feature-count-mismatch"
WRAPS = "edge-id-overflow"
t = torch.tensor


def matrix(form, columns, shape=(3, 3)):
    return getattr(scipy.sparse, f"{form}_matrix")(([1] * 3, columns, [0, 1, 2, 3]), shape=shape)


def path(nodes=3):
    return dgl.graph((torch.arange(nodes - 1), torch.arange(1, nodes)), num_nodes=nodes)


def isolated_nodes():
    graph = dgl.graph(([0], [1]))  # culprit
    graph.ndata["h"] = torch.ones(3)


def edges_out_of_order():
    batch = dgl.batch([path(), path()])
    looped = dgl.add_self_loop(batch)
    looped.set_batch_num_nodes(batch.batch_num_nodes())
    looped.set_batch_num_edges(batch.batch_num_edges() + 3)  # culprit
    dgl.unbatch(looped)


TYPED = dgl.heterograph({RATES: ([0, 1], [4, 2])})
WIDE, HUGE = matrix("csr", [4, 5, 0], (3, 5)), 2**32 + 1
FAULTS = [
    (RANGE, -1, 3, lambda: dgl.graph(([0, -1], [1, 2]))),  # culprit
    (RANGE, 5, 3, lambda: dgl.graph(([0, 1], [1, 5]), num_nodes=3)),  # culprit
    (RANGE, -2, 2, lambda: dgl.graph(("csr", ([0, 1, 2], [1, -2], [])))),  # culprit
    (RANGE, 4, 2, lambda: dgl.graph(("csc", ([0, 1, 2], [1, 4], [])), num_nodes=2)),  # culprit
    (RANGE, -1, 2, lambda: dgl.heterograph({RATES: ([0, 4], [1, -1])})),  # culprit
    (RANGE, 4, 2, lambda: dgl.heterograph({RATES: ([4], [1])}, {"user": 2, "film": 5})),  # culprit
    (RANGE, -1, 3, lambda: dgl.create_block(([-1], [0]), 3, 1)),  # culprit
    (RANGE, 2, 1, lambda: dgl.create_block(([0], [2]), 3, 1)),  # culprit
    (RANGE, 3, 3, lambda: dgl.from_scipy(matrix("csr", [1, 2, 3]))),  # culprit
    (RANGE, 7, 3, lambda: dgl.from_scipy(matrix("csc", [1, 7, 0]))),  # culprit
    (RANGE, 5, 5, lambda: dgl.bipartite_from_scipy(WIDE, *RATES)),  # culprit
    (RANGE, -1, 3, lambda: path().add_edges([0], [-1])),  # culprit
    (WRAPS, HUGE, 2**31, lambda: dgl.graph(([0], [HUGE]), idtype=torch.int)),  # culprit
    (FORM, 1.5, None, lambda: dgl.graph(([0.0], [1.5]))),  # culprit
    (FORM, None, None, lambda: dgl.graph((t([0.0]), t([1.0])))),  # culprit
    (FORM, 1, 2, lambda: dgl.graph(([0, 1], [1]))),  # culprit
    (FORM, 1, 3, lambda: dgl.graph(("csr", ([0, 2, 1, 3], [0, 1, 2], [])))),  # culprit
    (COUNT, 2, 3, lambda: path().ndata.update(h=torch.ones(2))),  # culprit
    (COUNT, 1, 2, lambda: path().edata.update(w=torch.ones(1))),  # culprit
    ("isolated-nodes-dropped", 3, 2, isolated_nodes),
    ("batch-count-mismatch", 2, 3, lambda: path().set_batch_num_nodes(t([1, 1]))),  # culprit
    ("batch-count-mismatch", 3, 2, lambda: path().set_batch_num_edges(t([3]))),  # culprit
    ("edge-crosses-graphs", 2, 2, lambda: path().set_batch_num_nodes(t([2, 1]))),  # culprit
    ("batch-count-mismatch", 3, 3, edges_out_of_order),
    (RANGE, 3, 3, lambda: dgl.sampling.random_walk(path(), [2, 3], length=1)),  # culprit
    (RANGE, -1, 3, lambda: path().subgraph([0, -1])),  # culprit
    (RANGE, 4, 2, lambda: dgl.sampling.sample_neighbors(TYPED, {"user": [4]}, 1)),  # culprit
    (COUNT, 2, 3, lambda: dgl.ops.copy_u_sum(path(), torch.ones(2))),  # culprit
    (COUNT, 2, 5, lambda: dgl.ops.u_add_v(TYPED, torch.ones(2), torch.ones(2))),  # culprit
]  # fmt: skip


@pytest.mark.parametrize(("code", "value", "bound", "program"), FAULTS)
def test_a_malformed_graph_is_refused_at_its_line(code, value, bound, program, level):
    finding = error_of(program, level=level)
    facts = finding.code, finding.details.get("value"), finding.details.get("bound")
    assert facts == (code, value, bound)
    assert mark(finding.location) == "culprit"


def test_an_error_of_dgls_own_keeps_its_class():
    with pytest.raises(dgl.DGLError, match="larger than the max ID") as caught, torchsan.guard():
        dgl.heterograph({RATES: ([4], [1])}, {"user": 2, "film": 5})
    assert caught.value.finding.details["edge_type"] == "(user, rates, film)"
    assert "swapped" in caught.value.finding.hint


USES = [
    lambda graph: graph.update_all(fn.copy_u("h", "m"), fn.sum("m", "h")),
    lambda graph: dgl.nn.GraphConv(1, 1)(graph, graph.ndata["h"]),
    lambda graph: dgl.batch([graph, graph]),
    dgl.to_homogeneous,
]


@pytest.mark.parametrize("use", USES)
def test_shared_ids_that_change_are_found_at_the_next_use(use, level):
    def program():
        source, target = t([0, 1]), t([1, 2])
        graph = dgl.graph((source, target))
        graph.ndata["h"] = torch.ones(3, 1)
        target += 1  # culprit
        use(graph)

    finding = error_of(program, level=level)
    assert (finding.details["value"], mark(finding.location)) == (3, "culprit")


def test_a_file_is_checked_as_it_is_loaded(tmp_path):
    dgl.save_graphs(file := str(tmp_path / "graphs.bin"), [path(), dgl.graph(([0, -1], [1, 2]))])
    finding = error_of(lambda: dgl.load_graphs(file))  # culprit
    assert (finding.code, finding.phase, mark(finding.location)) == (RANGE, "input", "culprit")


def test_batching_names_a_graph_that_was_built_before_the_guard():
    graphs = [path(), dgl.from_scipy(matrix("csr", [1, 2, 3])), path()]
    assert error_of(lambda: dgl.batch(graphs)).details["graph"] == 1


class Built(torch.utils.data.Dataset):
    def __init__(self, target):
        self.target = target

    def __len__(self):
        return 2

    def __getitem__(self, item):
        return dgl.graph(([0], [self.target]), num_nodes=2)  # culprit


@pytest.mark.parametrize("target", [-1, 2])
def test_a_graph_that_a_worker_builds(target):
    finding = error_of(lambda: list(GraphDataLoader(Built(target), batch_size=2, num_workers=1)))
    assert (finding.details["value"], mark(finding.location)) == (target, "culprit")


def test_healthy_graphs_pass_and_gain_no_format(level, capfd):
    def program():
        grown = path()
        grown.add_edges([0], [7])
        compressed = dgl.from_scipy(matrix("csr", [1, 2, 0])).formats("csr")
        assert compressed.out_degrees().tolist() == [1, 1, 1]
        assert compressed.formats()["created"] == ["csr"]
        empty = dgl.graph(([], []), num_nodes=0)
        batch = dgl.batch([dgl.batch([grown, empty]), pickle.loads(pickle.dumps(path()))])
        looped = dgl.add_self_loop(batch)
        looped.set_batch_num_nodes(batch.batch_num_nodes())
        looped.set_batch_num_edges(batch.batch_num_edges() + batch.batch_num_nodes())
        looped.ndata["h"] = dgl.nn.GATConv(1, 1, 1)(looped, torch.ones(11, 1))
        assert len(dgl.sum_nodes(looped, "h")) == len(dgl.unbatch(batch)) == 3
        batch.remove_nodes([0])
        block = dgl.to_block(dgl.sampling.sample_neighbors(looped, [1, 2], 2), [1, 2])
        dgl.nn.SAGEConv(1, 1, "mean")(block, torch.ones(block.num_src_nodes(), 1))
        typed = dgl.heterograph({RATES: ([0], [9])}, idtype=torch.int32)
        dgl.sampling.sample_neighbors(typed, {"film": [9]}, 1)
        dgl.to_homogeneous(dgl.batch([typed, typed]))
        assert torchsan.check_graph(block) == torchsan.check_graph(looped) == []

    assert findings_of(program, level=level) == []
    assert "bug" not in capfd.readouterr().err
