"""This process as a member of one job, from `init_process_group` to its end."""

import _thread
import contextlib
import dataclasses
import hashlib
import os
import sys
import threading
import time
from contextlib import ExitStack

import torch.distributed as dist

from torchsan._compat import distributed
from torchsan.checks.distributed import crashes, journal, recorder
from torchsan.checks.distributed.channel import CUT_OFF, Channel, ChannelError
from torchsan.checks.distributed.drift import Drift
from torchsan.checks.distributed.duplicates import Duplicates
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.checks.distributed.records import Collective, Ending, State
from torchsan.checks.distributed.samples import Sampler
from torchsan.checks.distributed.teams import WrapperCalled
from torchsan.checks.distributed.watchdog import Watchdog
from torchsan.core import events
from torchsan.core.monitor import Monitor
from torchsan.core.patches import patched
from torchsan.core.peer_failures import may_follow_from_peer
from torchsan.core.sites import Site
from torchsan.findings import Finding
from torchsan.render import terminal

TICK_SECONDS = 0.5
QUIET_TICKS = 4
"""A rank that makes a collective within this many ticks sends nothing."""
FRESH_TICKS = 60
"""For so long a turn comes each second, and then every four."""
LAST_TURN_SECONDS = 5
MOST_SIZES = 200


class Member:
    def __init__(self, monitor: Monitor, generation: int, since: float) -> None:
        self._monitor = monitor
        self._session = session = monitor.session
        self.pid, self._since = os.getpid(), since
        self.rank = dist.get_rank()
        store = distributed.default_store()
        self.channel = Channel(store, str(generation), since)
        self._job = hashlib.sha1(f"{self.channel.address}/{generation}".encode()).hexdigest()[:12]
        self._undo = ExitStack()
        self._journal = None
        with contextlib.suppress(OSError):
            name = journal.Entry(self._job, self.rank, self.pid, os.getppid()).name
            self._journal = journal.Journal(session.spool.file(name))
        self.recorder = recorder.Recorder(monitor, self.rank, self._journal)
        self._watchdog = Watchdog(
            self.channel, dist.get_world_size(), monitor.settings.hang_timeout, self
        )
        drift = Drift(monitor, self.rank)
        self.sampler = Sampler(monitor, self.recorder, self.channel)
        self.sampler.comparisons += [drift.compare, Duplicates(monitor, self.rank).compare]
        self.recorder.listeners += [self._post_new_size, drift.before, self.sampler.before]
        self._sizes: set[object] = set()
        self._undo.enter_context(distributed.around_collectives(self.recorder.around))
        self._undo.enter_context(
            patched(*distributed.group_making(), self.recorder.around_new_group)
        )
        self._has_left = threading.Event()
        self._turn = threading.Lock()
        self._ending: State | None = None
        self._verdict: Finding | None = None
        self._remote: States = {}
        # Not a `threading.Thread`, which the program could list and wait for.
        _thread.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        """Time is counted in ticks, so that it stands while the process is stopped."""
        quiet = still = calls = 0
        position = None
        while not self._has_left.wait(TICK_SECONDS):
            with self._turn:
                if self._has_left.is_set():
                    return
                try:
                    self.recorder.drop_finished()
                    before, position = position, self.recorder.position()
                    still = still + 1 if position == before else 0
                    quiet = quiet + 1 if calls == self.recorder.calls else 0
                    calls = self.recorder.calls
                    if not still:
                        self._watchdog.reset()
                    if quiet >= QUIET_TICKS and quiet % (2 if quiet < FRESH_TICKS else 8) == 0:
                        state = self.recorder.state(is_still=still >= QUIET_TICKS)
                        self._watchdog.turn(state, still * TICK_SECONDS)
                    if self._watchdog.is_cut_off:
                        self._session.cannot_see(CUT_OFF)
                except Exception as error:
                    return self._session.bug(error)

    def _post_new_size(self, collective: Collective) -> None:
        """gloo may abort the process in this call, and other machines cannot read the journal."""
        size = collective.op, collective.dtype, collective.size
        is_new = size not in self._sizes and len(self._sizes) < MOST_SIZES
        if is_new and collective.tracked:
            self._sizes.add(size)
            self.channel.post_quietly(f"state/{self.rank}", self.recorder.past().to_data())

    def notice(self, event: object) -> None:
        """Pass on an event of this rank's. A loader's worker has a copy of the rank, and is none."""
        if self._has_left.is_set() or self.pid != os.getpid():
            return
        if isinstance(event, events.BatchFetched):
            self.recorder.batches += 1
            self.sampler.fetched(event)
        elif isinstance(event, events.BackwardStarts):
            self.recorder.backward_site = self._monitor.sites.live()
            self.sampler.backward(event)
        elif isinstance(event, events.UpdateStarts):
            self.sampler.update(event)
        elif isinstance(event, WrapperCalled):
            self.sampler.called(event)

    def on_this_machine(self) -> States:
        with contextlib.suppress(OSError):
            return journal.states(self._session.spool.folder, self._job, self._since)
        return {}

    def ignores(self, hang: Hang) -> bool:
        return hang.is_ignored(self._monitor.reporter.ignored)

    def note(self, finding: Finding) -> None:
        self._session.ledger.record(finding, shown=True)
        terminal.show_finding(finding)

    def stop(self, finding: Finding, *, is_own: bool) -> None:
        self._adopt(finding, is_own=is_own)
        # The store ends with rank 0, or with a node's launcher. Others must read the verdict first.
        if (self.rank == 0 and self.channel.is_held_by_rank_0) or _has_other_nodes():
            time.sleep(LAST_TURN_SECONDS)
        self._session.abort()

    def _adopt(self, finding: Finding, *, is_own: bool) -> None:
        session = self._session
        is_alone = not session.is_child and len(session.spool.ranks()) <= 1
        session.ledger.record(finding, int(is_own), shown=is_alone and not is_own)
        if is_alone and not is_own:
            place = f" at {terminal.where(finding.location)}" if finding.location else ""
            terminal.show(f"torchsan: rank {self.rank} stops for {finding.code}{place}")

    def leave(self, error: BaseException | None, site: Site | None, *, for_good: bool) -> None:
        """The group is destroyed, or the session ends. `for_good`: it can make no more calls."""
        if self._has_left.is_set():
            return
        self._has_left.set()
        # A thread that is inside torch's C++ code as Python exits would abort the process.
        if self._turn.acquire(timeout=2 * LAST_TURN_SECONDS):
            self._turn.release()
        self._undo.close()
        self.recorder.close()
        if error is None:
            with self._monitor.checking():
                self.sampler.finish()
        if for_good:
            self._ending = state = self._last_state(error, site)
            if self._journal is not None:
                self._journal.end(state)
            if state.ending == "followed":
                self._learn_verdict()
            else:
                last = dataclasses.replace(state, recent=state.recent[-recorder.LAST_FEW :])
                self.channel.post_quietly(f"state/{self.rank}", last.to_data())
        if self._journal is not None:
            self._journal.close()
        self.channel.close()

    def _last_state(self, error: BaseException | None, site: Site | None) -> State:
        ending: Ending = "ended"
        cause = None
        if error is not None:
            ending = "followed" if may_follow_from_peer(error) else "failed"
            cause, site = type(error).__name__, Site.of_traceback(error.__traceback__)
        frames = recorder.frames_of(site) if site else []
        state = self.recorder.state(is_still=False)
        return dataclasses.replace(state, ending=ending, cause=cause, frames=frames)

    def _learn_verdict(self) -> None:
        with contextlib.suppress(ChannelError):
            self._verdict = self._watchdog.verdict()
            if self._verdict is None and self.channel.offer("crash", self.rank) == self.rank:
                self._remote = self._watchdog.all_states()

    def explain(self) -> None:
        """The program ends with the error that a rank gets when its peer has gone."""
        if self._ending is None or self._ending.ending != "followed":
            return
        if self._verdict is not None:
            return self._adopt(self._verdict, is_own=False)
        states = {**self._remote, **self.on_this_machine(), self.rank: self._ending}
        # A launcher stops the other ranks after the first, and only it knows which that was.
        launched = "TORCHELASTIC_RUN_ID" in os.environ or _has_multiprocessing_parent()
        killed = {} if launched else {r: None for r, s in states.items() if s.ending == "killed"}
        return crashes.report(self._monitor, states, killed)


def _has_other_nodes() -> bool:
    return os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def _has_multiprocessing_parent() -> bool:
    module = sys.modules.get("multiprocessing")
    return module is not None and module.parent_process() is not None
