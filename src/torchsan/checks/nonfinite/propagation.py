"""Decides whether an op produced the NaN or Inf in its result, or only passed one on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchsan._compat.ops import CASTS, REPLACERS, OpInfo
from torchsan.checks.nonfinite import causes, other_causes
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF, Evidence, Operand
from torchsan.checks.nonfinite.traces import Hop, Kind, Source, Trace, foremost
from torchsan.core.fault import Fault
from torchsan.core.origins import Origin
from torchsan.core.sites import Site


class Input(NamedTuple):
    operand: Operand
    is_bad: bool = False
    trace: Trace | None = None
    is_parameter: bool = False
    unwritten: Origin | None = None
    """Where its memory was allocated, if nothing has been written to it since."""

    @property
    def holds_nan(self) -> bool:
        if self.operand.low is None:
            return self.trace is not None and self.trace.holds == NAN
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
    saw_every_op: bool = True
    in_python: Trace | None = None
    """The unintended value that the program last read into a Python number or an array."""

    @property
    def hop(self) -> Hop:
        return Hop(self.info.label, self.site, self.evidence.phase, self.evidence.produced)

    def starts(
        self,
        kind: Kind,
        fault: Fault | None = None,
        at: Hop | None = None,
        parent: Source | None = None,
    ) -> Trace:
        source = Source(at or self.hop, kind, self.step, self.evidence, fault, parent)
        return Trace(source, (source.hop,), computed=kind == "produced")


def trace_of(event: Event) -> Trace:
    info, hop = event.info, event.hop
    if info.is_arrival:
        if info.name == "lift_fresh" and (returned := _returned(event, hop.holds)):
            return returned
        if event.is_literal:
            return event.starts("constant", other_causes.written_as_constant(hop.holds))
        fault = other_causes.came_in(hop.holds, info.name)
        return event.starts("input", fault, hop._replace(phase="input"))
    bad = [each for each in event.inputs if each.is_bad]
    with_nan = [each for each in bad if each.holds_nan and not (each.trace and each.trace.is_weak)]
    to_blame = with_nan or bad
    traces = [each.trace or _first_seen(event, each) for each in to_blame]
    trace = _marker_in_place_of(traces, info) or foremost(traces)
    if trace is None:
        if info.moved and (info.name not in CASTS or hop.holds == NAN):
            # Such an op produces nothing, so it was in an operand that could not be measured.
            unmeasured = (each for each in event.inputs if each.operand.low is None)
            return _first_seen(event, next(unmeasured, Input(event.evidence.result)))
        # An op that adds to its operand in place has left nothing of it to measure.
        unwritten = (each for each in event.inputs if each.unwritten and each.operand.low is None)
        if hop.holds == NAN and not info.is_random and (source := next(unwritten, None)):
            return _first_seen(event, source)
        # At `watch`, an operand that has no trace may have come out of a module with a NaN in it.
        unmeasured = (e for e in event.inputs if e.operand.low is None and not event.saw_every_op)
        if (source := next(unmeasured, None)) and not info.is_random:
            return _first_seen(event, source)
        return event.starts("produced")
    if hop.holds == NAN and not trace.is_unintended:
        return event.starts("produced", parent=trace.source)
    return trace.through(
        hop, computes=not info.moved and trace.source.evidence is not event.evidence
    )


def _marker_in_place_of(traces: list[Trace], info: OpInfo) -> Trace | None:
    """`where(count > 0, total / count, nan)` drops the 0/0 that it has just made."""
    markers = [each for each in traces if each.source.kind == "constant" and each.holds == NAN]
    others = (each for each in traces if each not in markers)
    is_fresh = all(each.source.kind == "produced" and len(each.hops) <= 2 for each in others)
    return markers[0] if markers and is_fresh and info.name in REPLACERS else None


def _returned(event: Event, held: str) -> Trace | None:
    """The trace of a value that comes back from Python."""
    trace = event.in_python
    if trace is None or trace.source.tested or (trace.holds == NAN) != (held == NAN):
        return None
    if held == NEG_INF and event.evidence.phase != "optimizer":
        return None  # A mask.
    return trace.through(event.hop, computes=True)


def _first_seen(event: Event, source: Input) -> Trace:
    """The trace of a non-finite operand that has none."""
    op = event.info.name
    held = min(source.operand.holds, default=event.hop.holds)
    hop = event.hop._replace(holds=held)
    if source.operand.shape is None:
        # `logdet` picks a constant NaN where the sign from `slogdet` is negative.
        if held == NAN and event.in_logdet:
            return event.starts("produced", causes.NEGATIVE_DETERMINANT)
        computes = len(event.inputs) > 1 and not event.info.moved
        returned = _returned(event, held) if computes else None
        return returned or event.starts("constant", other_causes.written_as_constant(held), hop)
    if made := source.unwritten:
        return event.starts(
            "unwritten",
            other_causes.never_written(held, op),
            Hop(made.op, made.site, "forward", held),
        )
    # A mask that was made before the checks began.
    if held == NEG_INF or (held != NAN and event.info.moved):
        return event.starts("presumed", other_causes.was_there(held, op), hop)
    if source.is_parameter:
        return event.starts(
            "input", other_causes.in_parameter(held, op), hop._replace(phase="input")
        )
    return event.starts("unseen", other_causes.was_there(held, op), hop._replace(phase="input"))
