"""The op rule that looks for NaN and Inf in every result."""

import cmath
from typing import Any

from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import CASTS, OpInfo
from torchsan._compat.tensors import is_plain
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.writes import Writes
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import OpLog
from torchsan.core.origins import UNKNOWN
from torchsan.core.ranges import FLOATS
from torchsan.core.rules import Call, Output

LARGEST_ARRIVAL = 1 << 28
"""A larger array may be a memory-mapped file, which a scan would read whole."""
FINITE = frozenset(
    (
        *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "eye"),
        *("rand", "rand_like", "randn", "randn_like"),
    )
)
SELECTS = frozenset(("clone", "select_backward", "slice_backward"))
"""Their result holds only zeros and elements of their first argument."""


class Scanner:
    def __init__(self, monitor: Monitor, tracker: Tracker, writes: Writes) -> None:
        self._monitor = monitor
        self._log = monitor.log
        self._tracker = tracker
        self._writes = writes
        monitor.rules.after(_may_write_any_value, self._scan)
        monitor.rules.after(SELECTS, self._scan_selection)
        monitor.rules.after(_is_finite, self._record_finite)

    def _record_finite(self, call: Call) -> None:
        """The log needs it all the same: it may be an operand of a culprit."""
        if call.values is not None and self._log.defers(call.values):
            self._log.record(call, (call.values,))

    def _scan_selection(self, call: Call) -> None:
        """What was finite in the argument, when that was made, needs no second scan."""
        if call.values is not None and not self._log.defers(call.values) and is_plain(call.args[0]):
            tags = vars(call.args[0].untyped_storage())
            makers = tags.get(self._monitor.origins.tag.attribute, UNKNOWN)
            was_scanned = call.site is None or not (makers is UNKNOWN or makers[0].is_allocation)
            if was_scanned and self._log.slots.attribute not in tags:
                return
        self._scan(call)

    def _scan(self, call: Call) -> None:
        # Nearly every op ends here, so this path is written out.
        results, info = call.results, call.info
        if info.is_arrival and results and not _is_small_array(results[0], self._log):
            results = None
        if results and self._log.defers(results[0]):
            self._log.record(call, results)
            if info.written and results[0].dtype in FLOATS:
                self._writes.judge(results[0], None)
            return
        if info.name in CASTS and (source := self._source_in_flight(call)) is not None:
            for output in call.outputs():
                self._log.record_output(call, output, measured=source)
            return
        if results is not None and not (info.written and self._tracker.may_have_traces):
            for values in results:
                dtype = values.dtype
                if dtype not in FLOATS:
                    continue
                if dtype not in measuring.SUMMED:
                    break
                total = dispatch.item(values.sum() if values.dim() else values)
                if not cmath.isfinite(total):
                    if total == -cmath.inf and self._tracker.repeats_mask(call):
                        return
                    break
            else:
                return
        for output in call.outputs():
            if output.values.dtype in FLOATS and self._can_scan(call.info, output):
                self._scan_output(call, output)

    def _source_in_flight(self, call: Call) -> Tensor | None:
        """The source of a copy to the host that has not arrived when the op returns."""
        bound = call.bound
        source: Any = bound.get("src", bound.get("self"))
        if not (bound.get("non_blocking") and is_plain(source) and is_plain(call.result)):
            return None
        is_in_flight = call.result.is_cpu and not source.is_cpu
        return source if is_in_flight and call.result.dtype in FLOATS else None

    def _can_scan(self, info: OpInfo, output: Output) -> bool:
        values = output.values
        if info.adopts_storage and self._monitor.origins.tag.get(values):
            return False  # A view of a storage that is known, here or from a worker.
        is_huge = info.is_arrival and values.numel() > LARGEST_ARRIVAL
        return not (is_huge or self._log.capturing(values))

    def _scan_output(self, call: Call, output: Output) -> None:
        monitor, values = self._monitor, output.values
        if self._log.defers(values) and not (call.info.is_arrival and values.is_cpu):
            self._log.record_output(call, output)
        elif measuring.looks_finite(values):
            if output.in_place:
                self._tracker.overwritten(values)
            return
        else:
            with monitor.checking():
                self._tracker.follow_now(call, output)
        if output.in_place:
            self._writes.judge(output.tensor, call.before)


def _is_small_array(values: Tensor, log: OpLog) -> bool:
    return values.numel() <= LARGEST_ARRIVAL and not log.defers(values)


def _is_finite(info: OpInfo) -> bool:
    return info.name in FINITE and not info.written


def _may_write_any_value(info: OpInfo) -> bool:
    return not (info.is_idle or info.is_allocation or _is_finite(info) or info.name in SELECTS)
