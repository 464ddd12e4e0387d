"""The op log: the ops since the last read, whose results' ranges wait on the device."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import covers_storage
from torchsan.core import ranges
from torchsan.core.batches import Batch, Batches
from torchsan.core.rules import Call, Output
from torchsan.core.session import Session
from torchsan.core.sites import Site, Sites
from torchsan.core.tags import Tag
from torchsan.core.threads import ThreadState
from torchsan.findings import Phase

MOST_WAITING = 20_000
LARGEST_KEPT = 1 << 16
MOST_KEPT = 1 << 24
"""Operands of up to `LARGEST_KEPT` bytes are kept until the read, up to so many bytes in all."""


@dataclass(eq=False)
class Slot:
    """What is known of the values in a storage. On an accelerator it is filled in at the read."""

    fact: Any = None
    """What a family has concluded from them."""
    low: float | None = None
    high: float | None = None


class Logged(NamedTuple):
    """A tensor as an op met it."""

    slot: Slot | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    kept: Tensor | weakref.ref[Tensor] | None


class Entry(NamedTuple):
    """One result of an op."""

    info: OpInfo
    bound: dict[str, Any]
    """The op's arguments by name, with a `Logged` for each tensor."""
    result: Logged
    site: Site
    phase: Phase
    step: int
    batch: Batch | None
    node: str | None
    """In a backward pass, the class of the node whose own op this is."""


Then = Callable[[float, float], None]


class OpLog:
    defer_on_cpu = False
    """Tests set this, to run the accelerator's path on a machine that has none."""

    def __init__(
        self,
        session: Session,
        thread: ThreadState,
        sites: Sites,
        batches: Batches,
        slots: Tag[Slot],
    ) -> None:
        self._session = session
        self._thread = thread
        self._sites = sites
        self._batches = batches
        self.slots = slots
        self.may_sync = False
        """Whether values on an accelerator are read at once too."""
        self.waiting: list[tuple[torch.device | tuple[float, float], Then]] = []
        self._buffers: dict[torch.device, ranges.Buffer] = {}
        self._kept = 0
        self._lock = threading.RLock()

    @property
    def is_idle(self) -> bool:
        """Whether a value on the CPU may be judged at once, with no turn to wait for."""
        return not (self.waiting or self.defer_on_cpu)

    def defers(self, tensor: Tensor) -> bool:
        return (not tensor.is_cpu or self.defer_on_cpu) and not self.may_sync

    def capturing(self, tensor: Tensor) -> bool:
        """While a CUDA graph is captured nothing runs, so there is nothing to check or to read."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._session.cannot_see("captured CUDA graphs")
            return True
        return False

    def ask(self, values: Tensor, then: Then) -> None:
        """Call `then` with the range that `values` have now: at once, or in turn at the next read."""
        if not ranges.is_measurable(values):
            return
        if not self.defers(values) and not self.waiting:
            then(*ranges.range_of(values))
            return
        with self._lock:
            if self.defers(values):
                device = values.device
                if device not in self._buffers:
                    self._buffers[device] = ranges.Buffer(device, MOST_WAITING)
                self._buffers[device].write(values)
                self.waiting.append((device, then))
            else:
                self.waiting.append((ranges.range_of(values), then))
            if len(self.waiting) >= MOST_WAITING:
                self.read()

    def record(
        self, call: Call, output: Output, then: Callable[[Entry, float, float], Any]
    ) -> None:
        """Give the output a slot. If its range is not finite, the slot's fact comes from `then`.

        `then` runs at the read. It also gets the fact of the part that the op has not written.
        """
        values = output.values
        entry = self.entry(call, output)
        rest = None if covers_storage(values) else self.slots.get(values)
        slot = Slot()
        self.slots.set(values, slot)
        entry = entry._replace(result=entry.result._replace(slot=slot))

        def fill(low: float, high: float) -> None:
            if rest is None:
                slot.low, slot.high = low, high
            else:
                slot.fact = rest.fact
            if not -math.inf < low <= high < math.inf:
                then(entry, low, high)

        self.ask(values, fill)

    def entry(self, call: Call, output: Output) -> Entry:
        """The running op. The operand that it has overwritten is `call.before`, if there is one."""
        values, sites = output.values, self._sites

        node = autograd.running_node() if autograd.in_backward() else None
        return Entry(
            call.info,
            {name: self._argument(argument, values) for name, argument in output.bound.items()},
            self._logged(values),
            sites.here(),
            self._thread.phase(),
            self._session.step,
            self._batches.now(),
            node.name() if node is not None and sites.live().is_autograds_own else None,
        )

    def _argument(self, argument: Any, overwritten: Tensor) -> Any:
        if isinstance(argument, list | tuple):
            return [self._argument(each, overwritten) for each in argument]
        if not isinstance(argument, Tensor):
            return argument
        seen = self._logged(argument)
        return seen._replace(kept=None) if dispatch.stored_values(argument) is overwritten else seen

    def _logged(self, tensor: Tensor) -> Logged:
        size = tensor.numel() * tensor.element_size()
        keeps = size <= LARGEST_KEPT and self._kept < MOST_KEPT and self.defers(tensor)
        self._kept += size * keeps
        shape = () if tensor.is_nested else tuple(tensor.shape)
        kept = tensor if keeps else weakref.ref(tensor)
        return Logged(self.slots.get(tensor), tensor.dtype, shape, kept)

    def recall(self, logged: Logged) -> Tensor | None:
        """The tensor, if it is still there and nothing has been written to it since."""
        tensor = logged.kept() if isinstance(logged.kept, weakref.ref) else logged.kept
        return tensor if tensor is not None and self.slots.get(tensor) is logged.slot else None

    def read(self) -> None:
        """Fetch all waiting ranges, with one sync for each device, and act on them in order."""
        if not self.waiting:
            return
        with self._lock:
            waiting, self.waiting, self._kept = self.waiting, [], 0
            fetched = {device: iter(buffer.take()) for device, buffer in self._buffers.items()}
            for source, then in waiting:
                then(*(source if isinstance(source, tuple) else next(fetched[source])))
