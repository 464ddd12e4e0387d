"""Decides whether an op bore the NaN or Inf in its result, or only passed one on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchsan.checks.fault import Fault
from torchsan.checks.nonfinite import causes, sources
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence, Operand
from torchsan.engine.births import Birth, Hop, Kind, Trail, foremost
from torchsan.engine.origins import Origin
from torchsan.engine.plans import ARRIVALS, CASTS, Plan
from torchsan.engine.sites import Site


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

    plan: Plan
    site: Site
    step: int
    evidence: Evidence
    inputs: Sequence[Input]
    is_literal: bool = False
    in_logdet: bool = False

    @property
    def hop(self) -> Hop:
        return Hop(self.plan.label, self.site, self.evidence.phase, self.evidence.bore)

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
    plan, hop = event.plan, event.hop
    if plan.name in ARRIVALS:
        if event.is_literal:
            return event.born("constant", sources.written_as_constant(hop.holds))
        fault = sources.came_in(hop.holds, plan.name)
        return event.born("input", fault, hop._replace(phase="input"))
    bad = [each for each in event.inputs if each.is_bad]
    to_blame = [each for each in bad if each.holds_nan] or bad
    trail = foremost(each.trail or _first_seen(event, each) for each in to_blame)
    if trail is None:
        if plan.moved and (plan.name not in CASTS or hop.holds == NAN):
            # Such an op bears nothing, so it was in an operand that could not be measured.
            unmeasured = (each for each in event.inputs if each.operand.low is None)
            return _first_seen(event, next(unmeasured, Input(event.evidence.result)))
        return event.born("accident")
    if hop.holds == NAN and not trail.is_accident:
        return event.born("accident", parent=trail.birth)
    return trail.through(
        hop, computes=not plan.moved and trail.birth.evidence is not event.evidence
    )


def _first_seen(event: Event, source: Input) -> Trail:
    """The trail of a non-finite operand that has none."""
    op = event.plan.name
    held = min(source.operand.holds, default=event.hop.holds)
    hop = event.hop._replace(holds=held)
    if source.operand.shape is None:
        # `logdet` picks a constant NaN where the sign from `slogdet` is negative.
        if held == NAN and event.in_logdet:
            return event.born("accident", causes.NEGATIVE_DETERMINANT)
        return event.born("constant", sources.written_as_constant(held), hop)
    if made := source.unwritten:
        return event.born(
            "input", sources.never_written(held, op), Hop(made.op, made.site, "forward", held)
        )
    # A mask that was made before the checks began.
    if held == NEG_INF or (held != NAN and event.plan.moved):
        return event.born("constant", sources.written_as_constant(held), hop)
    if source.is_parameter:
        return event.born("input", sources.in_parameter(held, op), hop._replace(phase="input"))
    return event.born("unseen", sources.was_there(held, op), hop._replace(phase="input"))
