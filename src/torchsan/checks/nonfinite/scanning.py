"""The op rule that looks for NaN and Inf in every result."""

import cmath

from torchsan._compat.ops import OpInfo
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.writes import Writes
from torchsan.core.monitor import Monitor
from torchsan.core.ranges import FLOATS
from torchsan.core.rules import Call, Output

LARGEST_ARRIVAL = 1 << 28
"""A larger array may be a memory-mapped file, which a scan would read whole."""


class Scanner:
    def __init__(self, monitor: Monitor, tracker: Tracker, writes: Writes) -> None:
        self._monitor = monitor
        self._log = monitor.log
        self._tracker = tracker
        self._writes = writes
        monitor.rules.after(_writes_values, self._scan)

    def _scan(self, call: Call) -> None:
        values = call.values
        # Nearly every op ends here, so this path is written out.
        if values is not None and (
            values.dtype not in FLOATS
            or (
                values.dtype in measuring.SUMMED
                and not self._log.defers(values)
                and cmath.isfinite(values.sum().item())
            )
        ):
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


def _writes_values(info: OpInfo) -> bool:
    return not (info.is_idle or info.is_allocation)
