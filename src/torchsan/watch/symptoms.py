"""Faults that `watch` meets away from an update: a NaN in a result, and an error that ends the run."""

from __future__ import annotations

import dataclasses
import math
import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.core import measuring, patches
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.engine import intent
from torchsan.engine.output import Reading
from torchsan.findings import Finding
from torchsan.intercept import host_transfers, module_calls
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
    reading: Reading | None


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

    def notice(self, tensor: Tensor, words: str) -> None:
        monitor = self._monitor
        if (
            self._waiting
            or monitor.scaling
            or words == host_transfers.SAVED
            or not tensor.is_floating_point()
        ):
            return
        trail = monitor.trails.of(tensor) if monitor.sees_ops else None
        values = dispatch.stored_values(tensor)
        if values is None or (trail and trail.birth.kind != "unseen"):
            return
        if NAN in measuring.measured("", values).holds:
            # In an array, or among good values in a list, it is often a marker for a missing one.
            is_doubtful = (
                host_transfers.lists_good_values(values, words) or words == host_transfers.TO_NUMPY
            )
            reading = monitor.sinks.output.reading(NAN) if is_doubtful else None
            self._waiting = _Leak(words, monitor.sites.live(), list(self._window.calls), reading)

    def forget(self) -> None:
        self._waiting = None

    def report(self) -> None:
        if self._waiting is None:
            return
        monitor = self._monitor
        (words, site, calls, reading), self._waiting = self._waiting, None
        if site in self._judged or intent.tests_for_nan(site) or intent.tests_outside_torch(site):
            return
        self._judged.add(site)
        fault = verdicts.left_the_program(words, site.location)
        lead = rerun(monitor, calls, words)
        if lead is not None and lead.is_marker:
            return
        if lead is not None and lead.is_certain:
            monitor.submit(lead.finding, raises=False)
        elif not monitor.ignores(fault.code, site):
            if reading is not None and not monitor.sinks.output.has_shown(reading):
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
        monitor.submit(complete(lead.finding, None), raises=False)
    elif lead.finding.cause == known.cause or str(value) == NAN:
        monitor.session.ledger.replace(errors[0], complete(lead.finding, None))


def _stops_at_nan(ending: BaseException) -> bool:
    """As in `if not math.isfinite(loss): sys.exit(1)`."""
    site = Site.of_traceback(ending.__traceback__)
    if site.location is None or not intent.stops(site.location):
        return False
    *_, (frame, _) = traceback.walk_tb(ending.__traceback__)
    return any(
        not measuring.is_finite(value) if isinstance(value, Tensor) else not math.isfinite(value)
        for value in frame.f_locals.values()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    )
