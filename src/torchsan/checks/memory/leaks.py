"""Compares each census with those before it. Growth alone is no leak: a buffer or a cache grows too."""

import math
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from torchsan._compat import autograd, graphs
from torchsan.checks.memory import census, messages
from torchsan.checks.memory.census import Holder
from torchsan.checks.memory.growth import Growth, Moment
from torchsan.checks.memory.usage import Block, Usage, distinct
from torchsan.core import events, optimizers
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site

LEAST_BYTES = 12 << 20
LEAST_CENSUSES = 3
LEAST_UPDATES = 4
"""A graph that outlives so many updates is not waiting for its backward pass."""
MOST_PASSES = 64
"""The same, in backward passes, for a loop that updates its weights by hand."""
MOST_BYTES = 256 << 20
"""Once a graph has grown by so much, eval mode or the updates of any optimizer end the wait."""
SAMPLED_NODES = 256

Key = tuple[str, str, str]


class Grown(NamedTuple):
    """A holder that has more than at the last census."""

    key: Key
    growth: Growth
    holder: Holder
    blocks: list[Block]
    numbers: set[int]
    leaves: set[int]


@dataclass
class _Waiting:
    """A graph that may yet get its backward pass, as the steps of an episode or a sequence do."""

    found: Draft
    growth: Growth
    nodes: list[int]
    """A sample of the graph's."""
    leaves: set[int]
    passes: int = 0

    def draft(self) -> Draft:
        return self.found


class Leaks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._growths: dict[Key, Growth] = {}
        self._reported: set[Key] = set()
        self._reported_nodes: set[int] = set()
        self._waiting: dict[Key, _Waiting] = {}
        self._awaited: int | None = None
        """The turn by which the ops that were asked for have been seen."""
        self._asked: set[Key] = set()
        self._seen_from = 0 if monitor.settings.level == "full" else math.inf
        """The nodes from this number on were made while every op was seen."""
        monitor.events.subscribe(events.BackwardStarts, self._backward_starts)
        monitor.events.subscribe(events.UpdateEnded, self._update_ended)

    def awaits_census(self, turn: int) -> bool:
        return self._awaited is not None and turn >= self._awaited

    def take_census(self, frame: FrameType, now: Moment) -> None:
        frames = [each for each, _ in traceback.walk_stack(frame)]
        usage = Usage(census.holders(reversed(frames)))
        self._awaited = None
        for grown in self.compare(usage, now):
            growth = grown.growth
            is_leak = growth.censuses >= LEAST_CENSUSES and growth.gain >= LEAST_BYTES
            if is_leak and growth.kind != "tensors" and grown.key not in self._reported:
                others = {w.growth.node for key, w in self._waiting.items() if key != grown.key}
                if grown.numbers.isdisjoint(self._reported_nodes | others):
                    self._found(grown, usage)
        if self._awaited is None and self._monitor.settings.level == "watch":
            self._seen_from = math.inf

    def compare(self, usage: Usage, now: Moment) -> list[Grown]:
        """The largest gain first."""
        before, self._growths, grown = self._growths, {}, []
        for holder in usage.holders:
            measures = [
                ("tensors", list(distinct(holder.tensors)), None),
                ("view", usage.pinned(holder), None),
            ]
            nodes = [
                autograd.sequence_number(n)
                for n in map(autograd.node_behind, holder.tensors)
                if n is not None
            ]
            graph = usage.graph(holder.tensors) if nodes else None
            for kind, blocks, of_graph in [
                *measures,
                ("graph", graph.blocks if graph else [], graph),
            ]:
                if not (size := of_graph.size if of_graph else sum(block.size for block in blocks)):
                    continue
                key, node = (holder.name, holder.function, kind), max(nodes) if of_graph else None
                earlier, numbers = before.get(key), of_graph.numbers if of_graph else set()
                leaves = of_graph.leaves if of_graph else set()
                # A loss also reaches a graph that grows, but its own earlier value is gone.
                if earlier and size > earlier.size and (node is None or earlier.node in numbers):
                    growth = earlier.continued(size, now, node)
                    grown.append(Grown(key, growth, holder, blocks, numbers, leaves))
                elif earlier and size == earlier.size and now.turn - earlier.last.turn <= 1:
                    growth = earlier  # Memory has run out before the turn could add to it.
                    grown += [Grown(key, growth, holder, blocks, numbers, leaves)] * (
                        growth.gain > 0
                    )
                else:
                    growth = Growth(kind, size, now, size, now, node)
                self._growths[key] = growth
        return sorted(grown, key=lambda each: each.growth.gain, reverse=True)

    def draft(self, grown: Grown, usage: Usage, here: Site) -> Draft:
        newest = grown.blocks[-1].tensor if grown.growth.node is None else _newest(grown.holder)
        site = self._maker(newest, by_node=grown.growth.node is not None)
        largest = self._largest_maker(grown.blocks) if grown.growth.node is not None else None
        fault = messages.leak(grown.growth, grown.holder, grown.blocks, usage, site)
        draft = Draft(fault, site or here, phase="forward", step=grown.growth.last.step)
        return draft.with_origin("most of the memory was allocated at", largest)

    def _maker(self, tensor: Tensor, by_node: bool) -> Site | None:
        node = autograd.node_behind(tensor) if by_node else None
        is_seen = node and autograd.sequence_number(node) >= self._seen_from
        if is_seen and (site := self._monitor.sites.of_node(node)):
            return site
        return self._monitor.origins.site_of(tensor)

    def _largest_maker(self, blocks: Iterable[Block]) -> Site | None:
        sizes: Counter[Site] = Counter()
        for block in blocks:
            if origin := self._monitor.origins.of(block.tensor):
                sizes[origin.site] += block.size
        return sizes.most_common(1)[0][0] if sizes else None

    def _found(self, grown: Grown, usage: Usage) -> None:
        monitor, growth, key = self._monitor, grown.growth, grown.key
        here = monitor.sites.live()
        draft = self.draft(grown, usage, here)
        sample = sorted(grown.numbers)[:: len(grown.numbers) // SAMPLED_NODES | 1]
        waiting = self._waiting[key] = _Waiting(draft, growth, sample, grown.leaves)
        monitor.reporter.hold((Leaks, key), waiting, "end")
        if not draft.fault.label and key not in self._asked and not monitor.sees_ops:
            # The line is inside a model that `watch` does not see into.
            self._asked.add(key)
            self._awaited, self._seen_from = growth.last.turn + 3, autograd.next_sequence_number()
            monitor.events.notify(events.OpsWanted())
            monitor.look()
            return
        models = draft.site.modules[-1:] or monitor.sites.models()
        in_evaluation = models and not any(model.training for model in models)
        is_large = growth.gain >= MOST_BYTES
        if growth.kind == "view" or (is_large and (in_evaluation or _outlives_updates(growth))):
            self._report(key)

    def _report(self, key: Key) -> None:
        waiting = self._waiting.pop(key)
        self._reported.add(key)
        if waiting.growth.node is not None:
            self._reported_nodes.add(waiting.growth.node)
        self._monitor.reporter.dismiss((Leaks, key))
        self._monitor.reporter.send(waiting.found)

    def forget_waiting(self) -> None:
        for key in self._waiting:
            self._monitor.reporter.dismiss((Leaks, key))
        self._waiting.clear()

    def _backward_starts(self, event: events.BackwardStarts) -> None:
        if not self._waiting:
            return
        numbers = None
        for key, waiting in list(self._waiting.items()):
            growth = waiting.growth
            # With `retain_graph` in each turn, the graph is gone through, and grows all the same.
            if event.keeps_graph and growth.last.passes > growth.first.passes:
                continue
            nodes = graphs.behind(event.roots)
            numbers = numbers or set(map(autograd.sequence_number, nodes))
            waiting.passes += 1
            # The holder may keep a side result of the graph that the pass goes through.
            if 4 * len(numbers.intersection(waiting.nodes)) > len(waiting.nodes):
                del self._waiting[key]
                self._growths.pop(key, None)
                self._monitor.reporter.dismiss((Leaks, key))
            elif waiting.passes >= MOST_PASSES and self._monitor.session.step == growth.first.step:
                self._report(key)

    def _update_ended(self, event: events.UpdateEnded) -> None:
        if self._awaited is not None:
            self._monitor.events.notify(events.OpsWanted())
            return
        for key, waiting in list(self._waiting.items()):
            growth = waiting.growth
            is_old = self._monitor.session.step - growth.last.step >= LEAST_UPDATES
            # A critic may learn at each step, while its actor's graph waits for the episode's end.
            updated = map(id, optimizers.parameters(event.optimizer))
            if (is_old or _outlives_updates(growth)) and not waiting.leaves.isdisjoint(updated):
                self._report(key)


def _outlives_updates(growth: Growth) -> bool:
    return growth.last.step - growth.first.step >= LEAST_UPDATES


def _newest(holder: Holder) -> Tensor:
    with_graph = (tensor for tensor in holder.tensors if autograd.node_behind(tensor) is not None)
    return max(
        with_graph, key=lambda tensor: autograd.sequence_number(autograd.node_behind(tensor))
    )
