"""Walks the autograd graph of a backward pass now and then. That needs no look at the ops."""

from collections.abc import Callable, Iterator
from typing import Any

from torchsan._compat import autograd, graphs
from torchsan.checks.training.run import Run
from torchsan.core import events
from torchsan.core.sites import Site

Node = Any

PASSES_A_STEP = 3
"""Of the backward passes before one update, so many are walked."""

RESHAPING = frozenset(("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze")) | {
    *("Permute", "Transpose", "T", "Expand", "Alias", "Clone", "ToCopy")
}
MOVING = RESHAPING | {
    *("Slice", "Select", "Split", "SplitWithSizes", "Unbind", "Index", "IndexSelect"),
    *("Cat", "Stack", "Mean"),
}
"""Nodes whose result holds the values of their input, or averages of them."""


def before(node: Node, through: frozenset[str]) -> Iterator[Node]:
    """The nodes that the first input of `node` came through, up to the first of another kind."""
    while node.next_functions and (node := node.next_functions[0][0]) is not None:
        yield node
        if graphs.kind_of(node) not in through:
            return


def producer(node: Node, through: frozenset[str] = MOVING) -> Node | None:
    """The node that computed the first input of `node`."""
    for each in before(node, through):
        kind, inputs = graphs.kind_of(each), {graphs.kind_of(n) for n, _ in each.next_functions}
        if kind not in through or (kind in ("Cat", "Stack") and len(inputs) > 1):
            return each
    return None


class Graphs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.readers: list[Callable[[list[Node]], None]] = []
        """Each gets the nodes, and must not keep them."""
        self._steps_wanted = self._walked = 0
        run.monitor.events.subscribe(events.BackwardStarts, self._before_backward)
        run.monitor.events.subscribe(events.UpdateEnded, self._after_update)

    def want(self, steps: int) -> None:
        """Walk the graphs of so many steps, counting this one."""
        self._steps_wanted = max(self._steps_wanted, steps)

    def site_of(self, node: Node) -> Site | None:
        """The line that made a node, if every op of this step was seen."""
        monitor = self._run.monitor
        return monitor.sites.of_node(node) if monitor.sees_ops else None

    def _before_backward(self, event: events.BackwardStarts) -> None:
        is_due = (self._run.looks or self._steps_wanted) and self._walked < PASSES_A_STEP
        if is_due and event.into_grad:
            self._walked += 1
            nodes = list(graphs.behind(event.roots))
            for read in self.readers:
                read(nodes)

    def _after_update(self, event: object) -> None:
        self._walked, self._steps_wanted = 0, max(0, self._steps_wanted - 1)


def numbered(nodes: list[Node]) -> dict[int, Node]:
    return {autograd.sequence_number(node): node for node in nodes}
