"""The part of a session that needs torch: the pieces of the core, put together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from torchsan._compat import autograd, dispatch, needs
from torchsan.core import patches
from torchsan.core.batches import Batches
from torchsan.core.events import Crashed, Ending, Events, ProgramFailed
from torchsan.core.oplog import OpLog
from torchsan.core.origins import Origins
from torchsan.core.reporter import Reporter
from torchsan.core.rules import Rules
from torchsan.core.session import Session, this_thread
from torchsan.core.sites import Sites
from torchsan.core.tags import Tags
from torchsan.core.threads import Checking, ThreadState
from torchsan.findings import SanitizerError

T = TypeVar("T")

running_backward: list[Monitor] = []


def active() -> Monitor | None:
    """The monitor that a process-wide patch should report to, if any."""
    session = this_thread.session
    monitor: Any = session.monitor if session is not None else None
    if monitor is None and running_backward and autograd.in_backward():
        monitor = running_backward[-1]  # An accelerator's backward pass has threads of its own.
    # `torch.jit.trace` would take torchsan's own ops into its graph.
    is_off = monitor is None or monitor.thread.in_check or dispatch.is_jit_tracing()
    return None if is_off else monitor


def monitor_of(session: Session) -> Monitor | None:
    return cast(Monitor | None, session.monitor)


class Monitor:
    def __init__(
        self, session: Session, reporter: type[Reporter] = Reporter, sites: type[Sites] = Sites
    ) -> None:
        needs.require(needs.CORE)
        self.session = session
        self.settings = session.settings
        self.thread = thread = ThreadState(session.bug)
        self.sites = sites()
        self.batches = Batches()

        self.events = Events(thread)
        self.rules = Rules(thread)
        self.tags = Tags()
        slots = self.tags.declare("slot", travels=True)
        self.log = OpLog(session, thread, self.sites, self.batches, slots)
        self.reporter = reporter(session, thread, self.sites, self.batches)
        self.origins = Origins(self.tags.declare("origin", travels=True), self.log)

        self.mode: dispatch.BottomMode | None = None
        self.sees_ops = False
        """Every op is seen."""
        self.sees_glue = self.sees_loaders = False
        """At `watch`: the ops outside calls and backward passes are seen; those of a DataLoader too."""
        self.ops_seen = 0
        self.uses_compile = False
        self.scaling = False
        """A GradScaler has scaled the loss, and will skip the update if a gradient overflows."""
        self._parts: dict[type, Any] = {}
        self._has_crashed = False

    def provide(self, part: T) -> T:
        """Make an object of one feature's known to the others, by its class."""
        self._parts[type(part)] = part
        return part

    def part(self, kind: type[T]) -> T:
        return self._parts[kind]

    def share(self, install: patches.Installer) -> None:
        """Keep process-wide patches in place until the session ends. They find it by `active`."""
        self.session.undo.enter_context(patches.shared(install))

    def checking(self) -> Checking:
        return Checking(self.thread)

    def look(self) -> None:
        """Bring this thread's dispatch mode in line with `sees_ops`."""
        thread = self.thread
        is_glue = self.sees_glue and not thread.inside
        is_glue = is_glue and (self.sees_loaders or self.batches.pinned is None)
        wanted = (self.sees_ops or is_glue) and not (thread.resting or thread.profiled)
        if wanted != thread.looking and self.mode is not None:
            thread.looking = wanted
            self.mode.switch(wanted)

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Switch the dispatch mode off for the block."""
        before, self.thread.resting = self.thread.resting, True
        self.look()
        try:
            yield
        finally:
            self.thread.resting = before
            self.look()

    def look_away(self) -> None:
        if self.thread.looking and self.mode is not None:
            self.thread.looking = False
            self.mode.switch(False)

    def forked(self) -> None:
        self.log.forget()

    def notice_ending(self, ending: BaseException | None) -> None:
        if isinstance(ending, Exception) and not self._has_crashed:
            self._has_crashed = True
            self.events.publish(Crashed(ending))

    def finish(self, ending: BaseException | None) -> None:
        if self.reporter.is_finishing:
            return
        self.reporter.is_finishing = True
        self.look_away()
        with self.checking():
            self.log.read()
        if isinstance(ending, Exception) and not isinstance(ending, SanitizerError):
            self.events.publish(ProgramFailed(ending))
        self.notice_ending(ending)
        self.events.publish(Ending(ending))
        self.reporter.release("end")
