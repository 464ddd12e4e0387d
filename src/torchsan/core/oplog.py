"""The op log: the ops since the last read, whose results' ranges wait on the device."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, devices, dispatch
from torchsan._compat.tensors import covers_storage
from torchsan.core import ranges, recompute
from torchsan.core.batches import Batches
from torchsan.core.ignoring import ignored_codes
from torchsan.core.records import Entry, Logged, entry_of
from torchsan.core.records import Slot as Slot
from torchsan.core.rules import Call, Output
from torchsan.core.session import Session
from torchsan.core.sites import Sites
from torchsan.core.tags import Tag
from torchsan.core.threads import Checking, ThreadState

MOST_WAITING = 20_000
LARGEST_KEPT = 1 << 16
MOST_KEPT = 1 << 24
"""Storages of up to `LARGEST_KEPT` bytes are kept until the read, up to so many bytes in all."""
MOST_HELD = 4
GRAPHS = "captured CUDA graphs"

Then = Callable[[float, float], None]


class OpLog:
    defer_on_cpu = False
    """Runs the accelerator's path on CPU tensors, to time it where kernels cost next to nothing."""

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
        self.on_nonfinite: Callable[[Entry, float, float], object] = lambda *_: None
        """Called at the read, for each recorded result whose range is not finite."""
        self.waiting: list[tuple[ranges.Buffer | tuple[float, float], Then | Slot]] = []
        self._buffers: dict[torch.device, ranges.Buffer] = {}
        self._kept = 0
        self._lock = threading.RLock()
        self._held: deque[object] = deque(maxlen=MOST_HELD)
        self._of_parents: list[object] = []

    @property
    def is_idle(self) -> bool:
        """Whether a value on the CPU may be judged at once, with no turn to wait for."""
        return not (self.waiting or self.defer_on_cpu)

    def defers(self, tensor: Tensor) -> bool:
        return (not tensor.is_cpu or self.defer_on_cpu) and not self.may_sync

    def capturing(self, tensor: Tensor) -> bool:
        """While a CUDA graph is recorded nothing may be read, and no memory may be kept."""
        return not (tensor.is_cpu or tensor.is_meta) and self.captures(tensor.device)

    def captures(self, device: torch.device) -> bool:
        if device.index is None and device.type != "cpu":
            device = torch.device(device.type, torch.accelerator.current_device_index())
        return self._records(self._buffer(device))

    def _records(self, buffer: ranges.Buffer) -> bool:
        if buffer.stream_number() and devices.records_graph(buffer.device):
            self._session.cannot_see(GRAPHS)
            return True
        return False

    def _buffer(self, device: torch.device) -> ranges.Buffer:
        known = self._buffers.get(device)
        return known or self._buffers.setdefault(device, ranges.Buffer(device, 2 * MOST_WAITING))

    def ask(self, values: Tensor, then: Then) -> None:
        """Call `then` with the range that `values` have now: at once, or in turn at the next read."""
        if not ranges.is_measurable(values):
            return
        if self.defers(values):
            buffer = self._buffer(values.device)
            if not self._records(buffer):
                with self._lock:
                    buffer.write(values, buffer.stream_number())
                    self.waiting.append((buffer, then))
        elif self.waiting:
            with self._lock:
                self.waiting.append((ranges.range_of(values), then))
        else:
            then(*ranges.range_of(values))
        if len(self.waiting) >= MOST_WAITING:
            self.read()

    def in_turn(self, then: Callable[[], None]) -> None:
        """Call `then` once all that is waiting now has been read."""
        with self._lock:
            if self.waiting:
                self.waiting.append(((0, 0), lambda *_: then()))
                return
        then()

    def hold(self, thing: object) -> None:
        """Keep `thing` alive until the next read, or until a few others have been given."""
        if not any(each is thing for each in list(self._held)):
            self._held.append(thing)

    def record(self, call: Call, results: Sequence[Tensor]) -> None:
        """Give each float result a slot, which is filled in at the read. They are plain tensors."""
        arguments = None
        for values in results:
            if values.dtype not in ranges.FLOATS:
                continue
            if arguments is None:
                names, arguments = call.info.parameters, self._described(call.args)
                if call.kwargs:
                    names = (*names[: len(arguments)], *call.kwargs)
                    arguments += self._described(call.kwargs.values())
                context = self._context(call)
            number = 0 if values is call.result else _position(values, call.result)
            self._record(call, names, arguments, values, values, number, context)

    def record_output(self, call: Call, output: Output, measured: Tensor | None = None) -> None:
        """The same for any output. `measured` stands in for one whose values have yet to arrive."""
        values, names = output.values, tuple(output.bound)
        arguments = self._described(output.bound.values())
        number = 0 if values is call.result or (not output.in_place and output.is_first) else None
        number = number if output.tensor is values else None
        measured = values if measured is None else measured
        self._record(call, names, arguments, values, measured, number, self._context(call))

    def _record(
        self,
        call: Call,
        names: Sequence[str],
        arguments: list[Any],
        values: Tensor,
        measured: Tensor,
        number: int | None,
        context: Any,
    ) -> None:
        device = measured.device
        buffer = self._buffers.get(device) or self._buffer(device)
        stream = buffer.stream_number()
        if (stream and self._records(buffer)) or not values.numel():
            return
        slot, storage, name = Slot(), values.untyped_storage(), self.slots.attribute
        # The part that the op has not written keeps its fact.
        is_part = call.info.written and not covers_storage(values)
        rest = (getattr(storage, name, None) or Slot()) if is_part else None
        setattr(storage, name, slot)
        kept, size = storage, storage.nbytes()
        if size > LARGEST_KEPT or self._kept > MOST_KEPT:
            kept = weakref.ref(storage)  # type: ignore[assignment]
        else:
            self._kept += size
        offset = values.storage_offset()
        result = slot, values.dtype, values.shape, Tensor, kept, values.stride(), offset
        slot.record = call.info, names, arguments, result, number, rest, context
        with self._lock:
            buffer.write(measured, stream)
            self.waiting.append((buffer, slot))
        if len(self.waiting) >= MOST_WAITING:
            self.read()

    def _described(self, arguments: Iterable[Any]) -> list[Any]:
        """Each tensor becomes a plain tuple with the fields of a `Logged`."""
        described = []
        for each in arguments:
            kind = type(each)
            if kind in dispatch.PLAIN_CLASSES:
                try:
                    storage = kept = each.untyped_storage()
                    slot = getattr(storage, self.slots.attribute, None)
                    made = slot.record[3] if slot is not None and slot.record else None
                    if made is not None:
                        kept = made[4]
                    elif (size := storage.nbytes()) > LARGEST_KEPT or self._kept > MOST_KEPT:
                        kept = weakref.ref(storage)
                    else:
                        self._kept += size
                    offset = each.storage_offset()
                    each = slot, each.dtype, each.shape, kind, kept, each.stride(), offset
                    if each == made:
                        each = made  # Fewer objects live until the read.
                except RuntimeError:  # It is sparse or nested.
                    each = tuple(self._logged(each, None))
            elif kind is list or kind is tuple:
                each = self._described(each)
            elif kind is not int and kind is not float and isinstance(each, Tensor):
                each = tuple(self._logged(each, None))
            described.append(each)
        return described

    def _context(self, call: Call) -> tuple[Any, ...]:
        """The last fields of an `Entry`."""
        step, batch = self._session.step, self._batches.now()
        if autograd.graph_task_id() == -1:
            phase = "optimizer" if self._thread.in_optimizer else "forward"
            return call.site or self._sites.live(), phase, step, batch, None
        site, node = self._sites.in_backward()
        return site, "backward", step, batch, node and node.name()

    def entry(self, call: Call, output: Output) -> Entry:
        """The running op. The operand that it has overwritten is `call.before`, if there is one."""
        values = output.values
        bound = {name: self._argument(each, values) for name, each in output.bound.items()}
        return Entry(call.info, bound, self._logged(values, values), *self._context(call))

    def _argument(self, argument: Any, overwritten: Tensor) -> Any:
        if isinstance(argument, list | tuple):
            return [self._argument(each, overwritten) for each in argument]
        if not isinstance(argument, Tensor):
            return argument
        is_lost = dispatch.stored_values(argument) is overwritten
        return self._logged(argument, None if is_lost else argument)

    def _logged(self, tensor: Tensor, kept: Tensor | None) -> Logged:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Logged(self.slots.get(tensor), tensor.dtype, shape, type(tensor), kept)

    def recall(self, logged: Logged) -> Tensor | None:
        """The tensor, if it is still there and no op has written to it since."""
        if isinstance(logged.kept, Tensor):
            return logged.kept
        storage = recompute.kept_storage(logged, self.slots)
        return None if storage is None else logged.on(storage)

    def read(self) -> None:
        """Fetch all waiting ranges, with one sync for each device, and act on them in order."""
        if not self.waiting or any(map(self._records, list(self._buffers.values()))):
            return
        with self._lock, Checking(self._thread):
            waiting, self.waiting, self._kept = self.waiting, [], 0
            fetched = {buffer: iter(buffer.take()) for buffer in list(self._buffers.values())}
            # Each site knows what was ignored when its op ran. What is ignored now does not count.
            token = ignored_codes.set(frozenset())
            try:
                for source, then in waiting:
                    low, high = source if isinstance(source, tuple) else next(fetched[source])
                    if isinstance(then, Slot):
                        self._fill(then, low, high)
                    else:
                        then(low, high)
            finally:
                ignored_codes.reset(token)
                self._held.clear()
                for _, then in waiting:
                    if isinstance(then, Slot):
                        then.record = None

    def _fill(self, slot: Slot, low: float, high: float) -> None:
        assert slot.record is not None
        if (rest := slot.record[5]) is None:
            slot.low, slot.high = low, high
        else:
            slot.fact = rest.fact
        if not -math.inf < low <= high < math.inf:
            self.on_nonfinite(entry_of(slot.record), low, high)

    def forget(self) -> None:
        """A forked process must not touch its parent's device, not even to free memory there."""
        self._of_parents += [self.waiting, self._buffers]
        self.waiting, self._buffers, self._kept = [], {}, 0
        self._lock = threading.RLock()


def _position(values: Tensor, results: Sequence[Any]) -> int:
    tensors = (each for each in results if each is not None)
    return next(number for number, each in enumerate(tensors) if each is values)
