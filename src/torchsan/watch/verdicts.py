"""What `watch` says when it knows of a fault, but not of its line or its origin."""

import dataclasses
import math

from torchsan.checks.nonfinite.damage import UNTRACED
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Finding, Place, Remark


def report(monitor: Monitor, fault: Fault, step: int) -> None:
    """The weights are whole, so the program may go on."""
    monitor.reporter.report(fault, Site(()), phase="forward", step=step, raises=False)


def damaged(loss: float | None) -> str:
    return "the gradients" if loss is None or math.isfinite(loss) else "the loss"


def _what(loss: float | None, step: int) -> str:
    state = "became non-finite" if loss is None or math.isfinite(loss) else f"became {loss}"
    return f"{damaged(loss)} {state} at step {step}"


def notice(loss: float | None, step: int) -> str:
    return (
        f"torchsan: {_what(loss, step)}. The update is withheld, and the next steps run with every "
        "op checked, to find the line."
    )


def not_found(loss: float | None, step: int, why: str) -> Fault:
    return Fault(
        UNTRACED,
        f"{_what(loss, step)}, and the line is not known: {why}",
        f"run it again with the same seed and `--level watch --full-from {step}`",
        details={"value": loss},
    )


def unrepeatable(loss: float | None, step: int) -> Fault:
    return Fault(
        "unrepeatable-fault",
        f"{_what(loss, step)}, but the step was fine when torchsan ran it again",
        "suspect what differs between two runs: a nondeterministic kernel, a compiled region "
        "(the rerun was eager), state or a random generator of your own, or the hardware. The "
        "update was withheld",
        details={"value": loss},
        severity="warning",
    )


def with_unknown_origin(finding: Finding) -> Finding:
    if finding.family != "index" or finding.origin is not None:
        return finding
    unknown = Remark("origin", "level watch did not see the value being made; `--level full` does")
    return dataclasses.replace(finding, remarks=(*finding.remarks, unknown))


def left_the_program(words: str, place: Place | None) -> Fault:
    return Fault(
        UNTRACED,
        f"nan is in {words}, and the line that made it is not known",
        "run it again with `--level full`",
        details={"value": math.nan},
        remarks=(Remark("damage", "it leaves the program at", place),) if place else (),
        severity="warning",
    )
