"""Decides which ops on an accelerator are looked at as on the CPU, which takes syncs.

That is each line's first call, or its first few in the first step. Later calls leave a range in the
op log, and if that shows a lost integer, the line's next call is looked at.
"""

from collections import Counter

import torch
from torch import Tensor

from torchsan._compat.ops import CASTS
from torchsan.checks.precision import dtypes
from torchsan.checks.precision.rounded import LARGE_INTEGERS, NARROW
from torchsan.checks.precision.runs import Run, cast_dtypes, cast_source
from torchsan.core.monitor import Monitor

FIRST_LOOKS, MOST_LOOKS = 8, 16
LARGEST_FLOATS, LARGEST_INTEGERS = 1 << 20, 1 << 25
"""In elements. A look takes memory for wider copies of the operands."""
OPENING_OPS = 20_000
_NARROW_INTEGERS = dtypes.INTEGERS - {torch.int64}


class DeviceLooks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.is_on = False
        self._looks: Counter[object] = Counter()
        self._doubted: set[object] = set()

    @property
    def is_opening(self) -> bool:
        """Whether most lines have yet to run for the first time."""
        return not self._monitor.session.step and self._monitor.ops_seen < OPENING_OPS

    def starts(self, run: Run) -> bool:
        """Whether to look. Then all checks of this op read their values at once."""
        if not (run.carried or self._is_due(run)):
            return False
        log = self._monitor.log
        log.read()
        log.may_sync = self.is_on = True
        return True

    def stop(self) -> None:
        self._monitor.log.may_sync = self.is_on = False

    def _is_due(self, run: Run) -> bool:
        is_float = run.dtypes <= dtypes.FLOATS
        largest = LARGEST_FLOATS if is_float else LARGEST_INTEGERS
        if (is_float and not self.is_opening) or sum(map(Tensor.numel, run.operands)) > largest:
            return False
        key = self._monitor.sites.here(), run.info.label
        if key in self._doubted or self._looks[key] < (FIRST_LOOKS if self.is_opening else 1):
            self._doubted.discard(key)
            self._looks[key] += 1
            return True
        if self._looks[key] < MOST_LOOKS and not run.info.is_foreach:
            with self._monitor.checking():
                for values, low, high in _bounds(run):
                    self._ask(key, values, low, high)
        return False

    def _ask(self, key: object, values: Tensor, low: float, high: float) -> None:
        def judge(least: float, most: float) -> None:
            if not low - 1 < least <= most < high + 1:
                self._doubted.add(key)

        self._monitor.log.ask(values, judge)


def _bounds(run: Run) -> list[tuple[Tensor, float, float]]:
    """Values, each with the range in which nothing of them is lost."""
    if run.name in CASTS:
        target = cast_dtypes(run)[1]
        if target in dtypes.WRAPPING:
            return [(cast_source(run), *dtypes.span(target))]
        floats = {target} & NARROW
    elif len(run.dtypes) == 1 and run.dtypes <= _NARROW_INTEGERS and run.name != "div":
        exact = run.again(_NARROW_INTEGERS, torch.int64) if run.name in _EXACT else None
        return [(exact[0], *dtypes.span(*run.dtypes))] if exact else []
    else:
        floats = run.dtypes & NARROW
    end = min(map(dtypes.whole_numbers_end, floats), default=None)
    whole = [each for each in run.operands if each.dtype in LARGE_INTEGERS]
    return [] if end is None else [(each, -end, end) for each in whole]


_EXACT = frozenset(("add", "sub", "rsub", "neg", "mul", "pow", "abs"))
