"""Attention over a batch of typed DGL graphs, one of which names a user that it does not have.

    python examples/graph_dgl.py          no error: some edges lead to the next graph's first user
    torchsan run examples/graph_dgl.py    the edge, its type and its id, where the graph is built

`--remap` applies the fix. The program does not import torchsan.
"""

import argparse

import dgl
import numpy as np
import scipy.sparse
import torch

USERS, FILMS = 64, 64
HEADS, WIDTH = 8, 32
SAMPLES = [(8_540, 1), (8_541, 0)]
"""The number of ratings in each, and the id of its first user."""


def ratings_graph(count, first_user, random, remap):
    films = np.sort(random.integers(FILMS, size=count))
    users = random.integers(first_user, first_user + USERS, size=count)
    if remap:
        users -= first_user
    starts = np.searchsorted(films, np.arange(FILMS + 1))
    table = scipy.sparse.csr_matrix((np.ones(count), users, starts), shape=(FILMS, USERS))
    return dgl.bipartite_from_scipy(table, "film", "rated-by", "user")


def attention(edges):
    return {
        "score": (edges.src["key"] * edges.dst["query"]).sum(-1) / WIDTH**0.5,
        "strays": edges.src["sample"] != edges.dst["sample"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--remap", action="store_true", help="number the users from 0")
    remap = parser.parse_args().remap
    torch.manual_seed(0)
    random = np.random.default_rng(0)

    graphs = [ratings_graph(*sample, random, remap) for sample in SAMPLES]
    for number, graph in enumerate(graphs):
        for kind in graph.ntypes:
            graph.nodes[kind].data["sample"] = torch.full((graph.num_nodes(kind),), number)
    graph = dgl.to_homogeneous(dgl.batch(graphs), ndata=["sample"])
    print(f"{graph.num_nodes()} nodes, {graph.num_edges()} edges")
    graph.ndata["key"] = torch.randn(graph.num_nodes(), HEADS, WIDTH)
    graph.ndata["query"] = torch.randn(graph.num_nodes(), HEADS, WIDTH)
    graph.apply_edges(attention)
    print(f"edges scored against another sample's user: {graph.edata['strays'].sum()}")


if __name__ == "__main__":
    main()
