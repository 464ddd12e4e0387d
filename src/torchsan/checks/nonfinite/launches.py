"""Blames a NaN or Inf that a Triton kernel writes on its launch."""

import functools
import math

from torch import Tensor

from torchsan._compat.tensors import covers_storage
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence, Operand
from torchsan.checks.nonfinite.traces import Hop, Kind, Source, Trace, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.events import KernelLaunched
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import Slot
from torchsan.core.origins import UNKNOWN, Origin
from torchsan.core.ranges import FLOATS
from torchsan.findings.words import dtype_name


def install(monitor: Monitor, tracker: Tracker) -> None:
    monitor.events.subscribe(KernelLaunched, lambda event: _Launch(monitor, tracker, *event))


class _Launch:
    """Which arguments the kernel writes is not known: one that was finite before counts as a result."""

    def __init__(
        self, monitor: Monitor, tracker: Tracker, name: str, tensors: list[Tensor]
    ) -> None:
        self._tracker = tracker
        self._name = name
        self._hop = Hop(f"triton.{name}.launch", monitor.sites.here(), monitor.thread.phase(), "")
        self._step, self._batch = monitor.session.step, monitor.batches.now()
        self._slots: list[Slot] = []
        self._got_unseen = False
        log, origins = monitor.log, monitor.origins
        asked = []
        # Those from unseen code go first: if they hold the value, the kernel only passed it on.
        for tensor in sorted(tensors, key=lambda each: origins.makers(each) is not UNKNOWN):
            if log.capturing(tensor):
                return
            makers = origins.makers(tensor)
            if makers[0].is_allocation:
                origins.tag.set(tensor, (Origin(self._hop.site, self._hop.op),))
            if tensor.dtype in FLOATS:
                log.slots.set(tensor, slot := log.slots.get(tensor) or Slot())
                self._slots.append(slot)
                was_seen = makers is not UNKNOWN or self._hop.phase == "backward"
                seen = Operand("result", dtype_name(tensor.dtype), tuple(tensor.shape))
                waiting = slot, seen, was_seen, covers_storage(tensor)
                asked.append((tensor, functools.partial(self._judge, *waiting)))
        for tensor, judge in asked:
            log.ask(tensor, judge)

    def _judge(
        self, slot: Slot, seen: Operand, was_seen: bool, is_whole: bool, low: float, high: float
    ) -> None:
        if is_whole:
            slot.low, slot.high = low, high
        if math.isfinite(low) and math.isfinite(high):
            slot.fact = None if is_whole else slot.fact
            return
        self._got_unseen |= slot.fact is None and not was_seen
        if slot.fact is not None or self._got_unseen:
            return
        result = Operand(seen.name, seen.dtype, seen.shape, low, high)
        evidence = Evidence(self._name, self._hop.phase, (), result)
        hop = self._hop._replace(holds=evidence.produced)
        given = foremost(each.fact for each in self._slots)
        if given is not None and (given.is_unintended or hop.holds != NAN):
            trace = given.through(hop, computes=True)
        else:
            # A kernel may write -inf as a mask.
            kind: Kind = "presumed" if result.holds == {NEG_INF} else "produced"
            source = Source(hop, kind, self._step, evidence, self._fault(hop.holds))
            source.batch = self._batch
            trace = Trace(source, (hop,), computed=kind == "produced")
        self._tracker.adopt(slot, trace, math.prod(seen.shape or ()) == 1)

    def _fault(self, held: str) -> Fault:
        return Fault(
            "nonfinite-result",
            f"the Triton kernel `{self._name}` leaves {held} in its result",
            "look for a division by 0, or a `log`, `sqrt` or `exp` out of range, in the kernel, and "
            "check that its grid and masks cover every element; `TRITON_INTERPRET=1` lets you print "
            "inside it",
        )
