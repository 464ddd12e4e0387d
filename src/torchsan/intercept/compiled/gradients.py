"""Hands the gradients of a compiled backward pass to the families, with a way to run it again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from torchsan._compat import autograd, compiler, dispatch
from torchsan.core.events import CompiledRan
from torchsan.core.monitor import Monitor, active
from torchsan.intercept.compiled.kept import Kept

Again = Callable[[dict[int, Tensor]], Sequence[Any]]


def follow(
    monitor: Monitor, graph: object, results: Sequence[Any], first_node: int, again: Again
) -> None:
    """Hook the autograd nodes that the call has made, from the number `first_node` on."""
    ends = {
        at: (each.grad_fn, each.output_nr)
        for at, each in enumerate(results)
        if isinstance(each, Tensor) and each.grad_fn is not None
    }
    made = set(_made([node for node, _ in ends.values()], first_node))
    compiled = list(filter(compiler.is_compiled_node, made))
    if not compiled or compiler.compiles_backward_hooks():
        return
    backward = _Backward(id(monitor), graph, again, len(compiled))
    for at, (node, number) in ends.items():
        if node in made:
            node.register_prehook(functools.partial(backward.arrives, at, number))
    for node in compiled:
        node.register_hook(backward.leaves)


def _made(ends: list[Any], first_node: int) -> Iterator[Any]:
    seen = set()
    while ends:
        node = ends.pop()
        if node is not None and node not in seen and autograd.sequence_number(node) >= first_node:
            seen.add(node)
            ends += [earlier for earlier, _ in node.next_functions]
            yield node


class _Backward:
    """It lives as long as the autograd graph, so it lets go of all tensors after the first pass."""

    def __init__(self, monitor_id: int, graph: object, again: Again, nodes: int) -> None:
        self._monitor_id = monitor_id
        self._graph = graph
        self._again: Again | None = again
        self._nodes_left = nodes
        self._given: dict[int, Tensor] = {}

    @dispatch.uncompiled
    def arrives(self, at: int, number: int, gradients: Sequence[Tensor | None]) -> None:
        if self._again is not None and (gradient := gradients[number]) is not None:
            self._given[at] = gradient

    @dispatch.uncompiled
    def leaves(self, gradients: Sequence[Tensor | None], _: object) -> None:
        monitor, again, given = active(), self._again, self._given
        self._nodes_left -= 1
        if self._nodes_left <= 0:
            self._again, self._given = None, {}
        # A GradScaler lets gradients overflow on purpose.
        if monitor is None or id(monitor) != self._monitor_id or again is None or monitor.scaling:
            return
        with monitor.checking():
            values = [None if each is None else dispatch.stored_values(each) for each in gradients]
            positions, count = list(given), len(values)
            kept = Kept(list(given.values()), sparing=any(map(monitor.log.defers, given.values())))

            def all_again() -> Sequence[Any]:
                whole = kept.whole()
                return [again(dict(zip(positions, whole, strict=True)))] * count if whole else ()

            monitor.events.notify(CompiledRan(self._graph, "backward", values, all_again))
