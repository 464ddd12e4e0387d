"""The moments of a run at which features are called."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan.core.rules import Call, Kernel
from torchsan.findings import Finding


class UpdateJudged(NamedTuple):
    """How an update was judged."""

    optimizer: Optimizer | None
    """None if there is no update: a GradScaler skipped it, or the program has ended."""
    loss: float | None
    tripped: bool
    """The loss or a gradient is non-finite."""
    explained: bool
    """A finding for that has been made."""
    routine: bool
    """The step itself cannot bear a NaN."""


@dataclass
class Hooks:
    """Where features plug in. A hook that throws anything but a `SanitizerError` is contained."""

    around_op: list[Callable[[Any, Kernel], Kernel]] = field(default_factory=list)
    """Asked once for each op: gives the kernel back, or a wrapper, which must contain its own bugs.

    It runs with the dispatch mode off, and before the result is scanned.
    """
    op_failed: list[Callable[[Call, Exception], Any]] = field(default_factory=list)
    """An op raised. Gives a result to go on with, or NotImplemented, or reports an error."""
    program_failed: list[Callable[[Exception], None]] = field(default_factory=list)
    """An exception that is not torchsan's ends the program. May report what caused it."""
    before_scaling: list[Callable[[Any], None]] = field(default_factory=list)
    """With the loss that a GradScaler is about to scale."""
    before_backward: list[Callable[[list[Tensor], bool], None]] = field(default_factory=list)
    """With the roots, and whether the gradients go into `.grad`."""
    after_backward: list[Callable[[], None]] = field(default_factory=list)
    before_update: list[Callable[[Optimizer], None]] = field(default_factory=list)
    """The gradients are ready, and the optimizer is about to apply them."""
    agree: list[Callable[[bool], bool]] = field(default_factory=list)
    """Once before each update: turns this process's verdict, True for bad, into that of all."""
    update_judged: list[Callable[[UpdateJudged], None]] = field(default_factory=list)
    after_update: list[Callable[[Optimizer], None]] = field(default_factory=list)
    scaler_stepped: list[Callable[[Any, Optimizer], None]] = field(default_factory=list)
    """After `GradScaler.step`, whether it skipped the update or not."""
    value_leaves: list[Callable[[Tensor, str], None]] = field(default_factory=list)
    """A tensor's numbers go to Python, the terminal or a file; with words for how."""
    batch_again: list[Callable[[object], Any]] = field(default_factory=list)
    """With a loader's dataset. Gives a batch to hand out in place of the next, or NotImplemented."""
    batch_fetched: list[Callable[[object, Any], None]] = field(default_factory=list)
    outermost_call: list[Callable[[Any, Any, Any], None]] = field(default_factory=list)
    """At `watch` only: a module that no other module called, and its arguments."""
    index_used: list[Callable[[Call, Any], None]] = field(default_factory=list)
    """A rule is about to be checked. Runs with the modes off."""
    index_refused: list[Callable[..., bool]] = field(default_factory=list)
    """With a broken rule's fault, `plain=` and `raises=`. True if it has reported the cause."""
    enrich: list[Callable[[Finding, Any], Finding]] = field(default_factory=list)
    """Adds to a new finding. It also gets the `evidence` that was given to `Monitor.report`."""
    crashed: list[Callable[[Exception], None]] = field(default_factory=list)
    """Any exception ends the program, and has not been shown yet. May improve its finding."""
    before_finish: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    finish: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    """The session is closing, with this exception if any. Errors are recorded, not raised."""
