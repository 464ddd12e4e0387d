"""What the graph checks cost: on one large graph, and on an epoch of many small ones.

python benchmarks/graphs.py [--edges 10000000] [--graphs 10000] [--rounds 9]

Times are process CPU time, and each ratio is the median of interleaved rounds.
"""

import argparse
import time

import dgl
import torch
from rounds import compare
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

import torchsan
from torchsan.core.session import Session
from torchsan.process.features import equip, install
from torchsan.settings import Settings

BATCH_SIZES = (32, 128)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def graph_checks_alone(session):
    wanted = ["checks.index", "checks.graph", "intercept.overrides"]
    install(session, [f"torchsan.{name}" for name in wanted])


def checked_seconds(work, features):
    session = Session(Settings(level="watch"), features)
    session.open()
    taken = seconds(work)
    session.close()
    if session.ledger.findings or session.unseen or not session.checked["graph"]:
        raise SystemExit(f"the checks did not pass every graph: {session.report()}")
    return taken


def allocated_bytes(work):
    """The most that one op allocates. DGL's own allocations are not torch's, and are not seen."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(event.cpu_memory_usage for event in profile.events())


def large_graph(edges, rounds):
    nodes = edges // 10
    ids = torch.randint(nodes, (2, edges))
    graphs = {
        "PyG": Data(edge_index=ids, num_nodes=nodes),
        "DGL": dgl.graph((ids[0], ids[1]), num_nodes=nodes),
        "sparse COO": torch.sparse_coo_tensor(
            ids, torch.ones(edges), (nodes, nodes), check_invariants=False
        ),
    }
    print(f"check_graph on {edges:,} edges ({ids.nbytes / 1e6:.0f} MB), against one aminmax")
    for name, graph in graphs.items():

        def check(graph=graph):
            if torchsan.check_graph(graph):
                raise SystemExit("a healthy graph was refused")

        plain, (ratio,) = compare(rounds, lambda: seconds(ids.aminmax), lambda: seconds(check))
        print(
            f"  {name:<12}{plain * 1e3:7.1f} ms {ratio:6.2f}x"
            f"   largest allocation {allocated_bytes(check)} bytes"
        )


def molecule():
    atoms = int(torch.randint(10, 30, ()))
    return Data(
        x=torch.randn(atoms, 9),
        edge_index=torch.randint(atoms, (2, 2 * atoms)),
        edge_attr=torch.randn(2 * atoms, 3),
        y=torch.randn(1),
    )


class Stored(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__()
        self.data, self.slices = self.collate(graphs)


class BuiltOnDemand(torch.utils.data.Dataset):
    """The worst case: it does nothing but build each graph anew from tensors that are ready."""

    def __init__(self, graphs):
        self.parts = [graph.to_dict() for graph in graphs]

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, item):
        return Data(**self.parts[item])


def epochs(count, rounds):
    graphs = [molecule() for _ in range(count)]
    datasets = {
        "list": graphs,
        "InMemoryDataset": Stored(graphs),
        "built on demand": BuiltOnDemand(graphs),
    }
    print(f"an epoch of a PyG DataLoader over {count:,} graphs")
    for name, dataset in datasets.items():
        for size in BATCH_SIZES:

            def epoch(loader=DataLoader(dataset, size, shuffle=True)):  # noqa: B008
                for _ in loader:
                    pass

            plain, (alone, watched) = compare(
                rounds,
                lambda: seconds(epoch),
                lambda: checked_seconds(epoch, graph_checks_alone),
                lambda: checked_seconds(epoch, equip),
            )
            print(
                f"  {name:<17}batches of {size:<4}{plain * 1e3:6.0f} ms   graph checks "
                f"{alone:.2f}x   all of level watch {watched:.2f}x"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--graphs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    large_graph(options.edges, options.rounds)
    epochs(options.graphs, options.rounds)


if __name__ == "__main__":
    main()
