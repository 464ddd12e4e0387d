"""The op rule that looks for NaN and Inf in every result."""

import cmath

from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import is_plain
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.writes import Writes
from torchsan.core.monitor import Monitor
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
SELECTS = frozenset(("clone", "relu", "threshold_backward", "select_backward", "slice_backward"))
"""Their result holds only zeros and elements of their first argument."""


class Scanner:
    def __init__(self, monitor: Monitor, tracker: Tracker, writes: Writes) -> None:
        self._monitor = monitor
        self._log = monitor.log
        self._tracker = tracker
        self._writes = writes
        monitor.rules.after(_may_write_any_value, self._scan)
        monitor.rules.after(SELECTS, self._scan_selection)

    def _scan_selection(self, call: Call) -> None:
        """What was finite in the argument, when that was made, needs no second scan."""
        if call.values is not None and is_plain(call.args[0]):
            tags = vars(call.args[0].untyped_storage())
            makers = tags.get(self._monitor.origins.tag.attribute, UNKNOWN)
            was_scanned = call.site is None or not (makers is UNKNOWN or makers[0].is_allocation)
            if was_scanned and self._log.slots.attribute not in tags:
                return
        self._scan(call)

    def _scan(self, call: Call) -> None:
        # Nearly every op ends here, so this path is written out.
        if call.results is not None and not (call.info.written and self._tracker.may_have_traces):
            for values in call.results:
                dtype = values.dtype
                if dtype not in FLOATS:
                    continue
                if dtype not in measuring.SUMMED or self._log.defers(values):
                    break
                total = values.sum().item()
                if not cmath.isfinite(total):
                    if total == -cmath.inf and self._tracker.repeats_mask(call):
                        return
                    break
            else:
                return
        for output in call.outputs():
            if output.values.dtype in FLOATS and self._can_scan(call.info, output):
                self._scan_output(call, output)

    def _can_scan(self, info: OpInfo, output: Output) -> bool:
        values = output.values
        if info.adopts_storage and self._monitor.origins.tag.get(values):
            return False  # A view of a storage that is known, here or from a worker.
        is_huge = info.is_arrival and values.numel() > LARGEST_ARRIVAL
        return not (is_huge or self._log.capturing(values))

    def _scan_output(self, call: Call, output: Output) -> None:
        monitor, values = self._monitor, output.values
        if self._log.defers(values) and not (call.info.is_arrival and values.is_cpu):
            self._tracker.follow_later(call, output)
        elif measuring.looks_finite(values):
            if output.in_place:
                self._tracker.overwritten(values)
            return
        else:
            with monitor.checking():
                self._tracker.follow_now(call, output)
        if output.in_place:
            with monitor.checking():
                self._writes.judge(output.tensor, call.before)


def _may_write_any_value(info: OpInfo) -> bool:
    is_finite = info.name in FINITE and not info.written
    return not (info.is_idle or info.is_allocation or is_finite or info.name in SELECTS)
