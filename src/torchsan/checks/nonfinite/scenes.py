"""For `--pdb`: keeps the variables and operands from the moment that a NaN or Inf was produced."""

from collections import deque
from typing import Any

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.nonfinite.traces import Source
from torchsan.checks.nonfinite.tracker import SourceFound
from torchsan.core import debugging
from torchsan.core.monitor import Monitor
from torchsan.findings import Finding

MOST_KEPT = 16


class Scenes:
    """Healthy programs make NaN too, so only the first few and the last few are kept."""

    def __init__(self, monitor: Monitor) -> None:
        self._first: list[tuple[Source, debugging.Scene]] = []
        self._last: deque[tuple[Source, debugging.Scene]] = deque(maxlen=MOST_KEPT)
        monitor.events.subscribe(SourceFound, self._found)
        monitor.reporter.enrichers.append(self._reported)

    def _found(self, event: SourceFound) -> None:
        source, info, bound = event
        if bound is not None:
            operands = {name: _copy(value) for name, value in bound.items()}
            scene = debugging.capture(source.hop.site.stack, info.name, operands)
            (self._first if len(self._first) < MOST_KEPT else self._last).append((source, scene))

    def _reported(self, finding: Finding, evidence: object) -> Finding:
        for source, scene in (*self._first, *self._last):
            if isinstance(evidence, Source) and source.evidence is evidence.evidence:
                debugging.scenes[finding.cause] = scene
        return finding


def _copy(value: Any) -> Any:
    is_readable = isinstance(value, Tensor) and dispatch.stored_values(value) is not None
    return value.detach().clone() if is_readable else value
