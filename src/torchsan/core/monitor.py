"""The part of a session that needs torch. Features plug into it, and report their faults to it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchsan._compat import autograd, dispatch, needs
from torchsan.checks.nonfinite.tracker import Trails
from torchsan.core import patches
from torchsan.core.batches import Batches, Rows, rows_of
from torchsan.core.blame import finding_for
from torchsan.core.events import Hooks
from torchsan.core.fault import Fault
from torchsan.core.ignoring import EVERY_CODE, ignored_codes
from torchsan.core.oplog import OpLog
from torchsan.core.origins import Origin, Origins
from torchsan.core.session import HISTORY_STEPS, Session, this_thread
from torchsan.core.sites import Site, Sites
from torchsan.findings import Finding, Phase, SanitizerError

if TYPE_CHECKING:
    from torchsan.checks.nonfinite.damage import Sinks


class ThreadState(threading.local):
    in_check = False
    """torchsan's own code is running, or a kernel whose arguments were checked."""
    in_optimizer = False
    in_scaler = False
    updated = False
    """Since the GradScaler was asked to step, the optimizer has."""
    skips_backward = False
    """The coming backward pass is left out, as the only way to withhold its update."""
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
        needs.require(needs.ENGINE)
        self.session = session
        self.settings = session.settings
        self.hooks = Hooks()
        self.thread = ThreadState()
        self.sites = Sites()
        self.flags = OpLog(session)
        # A name of its own, so that what an earlier session left on a storage is not believed.
        mark = f"_torchsan_{os.urandom(4).hex()}"
        self.origins = Origins(mark + "_origin", self.flags)
        self.trails = Trails(mark + "_trail", self)
        self.mode: dispatch.BottomMode | None = None
        self.sees_ops = False
        self.ops_seen = 0
        self.uses_compile = False
        self.scaling = False
        """A GradScaler has scaled the loss, and will skip the update if a gradient overflows."""
        self.losses_before_any_update: deque[dict[str, Any]] = deque(maxlen=HISTORY_STEPS)
        """Stands in for the session's history, in a loop that updates its weights by hand."""
        self.batches = Batches()
        self.is_finishing = False
        self._has_crashed = False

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
        finding = finding_for(
            fault,
            site,
            op=op,
            phase=phase or self.phase(),
            step=self.session.step if step is None else step,
            origin=origin,
            rows=rows or rows_of(self.batches.now(), (), ()),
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

    def notice_ending(self, ending: BaseException | None) -> None:
        if isinstance(ending, Exception) and not self._has_crashed:
            self._has_crashed = True
            self.fire(self.hooks.crashed, ending)

    def finish(self, ending: BaseException | None) -> None:
        if self.is_finishing:
            return
        self.is_finishing = True
        self.look_away()
        with self.checking():
            self.flags.read()
        if isinstance(ending, Exception) and not isinstance(ending, SanitizerError):
            self.fire(self.hooks.program_failed, ending)
        self.notice_ending(ending)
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
