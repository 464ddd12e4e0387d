"""Small results that stay on the accelerator until they can all be read with one sync."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchsan._compat import dispatch

if TYPE_CHECKING:
    from torchsan.core.session import Session

MOST_WAITING = 20_000

Then = Callable[[list[float]], None]


class OpLog:
    defer_on_cpu = False
    """Tests set this, to run the accelerator's path on a machine that has none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.waiting: list[tuple[list[Tensor], Then]] = []
        self._streams: set[Any] = set()
        self._lock = threading.RLock()

    @property
    def is_idle(self) -> bool:
        """Whether a value on the CPU may be read at once, with no turn to wait for."""
        return not (self.waiting or self.defer_on_cpu)

    def defers(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu or self.defer_on_cpu

    def capturing(self, tensor: Tensor) -> bool:
        """While a CUDA graph is captured nothing runs, so there is nothing to check or to read."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._session.cannot_see("captured CUDA graphs")
            return True
        return False

    def later(self, values: list[Tensor], then: Then) -> None:
        """Call `then` with the numbers of these one-element tensors, in turn, at the next read."""
        if values and not values[0].is_cpu:
            self._streams.add(torch.accelerator.current_stream(values[0].device))
        self.waiting.append((values, then))
        if len(self.waiting) >= MOST_WAITING:
            self.read()

    def soon(self, values: list[Tensor], then: Then) -> None:
        """As `later`, but at once where that costs no sync."""
        if not self.is_idle or not all(value.is_cpu for value in values):
            self.later(values, then)
        else:
            then(list(map(dispatch.item, values)))

    def read(self) -> None:
        """Fetch all waiting values, with one sync for each device, and act on them in order."""
        if not self.waiting:
            return
        with self._lock:
            waiting, self.waiting = self.waiting, []
            streams, self._streams = self._streams, set()
            for stream in streams:
                torch.accelerator.current_stream(stream.device).wait_stream(stream)
            numbers = iter(_fetch([value for values, _ in waiting for value in values]))
            for values, then in waiting:
                then([next(numbers) for _ in values])


def _fetch(values: list[Tensor]) -> list[float]:
    groups: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for position, value in enumerate(values):
        groups[value.device][value.dtype].append(position)
    numbers = [0.0] * len(values)
    for device, by_dtype in groups.items():
        wide = torch.float32 if device.type == "mps" else torch.float64
        stacks = [
            torch.stack([values[n].reshape(()) for n in group]) for group in by_dtype.values()
        ]
        fetched = torch.cat([stack.to(wide) for stack in stacks]).tolist()
        for position, value in zip(
            (n for group in by_dtype.values() for n in group), fetched, strict=True
        ):
            numbers[position] = value
    return numbers
