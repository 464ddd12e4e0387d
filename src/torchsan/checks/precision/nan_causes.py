"""Gives a NaN or Inf its cause in this family, if a wider dtype would not have had it."""

from __future__ import annotations

import dataclasses
import math
import threading
from typing import Any

import torch

from torchsan._compat.ops import CASTS, OpInfo
from torchsan.checks.nonfinite import causes
from torchsan.checks.nonfinite.evidence import Evidence
from torchsan.checks.nonfinite.source import Birth
from torchsan.checks.precision import dtypes, float_faults, lost
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.runs import Run
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Remark

NEEDS_AN_EPS = ("division-by-zero", "log-of-zero", "infinite-gradient")
EXP_FITS_FLOAT32 = math.log(torch.finfo(torch.float32).max)


class _Verdict(threading.local):
    info: OpInfo | None = None
    ops_seen = 0
    cause: LostValue | None = None


class NanCauses:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._verdict = _Verdict()
        self._eps_by_function: dict[object, LostValue] = {}
        monitor.trails.born.append(self._born)

    def blame(self, run: Run, cause: LostValue | None) -> None:
        """A NaN or Inf that the running op bears has this cause; with None, no dtype is to blame."""
        verdict = self._verdict
        verdict.info, verdict.ops_seen, verdict.cause = run.info, self._monitor.ops_seen, cause

    def note_constants(self, run: Run) -> None:
        """Where values cannot be read, remember which functions have an eps that is no use."""
        if torch.float16 in run.dtypes and (eps := lost.lost_eps(run, torch.float16)):
            cause = lost.of_eps(self._monitor, run, eps, torch.float16)
            self._eps_by_function[_function_of(cause.site)] = cause

    def _born(self, birth: Birth, info: OpInfo, bound: dict[str, Any] | None) -> None:
        verdict = self._verdict
        if verdict.info is info and verdict.ops_seen + 1 == self._monitor.ops_seen:
            cause = verdict.cause
        else:
            birth.fault = birth.fault or _overflow_by_ranges(birth.evidence)
            cause = None if birth.fault else self._eps_nearby(birth)
        cause = cause or _typed_in(birth.parent)
        if cause is None:
            return
        cause.site.pin_module()
        birth.fault = cause.fault
        place, blamed = birth.hop.site.location, cause.site.location
        if place and blamed and (place.file, place.line) != (blamed.file, blamed.line):
            effect = Remark("effect", f"`{info.name}` then gives {birth.hop.holds}, at", place)
            birth.fault = dataclasses.replace(cause.fault, remarks=(effect,))
        birth.hop = birth.hop._replace(site=cause.site, op=cause.op)

    def _eps_nearby(self, birth: Birth) -> LostValue | None:
        if not self._eps_by_function or birth.evidence.result.dtype != "float16":
            return None
        if causes.explain(birth.evidence).code not in NEEDS_AN_EPS:
            return None
        return self._eps_by_function.get(_function_of(birth.hop.site))


def _typed_in(parent: Birth | None) -> LostValue | None:
    """`x[mask] = -1e9` is -inf before any op runs, so only its source line tells."""
    if parent is None or parent.evidence.result.dtype != "float16":
        return None
    place = parent.hop.site.location
    source = (place.source or "") if place else ""
    if "inf" in source or (value := float_faults.literal_beyond(source, torch.float16)) is None:
        return None
    fault = float_faults.constant_overflow(value, torch.float16)
    return LostValue(fault, parent.hop.site, parent.hop.op, parent.hop.phase)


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
