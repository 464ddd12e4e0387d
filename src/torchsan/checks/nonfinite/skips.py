"""A loop that finds every loss or gradient non-finite, skips the update, and so learns nothing."""

import gc
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, graphs
from torchsan._compat.tensors import readable_values
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.traces import Damage, Trace
from torchsan.core import events
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

MOST_SKIPS = 8
"""A run will not recover once it has skipped so many steps in a row for one cause."""
MOST_OVERFLOWS = 40
"""A loop that scales its own loss skips a step for each halving of the scale."""
LONG = 100
"""After so many, the warning does not wait to see whether the run ends that way."""
COMPARED_WEIGHTS = 32


class Tested(NamedTuple):
    """The program has looked for this NaN or Inf, for the first time."""

    trace: Trace
    site: Site
    is_loss: bool


class Skips:
    def __init__(self, monitor: Monitor, verdicts: Verdicts) -> None:
        self._monitor = monitor
        self._verdicts = verdicts
        self.count = 0
        """Of steps in a row that were found bad, with no update since the first."""
        self._latest: Tested | None = None
        self._in_this_pass = False
        self._weights: list[str] | None = None
        self._trains = False
        on = monitor.events.subscribe
        on(Tested, self._tested)
        on(events.BackwardStarts, self._before_backward)
        on(events.UpdateEnded, self._reset)
        on(events.Ending, self._ending)

    def _tested(self, event: Tested) -> None:
        monitor, trace = self._monitor, event.trace
        is_gradient = any(hop.phase == "backward" for hop in trace.hops)
        is_step = event.is_loss or (is_gradient and self._trains and not self._in_this_pass)
        if not is_step or not trace.is_unintended or monitor.scaling:  # A GradScaler has its own.
            return
        self.count += 1
        self._latest, self._in_this_pass = event, True
        if self.count == MOST_SKIPS:
            self._trains = self._trains or _has_optimizer()
        if self.count == LONG:
            self._warn()

    def _before_backward(self, event: events.BackwardStarts) -> None:
        if not event.into_grad:
            return
        self._trains = True
        if self.count:
            # A loop may update its weights by hand.
            before, self._weights = self._weights, _fingerprint(event.roots)
            if not self._in_this_pass or before not in (None, self._weights):
                self._reset(event)
        self._in_this_pass = False

    def _reset(self, event: object) -> None:
        self.count, self._latest, self._weights = 0, None, None

    def _ending(self, event: events.Ending) -> None:
        if self._latest is not None and self.count < LONG:
            is_overflow = "overflow" in self._latest.trace.source.cause.code
            if self.count >= (MOST_OVERFLOWS if is_overflow else MOST_SKIPS):
                self._warn()

    def _warn(self) -> None:
        if self._latest is not None and self._trains:
            trace, site, is_loss = self._latest
            what = "loss" if is_loss else "gradients"
            words = f"the {what}, so the program has skipped {self.count} updates in a row"
            self._verdicts.warn(Damage(trace, words, site))


def _has_optimizer() -> bool:
    """Nothing else tells a loop that never comes to `backward` from an evaluation."""
    return any(issubclass(type(each), Optimizer) for each in gc.get_objects())


def _fingerprint(roots: list[Tensor]) -> list[str]:
    stored = map(readable_values, graphs.leaves_of(graphs.behind(roots)))
    weights = zip(range(COMPARED_WEIGHTS), stored, strict=False)
    return [repr(dispatch.item(each.abs().sum())) for _, each in weights if each is not None]
