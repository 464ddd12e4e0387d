"""Faults that `watch` meets away from an update: a NaN in a result, and an error that ends the run."""

import dataclasses
import math
import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.python_tests import TestedInPython
from torchsan.checks.nonfinite.reads import Reads
from torchsan.checks.nonfinite.refusals import is_deliberate
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core import patches
from torchsan.core.events import ValueRead
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Finding
from torchsan.intercept import module_calls
from torchsan.watch import verdicts
from torchsan.watch.rerun import rerun
from torchsan.watch.window import KeptCall, Window

STEADY_UPDATES = 8

_INDUCTOR_INDEX = re.compile(r"index out of bounds")
_ABOUT_NAN = re.compile(r"(?i)\bnan\b")


class _Leak(NamedTuple):
    words: str
    site: Site
    calls: list[KeptCall]
    may_be_dropped: bool


class Leaks:
    """A NaN that has left the program. It waits, as it may be the loss of an update to come."""

    def __init__(self, monitor: Monitor, window: Window) -> None:
        self._monitor = monitor
        self._window = window
        self._waiting: _Leak | None = None
        self._judged: set[Site] = set()
        self._item_patch = ExitStack()
        self._updates = STEADY_UPDATES
        monitor.session.undo.callback(self._item_patch.close)
        monitor.events.subscribe(TestedInPython, lambda event: self.forget())
        self.expect_results()

    def expect_results(self) -> None:
        if self._updates >= STEADY_UPDATES:
            self._item_patch.enter_context(patches.shared(module_calls.patch_item))
        self._updates = 0

    def after_good_update(self) -> None:
        """Optimizers call `item` for each parameter, so steady training goes without that patch."""
        if self._waiting is not None:
            self.report()
        self._updates += 1
        if self._updates == STEADY_UPDATES:
            self._item_patch.close()

    def notice(self, event: ValueRead) -> None:
        monitor, tensor = self._monitor, event.tensor
        if self._waiting or monitor.scaling or event.to == "file" or not tensor.is_floating_point():
            return
        trace = monitor.part(Tracker).of(tensor) if monitor.sees_ops else None
        values = dispatch.stored_values(tensor)
        if values is None or (trace and trace.source.kind != "unseen"):
            return
        if NAN in measuring.measured("", values).holds:
            # In an array, or among good values in a list, it is often a marker for a missing one.
            may_be_dropped = event.to == "numpy" or (
                event.to == "python" and measuring.has_finite(values)
            )
            calls = list(self._window.calls)
            self._waiting = _Leak(event.words, monitor.sites.live(), calls, may_be_dropped)
            monitor.part(Reads).expect_python_test()

    def forget(self) -> None:
        self._waiting = None

    def report(self) -> None:
        if self._waiting is None:
            return
        monitor = self._monitor
        (words, site, calls, may_be_dropped), self._waiting = self._waiting, None
        if site in self._judged:
            return
        self._judged.add(site)
        fault = verdicts.left_the_program(words, site.location)
        lead = rerun(monitor, calls, words)
        if lead is not None and lead.is_marker:
            return
        if lead is not None and lead.is_certain:
            monitor.reporter.submit(lead.finding, raises=False)
        elif not monitor.reporter.ignores(fault.code, site):
            if may_be_dropped:
                fault = dataclasses.replace(fault, severity="note")
            verdicts.report(monitor, fault, monitor.session.step)


def explain_error(
    monitor: Monitor,
    window: Window,
    ending: BaseException,
    complete: Callable[[Finding, None], Finding],
) -> None:
    """Find the origin of a bad index, or what lies behind an error about a NaN or an index."""
    errors = sanitizer_errors(ending)
    if errors:
        known = errors[0].finding
        value = known.details.get("value")
        worth_it = known.family == "index" and known.origin is None and not monitor.sees_ops
    else:
        text = str(ending)
        about_nan = not monitor.sees_ops and (_ABOUT_NAN.search(text) or _stops_at_nan(ending))
        worth_it = bool(about_nan or _INDUCTOR_INDEX.search(text))
    lead = rerun(monitor, list(window.calls)[-1:], "the model's output") if worth_it else None
    if lead is None or not lead.is_certain:
        return
    if not errors:
        monitor.reporter.submit(complete(lead.finding, None), raises=False)
    elif lead.finding.cause == known.cause or str(value) == NAN:
        monitor.session.ledger.replace(errors[0], complete(lead.finding, None))


def _stops_at_nan(ending: BaseException) -> bool:
    """As in `if not math.isfinite(loss): sys.exit(1)`."""
    if ending.__traceback__ is None or not is_deliberate(ending):
        return False
    *_, (frame, _) = traceback.walk_tb(ending.__traceback__)
    return any(
        not measuring.is_finite(value) if isinstance(value, Tensor) else not math.isfinite(value)
        for value in frame.f_locals.values()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    )
