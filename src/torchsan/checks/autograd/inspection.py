"""Decides when a few steps are followed closely, for the cuts that raise nothing.

A cheap sign starts it: a weight without a gradient, or a constant in the sum that is the loss.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import autograd, graphs
from torchsan.checks.autograd import terms
from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.kinds import Cut, Marks
from torchsan.checks.autograd.reach import Reach
from torchsan.checks.autograd.untrained import Untrained
from torchsan.core import events, optimizers
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call

EVERY = 256
"""Signs are looked for at the powers of two, and then at each multiple of this."""
STEPS = 2
MOST_OPS = 200_000
MOST_INSPECTIONS = 8
FLAT = frozenset(("round", "floor", "ceil", "trunc", "sign", "sgn"))
"""Their gradient is 0 everywhere."""
_STOPS = ("detach", "data", "no_grad", "sample")
_COMPARES = ("sub", "mul", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")


class Join(NamedTuple):
    """An op that takes a cut value into a graph again."""

    node: int
    op: str
    cuts: Marks
    is_last: bool = False
    """No layer lies between it and the loss."""

    def is_target(self, cut: Cut) -> bool:
        """Whether it takes a stopped value as a target or a weight of the loss."""
        return self.is_last and cut.kind in _STOPS and self.op.startswith(_COMPARES)


def is_due(count: int) -> bool:
    return count & (count - 1) == 0 or count % EVERY == 0


def _passes_gradient(node: Any) -> bool:
    return graphs.kind_of(node).lower() not in FLAT


def _is_no_layer(node: Any) -> bool:
    return graphs.kind_of(node) not in graphs.LAYERS


class Inspection:
    def __init__(self, monitor: Monitor, cuts: Cuts) -> None:
        self._monitor = monitor
        self._cuts = cuts
        self._terms = terms.Terms(monitor, cuts)
        self._untrained: weakref.WeakKeyDictionary[Optimizer, Untrained] = (
            weakref.WeakKeyDictionary()
        )
        self._joins: list[Join] = []
        self._in_loss: list[Join] = []
        self._reached = 0
        self._passes = self._most_constants = self._inspections = 0
        self._updates_left = self._last_op = 0
        self._is_wanted = self._has_flat_op = False
        monitor.events.subscribe(events.BackwardStarts, self._backward_starts)
        monitor.events.subscribe(events.UpdateStarts, self._update_starts)
        monitor.events.subscribe(events.UpdateEnded, self._update_ended)

    def _backward_starts(self, event: events.BackwardStarts) -> None:
        if not event.into_grad:
            return
        self._passes += 1
        if self._cuts.reach is not None:
            self._follow(event.roots, self._cuts.reach)
        if self._passes == 1:
            nodes = graphs.behind(event.roots)
            self._has_flat_op = not all(map(_passes_gradient, nodes))
        # Several losses may take turns, so the first few are all looked at.
        if self._passes <= MOST_INSPECTIONS or is_due(self._passes) or is_due(self._passes - 1):
            constants = terms.count_constants(event.roots)
            self._is_wanted |= constants > self._most_constants
            self._most_constants = max(constants, self._most_constants)

    def _graph_op(self, call: Call, operands: list[Tensor]) -> None:
        cuts, name = self._cuts, call.info.name
        node = autograd.next_sequence_number() - 1
        self._joins += [Join(node, name, found) for each in operands if (found := cuts.of(each))]
        if name in FLAT and call.site is not None:
            self._joins.append(Join(node, name, (cuts.cut("flat", call.site, operands, name),)))
        self._terms.note(call, operands, node)
        if self._monitor.ops_seen > self._last_op:
            self._end()

    def _follow(self, roots: list[Tensor], reach: Reach) -> None:
        numbers = set()
        for node in graphs.behind(roots, _passes_gradient):
            numbers.add(autograd.sequence_number(node))
            if (leaf := graphs.leaf_of(node)) is not None:
                self._reached |= reach.bit(leaf)
        last = graphs.behind(roots, _is_no_layer)
        after_layers = set(map(autograd.sequence_number, last))
        joins = [
            j._replace(is_last=j.node in after_layers) for j in self._joins if j.node in numbers
        ]
        targets = [(j.node, cut.site) for j in joins for cut in j.cuts if j.is_target(cut)]
        self._in_loss += joins + [Join(-1, "", self._cuts.of(root)) for root in roots]
        self._joins = [join for join in self._joins if join.node not in numbers]
        trained = 0
        for optimizer in list(self._untrained):
            trained |= reach.weights(optimizers.parameters(optimizer))
        self._terms.judge(roots, numbers, trained, targets)

    def _update_starts(self, event: events.UpdateStarts) -> None:
        untrained = self._untrained.get(event.optimizer)
        if untrained is None:
            untrained = self._untrained[event.optimizer] = Untrained(self._monitor)
        untrained.updates += 1
        reach, due = self._cuts.reach, is_due(untrained.updates)
        if due or reach is not None:
            self._is_wanted |= untrained.find(event.optimizer, self._has_flat_op)
        if reach is not None:
            # The latest first: in a GAN, the same cut is meant in the other network's loss.
            joins = reversed(self._in_loss)
            cuts = [cut for join in joins for cut in join.cuts if not join.is_target(cut)]
            cuts = [cut for cut in cuts if cut.site.line not in self._terms.reported]
            untrained.blame(event.optimizer, cuts, self._reached, reach)
        if due:
            untrained.acquit_others()
        if untrained.suspects:
            untrained.acquit(event.optimizer, due)

    def _update_ended(self, event: events.UpdateEnded) -> None:
        cuts = self._cuts
        if self._is_wanted and self._inspections < MOST_INSPECTIONS:
            self._inspections += 1
            self._is_wanted, self._updates_left = False, STEPS * len(self._untrained)
            self._last_op = self._monitor.ops_seen + MOST_OPS
            cuts.reach, cuts.on_graph_op = cuts.reach or Reach(), self._graph_op
        if cuts.reach is not None and event.optimizer in self._untrained:
            idle = self._untrained[event.optimizer].idle_among(event.optimizer)
            cuts.trips.note_weights(idle, cuts.reach)
        if self._updates_left:
            self._updates_left -= 1
            self._monitor.events.notify(events.OpsWanted())
        elif cuts.reach is not None:
            self._end()

    def _end(self) -> None:
        self._cuts.end_inspection()
        self._terms.forget()
        self._joins, self._in_loss, self._reached, self._updates_left = [], [], 0, 0
