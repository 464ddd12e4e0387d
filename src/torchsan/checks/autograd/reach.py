"""Which leaves a gradient would reach from a tensor, as the bits of an integer."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchsan._compat import graphs
from torchsan._compat.autograd import node_behind, sequence_number
from torchsan._compat.tensors import base_of
from torchsan.core.sites import Site

NEAR = 4
"""So many nodes before a cut count as near it."""


class Reach:
    """It keeps numbers only, so no graph lives longer for it."""

    def __init__(self) -> None:
        self._bits: dict[int, int] = {}
        self._of_node: dict[int, int] = {}
        self.with_frozen_weights: set[Site] = set()
        """The `no_grad` blocks in which a weight was used that does not require grad."""

    def bit(self, leaf: Tensor) -> int:
        return self._bits.setdefault(id(leaf), 1 << len(self._bits))

    def weights(self, tensors: Iterable[Tensor]) -> int:
        found = 0
        for base in map(base_of, tensors):
            found |= self.bit(base) if base.grad_fn is None else self._before(base.grad_fn)
        return found

    def near(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        nodes = set(map(node_behind, tensors)) - {None}
        for _ in range(NEAR):
            nodes |= {earlier for node in nodes for earlier in graphs.inputs_of(node)}
        return frozenset(sequence_number(node) for node in nodes if graphs.leaf_of(node) is None)

    def _before(self, start: Any) -> int:
        known, waiting = self._of_node, [start]
        while waiting:
            found, missing = 0, []
            for node in graphs.inputs_of(waiting[-1]):
                if (leaf := graphs.leaf_of(node)) is not None:
                    found |= self.bit(leaf)
                elif (bits := known.get(sequence_number(node))) is None:
                    missing.append(node)
                else:
                    found |= bits
            if missing:
                waiting += missing
            else:
                known[sequence_number(waiting.pop())] = found
        return known[sequence_number(start)]
