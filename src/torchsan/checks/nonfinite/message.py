"""Words a trace as a fault: the cause, the culprit's operands, and the way to the damage."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchsan.checks.nonfinite import holders, other_causes
from torchsan.checks.nonfinite.evidence import Evidence, Operand
from torchsan.checks.nonfinite.traces import Damage, Hop, Trace
from torchsan.core.fault import Fault
from torchsan.core.origins import Origin
from torchsan.findings import Remark
from torchsan.findings.words import offenders
from torchsan.render.terminal import where

SHOWN_HOPS = 5
SHOWN_OPERANDS = 5
_ROLES = {
    "div": {"self": "dividend", "other": "divisor"},
    "pow": {"self": "base"},
    **{op: {"self": "left", "other": "right"} for op in ("add", "sub", "mul")},
}
"""What users call an op's arguments."""
_TOTALS = ("sum", "mean", "mm", "addmm", "bmm")
_GROWING = (
    "overflow",
    "nonfinite-result",
    "infinite-arithmetic",
    "log-of-zero",
    "infinite-gradient",
)


def tell(
    damage: Damage, history: Sequence[Mapping[str, Any]], held_in: list[holders.Holder]
) -> tuple[Fault, Hop, Origin | None]:
    """The fault, the op to blame, and where the deliberate Inf that it met was made."""
    trace = damage.trace
    source, evidence = trace.source, trace.source.evidence
    fault, culprit, parent = source.cause, source.hop, source.parent
    if not trace.is_unintended and source.kind == "constant":
        fault, culprit, parent = (
            other_causes.mask_reaches_loss(trace.hops[-1].holds),
            _entry_into_loss(trace),
            source,
        )
    elif source.kind == "constant" and culprit.phase == "optimizer":
        fault = other_causes.in_settings(culprit.holds)
    elif fault.code in _GROWING:
        fault = other_causes.diverged(history, fault) or fault
    remarks = []
    if held_in and trace.is_unintended:
        fault = other_causes.in_model(fault, held_in[0].kind, came_in=source.kind == "input")
    is_own_cause = source.fault is None or source.origin is not None
    operands = _by_role(evidence) if source.kind == "produced" and is_own_cause else []
    if operands:
        remarks.append(_operands(evidence, operands))
    if parent is not None and parent.kind == "presumed":
        parent = None  # Where it was written was not seen.
    if parent is not None and parent.hop.site.location:
        remarks.append(
            Remark("origin", f"{parent.hop.holds} was written at", parent.hop.site.location)
        )
    path = _path(trace)
    if len(path) > 1:
        remarks.append(Remark("path", "\n".join(_shown(path[1:]))))
    reaches = f"{trace.hops[-1].holds} reaches {damage.words}"
    at = damage.site.location
    remarks.append(Remark("damage", f"{reaches}, at" if at else reaches, at))
    if held_in:
        remarks.append(holders.remark(held_in))
    details = {
        "value": float(source.hop.holds),
        "dtype": evidence.result.dtype,
        "count": evidence.count,
        "position": evidence.position and list(evidence.position),
        "shape": list(evidence.result.shape or ()),
        "operands": [dataclasses.asdict(each) for each in operands],
        "path": [_stored(hop) for hop in path],
        "damage": damage.words,
        **fault.details,
    }
    told = dataclasses.replace(
        fault,
        label=fault.label or (_label(evidence) if culprit is source.hop else ""),
        details=details,
        remarks=(*fault.remarks, *remarks),
    )
    return told, culprit, Origin(parent.hop.site, parent.hop.op) if parent else source.origin


def _by_role(evidence: Evidence) -> list[Operand]:
    roles = _ROLES.get(evidence.op, {"self": "input"})
    shown = evidence.operands[:SHOWN_OPERANDS]
    return [dataclasses.replace(each, name=roles.get(each.name, each.name)) for each in shown]


def _operands(evidence: Evidence, operands: Sequence[Operand]) -> Remark:
    lines = list(map(str, operands))
    if evidence.node:  # They are not what the user's line was given.
        return Remark("derivative", "\n".join([f"it computes `{evidence.op}` of", *lines]))
    return Remark("operands", "\n".join(lines))


def _entry_into_loss(trace: Trace) -> Hop:
    """The first op that spreads a masked entry over a result that should be a number."""
    spreading = (hop for hop in trace.hops if "loss" in hop.name or hop.name in _TOTALS)
    return next(spreading, trace.hops[-1])


def _label(evidence: Evidence) -> str:
    if evidence.count is None or evidence.position is None:
        return ""
    size = math.prod(evidence.result.shape or ())
    values = "gradient values" if evidence.node else "values"
    return offenders(evidence.count, size, values, evidence.produced, evidence.position)


def _path(trace: Trace) -> list[Hop]:
    """One hop for each line and each change in what is held."""

    def key(hop: Hop) -> object:
        place = hop.site.location
        return place and (place.file, place.line), hop.phase == "backward", hop.holds

    hops = trace.hops
    return [hop for n, hop in enumerate(hops) if n == 0 or key(hop) != key(hops[n - 1])]


def _shown(path: list[Hop]) -> list[str]:
    lines = []
    for hop in path:
        place = hop.site.location
        how = " in the backward pass" if hop.phase == "backward" else ""
        lines.append(
            f"{hop.holds} after `{hop.name}`{how}" + (f" at {where(place)}" if place else "")
        )
    if len(lines) > SHOWN_HOPS:
        lines[2:-2] = ["..."]
    return lines


def _stored(hop: Hop) -> dict[str, Any]:
    place = hop.site.location
    return {
        "op": hop.op,
        "file": place and place.file,
        "line": place and place.line,
        "source": place and place.source,
        "module": hop.site.module and hop.site.module[0],
        "phase": hop.phase,
        "holds": hop.holds,
    }
