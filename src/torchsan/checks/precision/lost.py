"""The op at which a dtype lost a value, such as an eps that it rounded away, or an overflow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchsan.checks.precision import dtypes, float_faults
from torchsan.checks.precision.runs import Run, ends, largest
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Phase

CLAMPS = frozenset(("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "hardtanh"))
WRITERS = frozenset(
    ["full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "where", "_to_copy"]
)
TAKES_EPS = CLAMPS | WRITERS | {"add", "sub", "rsub"}
CONSTANTS = frozenset(
    ["self", "other", "min", "max", "min_val", "max_val", "scalar", "s", "value", "fill_value"]
)
"""The arguments in which such ops take a constant."""


@dataclass(eq=False)
class LostValue:
    fault: Fault
    site: Site
    op: str
    phase: Phase
    is_margin: bool = False
    """An eps, a mask or a tiny value, whose exact size does not matter while results stay finite."""
    repaired: bool = False
    deeper: Callable[[], Draft | None] | None = None
    """For a NaN or Inf that was cast to an integer: the verdict on the op that produced it."""

    @classmethod
    def here(
        cls, monitor: Monitor, run: Run, fault: Fault, *, is_margin: bool = False
    ) -> LostValue:
        return cls(fault, monitor.sites.here(), run.info.label, monitor.thread.phase(), is_margin)


class NanCauses:
    """What this family tells and asks `nonfinite`. This base class stands in where that is left out."""

    def blame(self, run: Run, cause: LostValue | None) -> None:
        """A NaN or Inf that the running op produces has this cause; with None, no dtype is to blame."""

    def note_constants(self, run: Run) -> None:
        """Where values cannot be read, remember which functions have an eps that is no use."""

    def behind_cast(self, operand: torch.Tensor, site: Site) -> Callable[[], Draft | None] | None:
        """The verdict on the source of a NaN or Inf that is cast to an integer here."""
        return None

    def is_tested(self, run: Run) -> Callable[[], bool] | None:
        """For a single Inf among the operands: whether, by then, the program has tested it."""
        return None


def lost_eps(run: Run, dtype: torch.dtype) -> float | None:
    """A constant of this op that is there to keep a margin, and that `dtype` rounds away."""
    if run.name not in TAKES_EPS:
        return None
    edges = (0, 1, -1) if run.name in CLAMPS else (0,)
    constants = run.numbers(CONSTANTS)
    return next((each for each in constants if dtypes.collapses_to(each, dtype) in edges), None)


def of_eps(monitor: Monitor, run: Run, eps: float, dtype: torch.dtype) -> LostValue:
    fault = float_faults.vanishing_eps(eps, dtype, in_optimizer=monitor.thread.in_optimizer)
    return LostValue.here(monitor, run, fault, is_margin=True)


def of_nonfinite(monitor: Monitor, run: Run, true: float, dtype: torch.dtype) -> LostValue:
    """Why the op gave NaN or Inf in `dtype`, where float32 gives `true`."""
    limit = dtypes.span(dtype)[1]
    for eps in run.numbers(["eps"]):
        # A built-in norm fails by its eps, unless the squares of its input overflow.
        if dtypes.collapses_to(eps, dtype) == 0 and largest(run.operands[0]) ** 2 < limit:
            return of_eps(monitor, run, eps, dtype)
    for constant in run.numbers(CONSTANTS) if run.name != "_to_copy" else ():
        if limit < abs(constant) < float("inf"):
            fault = float_faults.constant_overflow(constant, dtype)
            return LostValue.here(monitor, run, fault, is_margin=constant < 0)
    is_mask = true < 0 and run.name in TAKES_EPS and _holds_mask(run, limit)
    return LostValue.here(
        monitor, run, float_faults.overflow(run.name, true, dtype), is_margin=is_mask
    )


def _holds_mask(run: Run, limit: float) -> bool:
    """`finfo.min` overflows as soon as a negative score or a second mask is added to it."""
    floating = (run.before(each) for each in run.operands if each.dtype in dtypes.FLOATS)
    return any(ends(each)[0] <= -limit * 0.9 for each in floating)
