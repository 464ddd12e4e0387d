"""Decides whether an op bore the NaN or Inf in its result, or only passed one on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchsan._compat.ops import ARRIVALS, CASTS, REPLACERS, OpInfo
from torchsan.checks.nonfinite import causes, other_causes
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence, Operand
from torchsan.checks.nonfinite.source import Birth, Hop, Kind, Trail, foremost
from torchsan.core.fault import Fault
from torchsan.core.origins import Origin
from torchsan.core.sites import Site

_SPELT_OUT = re.compile(r"(?i)(?<![a-z])(nan|inf)(?![a-z])")


class Input(NamedTuple):
    operand: Operand
    is_bad: bool = False
    trail: Trail | None = None
    is_parameter: bool = False
    unwritten: Origin | None = None
    """Where its memory was allocated, if nothing has been written to it since."""

    @property
    def holds_nan(self) -> bool:
        if self.operand.low is None:
            return self.trail is not None and self.trail.holds == NAN
        return NAN in self.operand.holds


@dataclass(frozen=True)
class Event:
    """An op that gave a non-finite result."""

    info: OpInfo
    site: Site
    step: int
    evidence: Evidence
    inputs: Sequence[Input]
    is_literal: bool = False
    in_logdet: bool = False
    in_python: Trail | None = None
    """The accident that the program last read into a Python number or an array."""

    @property
    def hop(self) -> Hop:
        return Hop(self.info.label, self.site, self.evidence.phase, self.evidence.bore)

    def born(
        self,
        kind: Kind,
        fault: Fault | None = None,
        at: Hop | None = None,
        parent: Birth | None = None,
    ) -> Trail:
        birth = Birth(at or self.hop, kind, self.step, self.evidence, fault, parent)
        return Trail(birth, (birth.hop,), computed=kind == "accident")


def trail_of(event: Event) -> Trail:
    info, hop = event.info, event.hop
    if info.name in ARRIVALS:
        if info.name == "lift_fresh" and (returned := _returned(event, hop.holds)):
            return returned
        if event.is_literal:
            return event.born("constant", other_causes.written_as_constant(hop.holds))
        fault = other_causes.came_in(hop.holds, info.name)
        return event.born("input", fault, hop._replace(phase="input"))
    bad = [each for each in event.inputs if each.is_bad]
    with_nan = [each for each in bad if each.holds_nan and not (each.trail and each.trail.is_weak)]
    to_blame = with_nan or bad
    trails = [each.trail or _first_seen(event, each) for each in to_blame]
    trail = _marker_in_place_of(trails, info) or foremost(trails)
    if trail is None:
        if info.moved and (info.name not in CASTS or hop.holds == NAN):
            # Such an op bears nothing, so it was in an operand that could not be measured.
            unmeasured = (each for each in event.inputs if each.operand.low is None)
            return _first_seen(event, next(unmeasured, Input(event.evidence.result)))
        # An op that adds to its operand in place has left nothing of it to measure.
        unwritten = (each for each in event.inputs if each.unwritten and each.operand.low is None)
        if hop.holds == NAN and not info.is_random and (source := next(unwritten, None)):
            return _first_seen(event, source)
        return event.born("accident")
    if hop.holds == NAN and not trail.is_accident:
        return event.born("accident", parent=trail.birth)
    return trail.through(
        hop, computes=not info.moved and trail.birth.evidence is not event.evidence
    )


def _marker_in_place_of(trails: list[Trail], info: OpInfo) -> Trail | None:
    """`where(count > 0, total / count, nan)` drops the 0/0 that it has just made."""
    markers = [each for each in trails if each.birth.kind == "constant" and each.holds == NAN]
    others = (each for each in trails if each not in markers)
    is_fresh = all(each.birth.kind == "accident" and len(each.hops) <= 2 for each in others)
    return markers[0] if markers and is_fresh and info.name in REPLACERS else None


def _returned(event: Event, held: str) -> Trail | None:
    """The trail of a value that comes back from Python, unless the line spells out a new one."""
    trail, place = event.in_python, event.site.location
    if trail is None or trail.birth.tested or (trail.holds == NAN) != (held == NAN):
        return None
    is_mask = held == NEG_INF and event.evidence.phase != "optimizer"
    if is_mask or (place and _SPELT_OUT.search(place.source or "")):
        return None
    return trail.through(event.hop, computes=True)


def _first_seen(event: Event, source: Input) -> Trail:
    """The trail of a non-finite operand that has none."""
    op = event.info.name
    held = min(source.operand.holds, default=event.hop.holds)
    hop = event.hop._replace(holds=held)
    if source.operand.shape is None:
        # `logdet` picks a constant NaN where the sign from `slogdet` is negative.
        if held == NAN and event.in_logdet:
            return event.born("accident", causes.NEGATIVE_DETERMINANT)
        computes = len(event.inputs) > 1 and not event.info.moved
        returned = _returned(event, held) if computes else None
        return returned or event.born("constant", other_causes.written_as_constant(held), hop)
    if made := source.unwritten:
        return event.born(
            "unwritten",
            other_causes.never_written(held, op),
            Hop(made.op, made.site, "forward", held),
        )
    # A mask that was made before the checks began.
    if held == NEG_INF or (held != NAN and event.info.moved):
        return event.born("presumed", other_causes.was_there(held, op), hop)
    if source.is_parameter:
        return event.born("input", other_causes.in_parameter(held, op), hop._replace(phase="input"))
    return event.born("unseen", other_causes.was_there(held, op), hop._replace(phase="input"))
