"""The latest op calls with their operands, for faults that come to light only later."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch, graphs
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.core.events import BackwardStarts
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Kernel
from torchsan.core.sites import Site
from torchsan.findings import Place
from torchsan.repro.case import mapped, size_of

MOST_CALLS = 8192
MOST_STEPS = 5
MOST_BYTES = 256 << 20


@dataclass(eq=False)
class Seen:
    info: OpInfo
    bound: dict[str, Any]
    """Shares the program's storages, but for what the op was about to overwrite."""
    sources: dict[int, str]
    """The arguments' names, by the address of their storage."""
    site: Site
    target: int
    """The `id` of its first argument, which tells apart the ops of one foreach call."""
    node: int | None
    """The sequence number of its autograd node."""
    size: int
    result: int | None = None
    """The address of its result's storage."""
    gradients: list[Tensor | None] | None = None
    """What the node is being given, while it runs."""


class Recent:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._calls: deque[Seen] = deque()
        self._size = 0
        self._lock = threading.Lock()
        self._node_hooks: list[Any] = []
        self._running: Seen | None = None

    def newest_first(self) -> list[Seen]:
        with self._lock:
            return list(reversed(self._calls))

    def at(self, location: Place | None) -> Iterator[Seen]:
        """The calls that one expression of the user's has made, newest first."""
        yield from (seen for seen in self.newest_first() if seen.site.location == location)

    def forward_of_running_node(self) -> Seen | None:
        node = autograd.running_node()
        return node and self._by_node().get(autograd.sequence_number(node))

    def around_op(self, info: OpInfo, kernel: Kernel) -> Kernel:
        def noting(*args: Any, **kwargs: Any) -> Any:
            differentiable, calls = torch.is_grad_enabled(), []
            if differentiable or not autograd.in_backward():
                with self._monitor.checking():
                    each_call = info.single_calls(info.bind(args, kwargs))
                    calls = [self._note(info, bound, differentiable) for bound in each_call]
            result = kernel(*args, **kwargs)
            with self._monitor.session.contained():
                outputs = tensors_in(args[:1] if info.written and result is None else result)
                for seen, output in zip(calls, outputs, strict=False):
                    if seen is not None:
                        seen.result = _address(output)
            return result

        return noting

    def _note(self, info: OpInfo, bound: dict[str, Any], differentiable: bool) -> Seen | None:
        tensors = list(tensors_in(bound))
        if not all(map(is_readable, tensors)) or any(map(self._monitor.log.capturing, tensors)):
            return None
        written = list(tensors_in([bound.get(name) for name in info.written]))
        # A parameter stays alive in any case.
        held = [each for each in tensors if not isinstance(each, torch.nn.Parameter)]
        size = sum(map(size_of, held + written))
        if size > MOST_BYTES // 2:
            return None

        def alias(tensor: Tensor) -> Tensor:
            kept = tensor.detach()
            if any(tensor is each for each in written):
                kept = kept.clone()
            return kept.requires_grad_() if tensor.requires_grad and differentiable else kept

        has_node = differentiable and any(each.requires_grad for each in tensors)
        node = autograd.next_sequence_number() - 1 if has_node else None
        site, aliases = self._monitor.sites.live(), mapped(bound, Tensor, alias)
        plain = {name: value for name, value in bound.items() if isinstance(value, Tensor)}
        sources = {address: name for name, value in plain.items() if (address := _address(value))}
        seen = Seen(info, aliases, sources, site, target_of(bound), node, size)
        with self._lock:
            self._calls.append(seen)
            self._size += size
            while self._size > MOST_BYTES or len(self._calls) > MOST_CALLS:
                self._size -= self._calls.popleft().size
        return seen

    def way(self, first: Callable[[Seen], bool], last: Seen) -> list[tuple[Seen, str]] | None:
        """The calls that lead to `last` from one that `first` accepts, the latest first.

        Each comes with the argument by which the next call took its result.
        """
        older = dropwhile(lambda seen: seen is not last, self.newest_first())
        ways: list[tuple[Seen, list[tuple[Seen, str]]]] = [(last, [])]
        for seen in islice(older, 1, None):
            for taker, way in list(ways):
                if len(way) < MOST_STEPS and (name := taker.sources.get(seen.result or 0)):
                    if first(seen):
                        return [*way, (seen, name)]
                    ways.append((seen, [*way, (seen, name)]))
                    break
        return None

    def _by_node(self) -> dict[int, Seen]:
        """The oldest call wins: an op that has no derivative makes no node of its own."""
        return {seen.node: seen for seen in self.newest_first() if seen.node is not None}

    def before_backward(self, event: BackwardStarts) -> None:
        """Have each node tell what it is given, as 0 * inf needs the 0 to come out the same."""
        self._unhook()
        calls = self._by_node()
        for node in graphs.behind(event.roots):
            if seen := calls.get(autograd.sequence_number(node)):
                self._node_hooks.append(node.register_prehook(self._told(seen)))

    def _told(self, seen: Seen) -> Any:
        def note(gradients: tuple[Tensor | None, ...]) -> None:
            if self._running is not None:
                self._running.gradients = None
            seen.gradients, self._running = list(gradients), seen

        return note

    def _unhook(self) -> None:
        while self._node_hooks:
            self._node_hooks.pop().remove()

    def clear(self) -> None:
        self._unhook()
        with self._lock:
            self._calls.clear()
            self._size, self._running = 0, None


def is_readable(tensor: Tensor) -> bool:
    return (
        not tensor.is_nested
        and dispatch.local_shard(tensor) is tensor
        and dispatch.stored_values(tensor) is not None
    )


def _address(tensor: Tensor) -> int | None:
    is_plain = tensor.layout is torch.strided and is_readable(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else None


def target_of(bound: dict[str, Any]) -> int:
    return id(next(tensors_in(bound), None))
