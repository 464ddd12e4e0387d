"""A valid graph is never refused; one with a single corrupted id always is, with that id."""

from dataclasses import dataclass

import dgl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of, findings_of
from torch_geometric.data import Batch, Data, HeteroData

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")
seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)

KINDS = [("a", "to", "b"), ("b", "back", "a"), ("a", "near", "a")]
NEAR = KINDS[-1]


@dataclass
class Spec:
    counts: dict
    edges: dict


@st.composite
def specs(draw, least=0):
    counts = {kind: draw(st.integers(least, 6)) for kind in "ab"}
    edges = {}
    for kind in KINDS:
        ends = [counts[kind[0]], counts[kind[2]]]
        pairs = []
        if all(ends):
            pair = st.tuples(*(st.integers(0, count - 1) for count in ends))
            pairs = draw(st.lists(pair, min_size=least, max_size=6))
        edges[kind] = torch.tensor(pairs, dtype=torch.long).view(-1, 2).t().contiguous()
    return Spec(counts, edges)


@st.composite
def corrupted(draw, kinds):
    """Graphs, the id that was put into one of them, its bound, and its edge."""
    graphs = draw(st.lists(specs(), max_size=3))
    bad = draw(specs(least=1))
    graphs.insert(draw(st.integers(0, len(graphs))), bad)
    kind, side = draw(st.sampled_from(kinds)), draw(st.integers(0, 1))
    bound = bad.counts[kind[2 * side]]
    value = draw(st.integers(-3, -1) | st.integers(bound, bound + 3) | st.just(2**40))
    edge = draw(st.integers(0, bad.edges[kind].shape[1] - 1))
    bad.edges[kind][side, edge] = value
    return graphs, value, bound, edge


def plain(spec):
    return Data(x=torch.ones(spec.counts["a"], 1), edge_index=spec.edges[NEAR])


def typed(spec):
    graph = HeteroData()
    for kind, edges in spec.edges.items():
        graph[kind].edge_index = edges
    for kind, count in spec.counts.items():
        graph[kind].x = torch.ones(count, 1)
    return graph


def in_dgl(spec):
    return dgl.heterograph({kind: tuple(ids) for kind, ids in spec.edges.items()}, spec.counts)


def changed_in_dgl(spec):
    """DGL shares the ids, so they reach it without its own check."""
    blank = Spec(spec.counts, {kind: torch.zeros_like(ids) for kind, ids in spec.edges.items()})
    graph = in_dgl(blank)
    for kind, ids in spec.edges.items():
        blank.edges[kind].copy_(ids)
    return graph


def flattened(graph):
    return dgl.to_homogeneous(graph) if graph.num_edges() else graph  # DGL fails on no edges.


def sparse(spec):
    ids = spec.edges[KINDS[0]]
    return torch.sparse_coo_tensor(ids, torch.ones(ids.shape[1]), tuple(spec.counts.values()))


ROUTES = {
    "pyg batch": ([NEAR], lambda graphs: Batch.from_data_list([*map(plain, graphs)])),
    "pyg typed batch": (
        KINDS,
        lambda graphs: Batch.from_data_list([*map(typed, graphs)]).to_homogeneous(),
    ),
    "pyg conversion": (KINDS, lambda graphs: [typed(spec).to_homogeneous() for spec in graphs]),
    "dgl construction": (
        KINDS,
        lambda graphs: flattened(dgl.batch([*map(in_dgl, graphs)])),
    ),
    "dgl batch": (KINDS, lambda graphs: dgl.batch([*map(changed_in_dgl, graphs)])),
    "dgl conversion": (
        KINDS,
        lambda graphs: [flattened(changed_in_dgl(s)) for s in graphs],
    ),
    "sparse": (KINDS[:1], lambda graphs: [*map(sparse, graphs)]),
}


def assert_names(finding, value, bound, edge):
    details = finding.details
    assert finding.code == "edge-out-of-range"
    assert (details["value"], details["bound"], details["count"]) == (value, bound, 1)
    assert details["bad_edges"][0]["edge"] == edge


@pytest.mark.parametrize("route", ROUTES)
@seeded
@given(graphs=st.lists(specs(), min_size=1, max_size=4))
def test_a_valid_graph_is_never_refused(route, graphs):
    assert findings_of(lambda: ROUTES[route][1](graphs), level="watch") == []


@pytest.mark.parametrize("route", ROUTES)
@seeded
@given(data=st.data())
def test_a_corrupted_id_is_always_named(route, data):
    kinds, build = ROUTES[route]
    graphs, *facts = data.draw(corrupted(kinds))
    assert_names(error_of(lambda: build(graphs), level="watch"), *facts)


@pytest.mark.parametrize(
    ("kinds", "build"),
    [([NEAR], plain), (KINDS, typed), (KINDS, changed_in_dgl), (KINDS[:1], sparse)],
)
@seeded
@given(data=st.data())
def test_check_graph_names_it_and_no_other(kinds, build, data):
    graphs, *facts = data.draw(corrupted(kinds))
    [finding] = [found for spec in graphs for found in torchsan.check_graph(build(spec))]
    assert_names(finding, *facts)
