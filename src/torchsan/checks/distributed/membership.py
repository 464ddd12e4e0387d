"""Makes a process a `Member` when its default group is made, and ends that."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torchsan._compat import distributed
from torchsan.checks.distributed.job import this_job
from torchsan.checks.distributed.teams import WrapperCalled
from torchsan.core import events
from torchsan.core.monitor import Monitor, monitor_of
from torchsan.core.patches import patched
from torchsan.core.session import current

if TYPE_CHECKING:
    from torchsan.checks.distributed.member import Member

_PASSED_ON = (events.BatchFetched, WrapperCalled, events.BackwardStarts, events.UpdateStarts)
TOO_LATE = "hangs and drift between ranks (the process group was made before the checks began)"


class _Process:
    started = time.time()
    """No rank can have joined this process in a job before this."""
    groups_made = 0
    member: "Member | None" = None


def _forked() -> None:
    _Process.started, _Process.member = time.time(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


def install(monitor: Monitor) -> None:
    monitor.share(_follow_groups)
    if not monitor.session.is_trial:
        monitor.provide(Membership(monitor))


class Membership:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._member: Member | None = None
        monitor.events.subscribe(events.Ending, lambda event: self._end(event.error))
        if _Process.member is None and this_job() is not None and dist.is_initialized():
            monitor.session.cannot_see(TOO_LATE)

    def join(self) -> None:
        from torchsan.checks.distributed.member import Member

        monitor, is_first = self._monitor, self._member is None
        self._member = _Process.member = Member(monitor, _Process.groups_made, _Process.started)
        if is_first:
            for kind in _PASSED_ON:
                monitor.events.subscribe(kind, self._pass_on)

    def _pass_on(self, event: object) -> None:
        if self._member is not None:
            self._member.notice(event)

    def _end(self, ending: BaseException | None) -> None:
        session, member, error = self._monitor.session, self._member, _failure(ending)
        if member is not None and member.pid == os.getpid():
            from torchsan.checks.distributed.recorder import has_working_threads

            is_last = session.is_child or session.whole_program
            is_alone = error is not None or not has_working_threads()
            member.leave(error, None, for_good=is_last and is_alone)
            _Process.member = None
            if error is not None:
                member.explain()
        elif any(session.spool.folder.glob("*.journal")):
            from torchsan.checks.distributed import crashes

            crashes.after_launch(self._monitor, ending)


def _failure(ending: BaseException | None) -> BaseException | None:
    if isinstance(ending, SystemExit):  # As in `mp.spawn`, which catches what ends a rank.
        return (ending.__context__ or ending) if ending.code else None
    return ending


def _follow_groups(undo: ExitStack) -> None:
    undo.enter_context(patched(*distributed.default_group_change(), _noticing))


def _noticing(change: Callable[[Any], None]) -> Callable[[Any], None]:
    def noticed(group: Any) -> None:
        change(group)
        session = current()
        if session is None or (monitor := monitor_of(session)) is None:
            return
        with session.contained():
            if (member := _Process.member) is not None:
                _Process.member = None
                member.leave(_failure(sys.exception()), monitor.sites.live(), for_good=True)
            if group is not None and (job := this_job()):
                session.spool.sign_in(job.rank)
                _Process.groups_made += 1
                monitor.part(Membership).join()

    return noticed
