"""Attention over a batch of typed PyG graphs, whose edges name users that they do not have.

    python examples/graph_pyg.py          IndexError in the attention layer, far from the fault
    torchsan run examples/graph_pyg.py    the edge, its type and its id, where the graph is built

`--remap` applies the fix. The program does not import torchsan.
"""

import argparse

import torch
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import TransformerConv

USERS, FILMS = 64, 64
HEADS, WIDTH = 8, 32
RATINGS = (8_540, 8_541)
FIRST_USER = 1  # The database numbers its users from 1.


def ratings_graph(count, remap):
    films = torch.randint(FILMS, (count,))
    users = torch.randint(FIRST_USER, FIRST_USER + USERS, (count,))
    if remap:
        users -= FIRST_USER
    graph = HeteroData()
    graph["film", "rated_by", "user"].edge_index = torch.stack([films, users])
    graph["film"].x = torch.randn(FILMS, HEADS * WIDTH)
    graph["user"].x = torch.randn(USERS, HEADS * WIDTH)
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--remap", action="store_true", help="number the users from 0")
    remap = parser.parse_args().remap
    torch.manual_seed(0)

    graph = Batch.from_data_list([ratings_graph(n, remap) for n in RATINGS]).to_homogeneous()
    print(f"{graph.num_nodes} nodes, {graph.num_edges} edges")
    attention = TransformerConv(HEADS * WIDTH, WIDTH, heads=HEADS)
    print(f"mean output {attention(graph.x, graph.edge_index).mean():.4f}")


if __name__ == "__main__":
    main()
