"""Gives a NaN or Inf its cause in this family, if a wider dtype would not have had it."""

import dataclasses
import math
import threading
from collections.abc import Callable

import torch

from torchsan._compat.ops import CASTS, OpInfo
from torchsan.checks.nonfinite import causes
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import Evidence
from torchsan.checks.nonfinite.traces import Damage, Source, foremost
from torchsan.checks.nonfinite.tracker import SourceFound, Tracker
from torchsan.checks.precision import dtypes, float_faults, lost
from torchsan.checks.precision.cancellation import Differences
from torchsan.checks.precision.lost import LostValue, NanCauses
from torchsan.checks.precision.runs import Run
from torchsan.checks.precision.wrapped_data import WrappedData
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark

NEEDS_AN_EPS = ("division-by-zero", "log-of-zero", "infinite-gradient")
EXP_FITS_FLOAT32 = math.log(torch.finfo(torch.float32).max)


class _Verdict(threading.local):
    info: OpInfo | None = None
    ops_seen = 0
    cause: LostValue | None = None


class TracedNanCauses(NanCauses):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._verdict = _Verdict()
        self._eps_by_function: dict[object, LostValue] = {}
        self._latest_scalar: Source | None = None
        self._tracker = monitor.part(Tracker)
        monitor.events.subscribe(SourceFound, self._found)

    def blame(self, run: Run, cause: LostValue | None) -> None:
        verdict = self._verdict
        verdict.info, verdict.ops_seen, verdict.cause = run.info, self._monitor.ops_seen, cause

    def note_constants(self, run: Run) -> None:
        if torch.float16 in run.dtypes and (eps := lost.lost_eps(run, torch.float16)):
            cause = lost.of_eps(self._monitor, run, eps, torch.float16)
            self._eps_by_function[_function_of(cause.site)] = cause

    def behind_cast(self, operand: torch.Tensor, site: Site) -> Callable[[], Draft | None] | None:
        trace, verdicts = self._tracker.of(operand), self._monitor.part(Verdicts)
        if trace is None or trace.source.kind != "produced":
            return None
        damage = Damage(trace, "a cast to an integer, whose result is used", site)
        return lambda: None if damage.trace.source.tested else verdicts.draft(damage, "error")

    def is_tested(self, run: Run) -> Callable[[], bool] | None:
        """The Inf may be gone by now, as a norm's is from the factor that clipping makes of it."""
        single = [each for each in run.operands if each.numel() == 1]
        trace = foremost(map(self._tracker.of, single))
        source = trace.source if trace else self._latest_scalar
        return None if source is None or not single else lambda: source.tested

    def _found(self, event: SourceFound) -> None:
        source, info, _ = event
        self._latest_scalar = source if source.evidence.result.shape == () else None
        verdict = self._verdict
        if verdict.info is info and verdict.ops_seen + 1 == self._monitor.ops_seen:
            cause = verdict.cause
        else:
            source.fault = source.fault or _overflow_by_ranges(source.evidence)
            cause = None if source.fault else self._eps_nearby(source)
        if cause is None:
            return
        cause.site.pin_module()
        source.fault = cause.fault
        place, blamed = source.hop.site.location, cause.site.location
        if place and blamed and (place.file, place.line) != (blamed.file, blamed.line):
            effect = Remark("effect", f"`{info.name}` then gives {source.hop.holds}, at", place)
            source.fault = dataclasses.replace(cause.fault, remarks=(effect,))
        source.hop = source.hop._replace(site=cause.site, op=cause.op)

    def _eps_nearby(self, source: Source) -> LostValue | None:
        if not self._eps_by_function or source.evidence.result.dtype != "float16":
            return None
        if causes.explain(source.evidence).code not in NEEDS_AN_EPS:
            return None
        return self._eps_by_function.get(_function_of(source.hop.site))


def refine_by_operands(monitor: Monitor, differences: Differences, data: WrappedData) -> None:
    """The op is to blame as before, and the finding says how its operand came to be so."""

    def found(event: SourceFound) -> None:
        source = event.source
        cancelled, wrapped = differences.flow.among(event.bound), data.flow.among(event.bound)
        if source.fault is not None or not (cancelled or wrapped):
            return
        fault = source.cause
        if cancelled and fault.code == "outside-domain" and source.evidence[0].least < 0:
            source.fault, source.origin = cancelled.refine(fault), cancelled.origin
        elif wrapped and fault.code in ("outside-domain", "overflow"):
            source.fault, source.origin = wrapped.refine(fault), wrapped.origin

    monitor.events.subscribe(SourceFound, found)


def _function_of(site: Site) -> object:
    return site.stack and (site.stack[-1].file, site.stack[-1].function)


def _overflow_by_ranges(evidence: Evidence) -> Fault | None:
    """For an op that was not run again."""
    dtype = getattr(torch, evidence.result.dtype)
    if not dtype.is_floating_point:
        return None
    if evidence.op in CASTS:
        value = evidence[0].largest
        return float_faults.overflow(evidence.op, value if math.isfinite(value) else None, dtype)
    if dtype is not torch.float16 or causes.explain(evidence).code != "overflow":
        return None
    for operand in evidence.operands:
        if operand.shape is None and abs(operand.largest) > dtypes.span(dtype)[1]:
            return float_faults.constant_overflow(operand.largest, dtype)
    if evidence.op == "exp" and evidence[0].largest > EXP_FITS_FLOAT32:
        return None
    return float_faults.overflow(evidence.op, None, dtype)
