"""Follows NaN and Inf through collectives: what this rank sent, and what it only received."""

import functools
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch, distributed
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.checks.nonfinite.traces import Hop, Source, Trace, foremost
from torchsan.core.fault import Fault
from torchsan.core.ignoring import EVERY_CODE, ignoring
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import Slot
from torchsan.core.origins import UNKNOWN
from torchsan.core.ranges import FLOATS
from torchsan.core.rules import Call
from torchsan.core.sites import Site

MOST_SENT = 4096
NO_TRANSFER = frozenset(
    ["barrier", "monitored_barrier", "check_for_nan", "wait_tensor", "_wrap_tensor_autograd"]
)
ONLY_SEND = frozenset(["send", "isend"])
ONLY_RECEIVE = frozenset(["recv", "recv_any_source", "irecv"])

RECEIVED = Fault(
    "nonfinite-input",
    "the gradients came out of a collective non-finite, and no rank saw a nan or inf go in",
    "if each rank's gradients are finite, their sum overflowed: reduce them in float32. If a rank "
    "runs compiled code, or runs without torchsan, the value may have been produced there",
)


def is_local(trace: Trace) -> bool:
    return trace.is_unintended and trace.source.kind != "unseen"


class Collectives:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._sent: deque[Slot] = deque(maxlen=MOST_SENT)
        self._latest: OpInfo | None = None
        """The last collective since the last update."""
        monitor.rules.before(
            lambda info: info.op is torch.ops.aten.copy_.default, self._before_copy
        )
        monitor.rules.after(_transfers, self._after_collective)

    def sent(self) -> Iterable[Trace]:
        """The bad values that left this rank since the last update. Its own shard may be fine."""
        traces = filter(None, (slot.fact for slot in self._sent))
        return (trace for trace in traces if is_local(trace) and not trace.source.tested)

    def forget(self) -> None:
        self._sent.clear()
        self._latest = None

    def _after_collective(self, call: Call) -> None:
        with self._monitor.checking():
            self._crossed(call.info, call.bound, call.result)

    def _before_copy(self, call: Call) -> None:
        """Some collectives end with a copy from a buffer that was filled in a thread of gloo's."""
        monitor, (target, source, *_) = self._monitor, call.args
        if self._latest is not None and type(source) is Tensor:
            with monitor.checking():
                makers, arrival = monitor.origins.makers(source), monitor.log.slots.get(target)
                if isinstance(arrival, _Arrival) and makers is UNKNOWN:
                    self._arrives(source, arrival.info, arrival.own)
                elif (
                    makers[0].is_allocation
                    and monitor.thread.phase() == "backward"
                    and _says_nothing(monitor.log.slots.get(source))
                ):
                    self._arrives(source, self._latest, [])  # DDP's bucket, after a comm hook.

    def _crossed(self, info: OpInfo, bound: dict[str, Any], result: Any) -> None:
        monitor, self._latest = self._monitor, info
        inputs = {name: each for name, each in bound.items() if not name.startswith("out")}
        outputs = [each for name, each in bound.items() if name not in inputs]
        slots = map(monitor.log.slots.get, () if info.name in ONLY_RECEIVE else tensors_in(inputs))
        own = [slot for slot in slots if slot is not None and not isinstance(slot, _Arrival)]
        self._sent.extend(own)
        if info.name in ONLY_SEND:
            return
        # With neither an output nor a result, it works in place.
        for tensor in list(tensors_in([outputs, result])) or tensors_in(inputs):
            self._arrives(tensor, info, own)

    def _arrives(self, tensor: Tensor, info: OpInfo, own: list[Slot]) -> None:
        values = dispatch.stored_values(tensor)
        if values is not None and values.dtype in FLOATS:
            arrival = _Arrival(values, info, own, self._monitor)
            self._monitor.log.slots.set(values, arrival)


class _Arrival(Slot):
    """A collective returns before its values are there, so they are measured at their first use."""

    def __init__(self, values: Tensor, info: OpInfo, own: list[Slot], monitor: Monitor) -> None:
        self._storage = weakref.ref(values.untyped_storage())
        self._dtype = values.dtype
        self.info = info
        self.own = own
        self._phase = monitor.thread.phase()
        self._step = monitor.session.step

    @functools.cached_property
    def fact(self) -> Trace | None:
        if (storage := self._storage()) is None:
            return None
        result = measuring.measured("result", measuring.all_of(storage, self._dtype))
        if not result.holds:
            return None
        evidence = Evidence(self.info.name, self._phase, (), result)
        hop = Hop(self.info.label, _elsewhere(), self._phase, evidence.produced)
        # Outside the backward pass, another rank's Inf may well be a mask or a marker.
        is_unintended = NAN in result.holds or self._phase == "backward"
        source = Source(
            hop, "unseen" if is_unintended else "constant", self._step, evidence, RECEIVED
        )
        return foremost([*(slot.fact for slot in self.own), Trace(source, (hop,))])

    def __reduce__(self) -> tuple[Any, ...]:
        return ()


def _transfers(info: OpInfo) -> bool:
    return info.op.namespace in distributed.COLLECTIVES and info.name not in NO_TRANSFER


def _says_nothing(slot: Slot | None) -> bool:
    """Whether there is no slot, or only that of an earlier arrival that was found finite."""
    return slot is None or (isinstance(slot, _Arrival) and vars(slot).get("fact", ...) is None)


def was_received(trace: Trace) -> bool:
    return trace.source.fault is RECEIVED


@functools.cache
def _elsewhere() -> Site:
    """The site of a source on another rank. Every code is silenced there: that rank reports it."""
    with ignoring(EVERY_CODE):
        return Site(())
