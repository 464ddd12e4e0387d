"""Finds the cause of a job's crash in what its ranks have left behind."""

import dataclasses
import itertools
import os
import signal
from collections.abc import Mapping

from filelock import FileLock

from torchsan._compat import distributed
from torchsan.checks.distributed import hang_findings, hangs, journal
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.core.monitor import Monitor

Killed = Mapping[int, str | None]
"""The ranks or processes that died first, each with its signal if that is known."""

_ON_REQUEST = ("SIGTERM", "SIGINT", "SIGHUP")


def after_launch(monitor: Monitor, error: BaseException | None) -> None:
    """In a process that may have started ranks, such as torchrun or the caller of `mp.spawn`."""
    folder = monitor.session.spool.folder
    own = [entry for entry in journal.entries(folder) if entry.parent == os.getpid()]
    if not own:
        return
    job, signals = own[-1].job, _signals(error)
    ranks = {entry.rank: entry.pid for entry in own if entry.job == job}
    states = journal.states(folder, job)
    if any(each.ending == "killed" for each in states.values()):
        report(monitor, states, {r: signals[pid] for r, pid in ranks.items() if pid in signals})


def _signals(error: BaseException | None) -> Killed:
    """By pid."""
    codes = distributed.exit_codes(error)
    names = {-each: each.name for each in signal.Signals if each.name not in _ON_REQUEST}
    return {pid: names[code] for pid, code in codes.items() if code and code in names}


def report(monitor: Monitor, states: States, killed: Killed) -> None:
    if any(each.ending == "failed" for each in states.values()):
        return  # That rank's own traceback or finding tells the cause.
    states = {
        rank: dataclasses.replace(state, cause=killed[rank]) if rank in killed else state
        for rank, state in states.items()
    }
    hang = hangs.in_the_past(states, ["ended"]) or _death(states, killed)
    if hang is None or hang.is_ignored(monitor.reporter.ignored):
        return
    session = monitor.session
    with FileLock(session.spool.file("crash.lock")):  # Each rank that is left gets here.
        if not any(each.failed for each in (session.report(), *session.spool.reports())):
            session.ledger.record(hang_findings.finding(hang, states))


def _death(states: States, killed: Killed) -> Hang | None:
    """The first collective that a killed rank did not enter, or else one in which another failed."""
    dead = [states[rank] for rank in sorted(killed) if states[rank].ending == "killed"]
    others = [state for rank, state in sorted(states.items()) if rank not in killed]
    calls = (each for state in others for each in state.collectives)
    missed = (each for each in calls if any(state.is_behind(each) for state in dead))
    failed = (each for state in others if state.ending == "followed" for each in state.recent[-1:])
    for collective in itertools.chain(missed, failed):
        if ranks := [state.rank for state in dead if state.rank in collective.ranks]:
            return Hang("rank-ended", collective, ranks)
    return None
