"""The part of a session that needs torch: what features plug into, and where faults are reported."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import autograd, dispatch
from torchsan.checks.fault import Context, Fault
from torchsan.engine import patches
from torchsan.engine.batches import Batches, Rows, rows_of
from torchsan.engine.flags import Flags
from torchsan.engine.ignoring import EVERY_CODE, ignored_codes
from torchsan.engine.origins import Origin, Origins
from torchsan.engine.session import Session, this_thread
from torchsan.engine.sites import Site, Sites
from torchsan.engine.trails import Trails
from torchsan.findings import Finding, Phase, Remark, SanitizerError, catalogue
from torchsan.findings.words import number

if TYPE_CHECKING:
    from torchsan.engine.damage import Sinks

Kernel = Callable[..., Any]
"""Takes an op's arguments, and gives its result."""


@dataclass(frozen=True)
class Call:
    """An op and its arguments."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Verdict(NamedTuple):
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
    update_judged: list[Callable[[Verdict], None]] = field(default_factory=list)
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
    before_finish: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    finish: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    """The session is closing, with this exception if any. Errors are recorded, not raised."""


class ThreadState(threading.local):
    in_check = False
    """torchsan's own code is running, or a kernel whose arguments were checked."""
    in_optimizer = False
    in_scaler = False
    updated = False
    """Since the GradScaler was asked to step, the optimizer has."""
    looking = False
    resting = False
    """The dispatch mode is off for a stretch that needs no look at each op."""


running_backward: list[Monitor] = []


def active() -> Monitor | None:
    """The monitor that a process-wide patch should report to, if any."""
    session = this_thread.session
    monitor = session.monitor if session is not None else None
    if monitor is None and running_backward and autograd.in_backward():
        monitor = running_backward[-1]  # An accelerator's backward pass has threads of its own.
    return None if monitor is None or monitor.thread.in_check else monitor


class Monitor:
    sinks: Sinks

    def __init__(self, session: Session) -> None:
        self.session = session
        self.settings = session.settings
        self.hooks = Hooks()
        self.thread = ThreadState()
        self.sites = Sites()
        self.flags = Flags(session)
        # A name of its own, so that what an earlier session left on a storage is not believed.
        mark = f"_torchsan_{os.urandom(4).hex()}"
        self.origins = Origins(mark + "_origin", self.flags)
        self.trails = Trails(mark + "_trail", self)
        self.mode: dispatch.BottomMode | None = None
        self.sees_ops = False
        self.ops_seen = 0
        self.scaling = False
        """A GradScaler has scaled the loss, and will skip the update if a gradient overflows."""
        self.batches = Batches()
        self.is_finishing = False

    def share(self, install: patches.Installer) -> None:
        """Keep process-wide patches in place until the session ends. They find it by `active`."""
        self.session.undo.enter_context(patches.shared(install))

    def see_ops(self, on: bool) -> None:
        self.sees_ops = on
        self.look()

    def look(self) -> None:
        """Bring this thread's dispatch mode in line with `sees_ops`."""
        thread = self.thread
        wanted = self.sees_ops and not thread.resting
        if wanted != thread.looking and self.mode is not None:
            thread.looking = wanted
            self.mode.switch(wanted)

    def look_away(self) -> None:
        if self.thread.looking and self.mode is not None:
            self.thread.looking = False
            self.mode.switch(False)

    def checking(self) -> _Checking:
        """For torchsan's own tensor work: unseen, unchecked, outside autograd, its bugs contained."""
        return _Checking(self)

    @dispatch.uncompiled
    def fire(self, hooks: Sequence[Callable[..., object]], *arguments: object) -> None:
        if not hooks:
            return
        with _Checking(self):
            for hook in hooks:
                try:
                    hook(*arguments)
                except SanitizerError:
                    raise
                except Exception as error:
                    self.session.bug(error)

    def phase(self) -> Phase:
        if autograd.in_backward():
            return "backward"
        return "optimizer" if self.thread.in_optimizer else "forward"

    def ignores(self, code: str, site: Site) -> bool:
        now = ignored_codes.get()
        return code in self.settings.ignore or site.silences(code) or bool({code, EVERY_CODE} & now)

    def report(
        self,
        fault: Fault,
        site: Site | None = None,
        *,
        op: object = None,
        phase: Phase | None = None,
        step: int | None = None,
        origin: Origin | None = None,
        rows: Rows | None = None,
        plain: Exception | None = None,
        raises: bool | None = None,
        evidence: object = None,
    ) -> None:
        """Make a finding of `fault`, at the running op or at `site`. An error is raised.

        `plain` is the exception that PyTorch raises for it; the error then takes its class and
        text, and is raised under `--keep-going` too. `raises` overrules both.
        """
        site = site or self.sites.here()
        if self.ignores(fault.code, site):
            return
        finding = self._finding(fault, site, op, phase, step, origin)
        if rows := rows or rows_of(self.batches.now(), (), ()):
            finding = dataclasses.replace(
                finding,
                remarks=(rows.remark(), *finding.remarks),
                details={
                    **finding.details,
                    "batch": rows.batch.number,
                    "batch_rows": list(rows.rows),
                },
            )
        if not self.session.ledger.known(finding.cause, fault.severity):
            for enrich in self.hooks.enrich:
                with self.checking():
                    finding = enrich(finding, evidence)
        self.submit(finding, plain=plain, raises=raises)

    def submit(
        self, finding: Finding, *, plain: Exception | None = None, raises: bool | None = None
    ) -> None:
        """Raise or record a finding that is complete."""
        if raises is None:
            raises = plain is not None or not self.settings.keep_going
        if finding.severity == "error" and raises and not self.is_finishing:
            raise self.session.ledger.error(finding, plain) from None
        self.session.ledger.record(finding)
        if not self.session.is_child and not self.is_finishing:
            self.session.show()

    def _finding(
        self,
        fault: Fault,
        site: Site,
        op: object,
        phase: Phase | None,
        step: int | None,
        origin: Origin | None,
    ) -> Finding:
        modules = site.modules
        made_at = origin.site.location if origin else None
        context = Context(
            path=site.module and site.module[0],
            module=modules[0] if modules else None,
            model=modules[-1] if modules else None,
            location=site.location,
            stack=site.stack,
            origin=made_at,
            origin_op=origin.op if origin else None,
        )
        remarks = fault.remarks
        if made_at is not None and not any(remark.title == "origin" for remark in remarks):
            value = fault.details.get("value")
            subject = number(value) if isinstance(value, int | float) else "the value"
            remarks = (Remark("origin", f"{subject} was made at", made_at), *remarks)
        return Finding(
            code=fault.code,
            family=catalogue.lookup(fault.code).family,
            severity=fault.severity,
            message=fault.message,
            hint=fault.hint if isinstance(fault.hint, str) else fault.hint(context),
            phase=phase or self.phase(),
            op=None if op is None else str(op),
            module=context.path,
            location=site.location,
            stack=site.stack,
            origin=made_at,
            step=self.session.step if step is None else step,
            rank=_rank(),
            details={**fault.details, **({"module_class": site.module[1]} if site.module else {})},
            label=fault.label,
            remarks=remarks,
        )

    def finish(self, ending: BaseException | None) -> None:
        self.is_finishing = True
        self.look_away()
        with self.checking():
            self.flags.read()
        if isinstance(ending, Exception) and not isinstance(ending, SanitizerError):
            self.fire(self.hooks.program_failed, ending)
        self.fire(self.hooks.before_finish, ending)
        self.fire(self.hooks.finish, ending)


class _Checking:
    """A class, as a generator would cost `watch` a few percent on a small model."""

    __slots__ = ("_before", "_functions", "_modes", "_monitor")

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def __enter__(self) -> None:
        thread = self._monitor.thread
        self._before = thread.in_check, torch.is_grad_enabled()
        thread.in_check = True
        dispatch.set_grad_enabled(False)
        self._functions = dispatch.without_torch_function()
        self._functions.__enter__()
        self._modes = dispatch.without_modes() if dispatch.mode_count() else None
        if self._modes is not None:
            self._modes.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._modes is not None:
            self._modes.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)
        self._monitor.thread.in_check, with_grad = self._before
        dispatch.set_grad_enabled(with_grad)
        if isinstance(error, Exception) and not isinstance(error, SanitizerError):
            self._monitor.session.bug(error)
            return True
        return False


def _rank() -> int | None:
    distributed = torch.distributed
    return (
        distributed.get_rank()
        if distributed.is_available() and distributed.is_initialized()
        else None
    )
