"""The bytes that a holder keeps alive: in its tensors, behind its views, and in its graphs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from torchsan._compat import dispatch, graphs
from torchsan._compat.autograd import node_behind, sequence_number
from torchsan._compat.tensors import tensors_in
from torchsan.checks.memory.census import Holder

NODE_BYTES = 500
"""About what an autograd node takes by itself."""
MOST_NODES = 500_000
PINNED = 8
"""A storage is pinned if it is so many times larger than all that the program sees of it."""


class Block(NamedTuple):
    """A storage, and one tensor in it."""

    key: tuple[str, int]
    size: int
    tensor: Tensor


class Graph(NamedTuple):
    numbers: set[int]
    """Of its nodes."""
    blocks: list[Block]
    """What only the graph holds."""
    leaves: set[int]
    """The ids of the tensors that it would give a gradient."""

    @property
    def size(self) -> int:
        return NODE_BYTES * len(self.numbers) + sum(block.size for block in self.blocks)


def block_of(tensor: Tensor) -> Block | None:
    if (values := dispatch.stored_values(tensor)) is None:
        return None
    storage = values.untyped_storage()
    return Block((values.device.type, storage.data_ptr()), storage.nbytes(), tensor)


def distinct(tensors: Iterable[Tensor]) -> Iterator[Block]:
    yield from {block.key: block for block in map(block_of, tensors) if block}.values()


class Usage:
    """Of one census. It keeps tensors alive, so it must not outlive that."""

    def __init__(self, holders: list[Holder]) -> None:
        self.holders = holders
        self._shown: Counter[tuple[str, int]] = Counter()
        self._saved: dict[Any, list[Block]] = {}
        for holder in holders:
            for tensor, shown in zip(holder.tensors, holder.shown, strict=True):
                if block := block_of(tensor):
                    self._shown[block.key] += shown

    def pinned(self, holder: Holder) -> list[Block]:
        return [b for b in distinct(holder.tensors) if b.size >= PINNED * self._shown[b.key]]

    def shown(self, blocks: list[Block]) -> int:
        return sum(self._shown[block.key] for block in blocks)

    def graph(self, tensors: Iterable[Tensor]) -> Graph:
        numbers, leaves = set(), set()
        blocks: dict[object, Block] = {}
        for node in islice(graphs.walk(map(node_behind, tensors)), MOST_NODES):
            if (leaf := graphs.leaf_of(node)) is None:
                numbers.add(sequence_number(node))
            else:
                leaves.add(id(leaf))
            if node not in self._saved:
                held = [each.tensor for each in graphs.saved_by(node)] if leaf is None else [leaf]
                held += tensors_in(getattr(node, "__dict__", None))  # A custom function's context.
                self._saved[node] = [b for b in distinct(held) if b.key not in self._shown]
            blocks.update((block.key, block) for block in self._saved[node])
        return Graph(numbers, list(blocks.values()), leaves)
