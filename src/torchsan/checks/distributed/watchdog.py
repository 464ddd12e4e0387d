"""What a rank does, in a thread of its own, while it makes no collective."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Protocol

from torchsan.checks.distributed import hang_findings, hangs, records
from torchsan.checks.distributed.channel import Channel, ChannelError
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.checks.distributed.records import Ending, State
from torchsan.findings import Finding, Report

MOST_NEIGHBOURS = 8
ANSWER_TURNS = 6
"""How many turns the other ranks get to say where they are."""
SEARCH_SECONDS = 5
"""Between two readings of every state, by any ranks."""


class Host(Protocol):
    """What a watchdog needs of its process."""

    def on_this_machine(self) -> States: ...
    def ignores(self, hang: Hang) -> bool: ...
    def note(self, finding: Finding) -> None: ...
    def stop(self, finding: Finding, *, is_own: bool) -> None: ...


@dataclasses.dataclass
class _Request:
    """This rank has asked the others for their states."""

    name: str
    turns: int = 0


class Watchdog:
    """Compares this rank with the next of each group. One rank reads all, to write a finding."""

    def __init__(self, channel: Channel, world_size: int, timeout: float, host: Host) -> None:
        self._channel = channel
        self._keys = [f"state/{rank}" for rank in range(world_size)]
        self._timeout = timeout
        self._host = host
        self._posted: State | None = None
        self._request: _Request | None = None
        self._requests = 0
        self._has_noted = False
        self.is_cut_off = False
        """The channel has failed in a wait."""

    def reset(self) -> None:
        """The rank has moved on."""
        self._request, self._has_noted = None, False

    def turn(self, state: State, waited: float) -> None:
        try:
            self._with_channel(state, waited)
        except ChannelError:
            self.is_cut_off |= any(each.tracked for each in state.waiting_in)
            if state.waits:
                states = {**self._host.on_this_machine(), state.rank: state}
                self._conclude(state, states, waited, lambda finding: finding)

    def _with_channel(self, state: State, waited: float) -> None:
        channel = self._channel
        if verdict := self.verdict():
            return self._host.stop(verdict, is_own=False)
        state = dataclasses.replace(state, answers=channel.read("request"))
        is_asked = state.answers != (self._posted and self._posted.answers)
        if is_asked or (state.waits and state != self._posted):
            channel.post(self._keys[state.rank], state.to_data())
            self._posted = state
        if not state.waits:
            return None
        if self._request is not None:
            return self._collect(state, waited, self._request)
        if self._has_proof(state, waited) or self._is_first_to_note(state, waited):
            self._requests += 1
            name = f"{state.rank}/{self._requests}"
            self._request = _Request(channel.offer("request", name, SEARCH_SECONDS))
        return None

    def verdict(self) -> Finding | None:
        report = self._channel.read("verdict")
        return Report.from_json(report).findings[0] if report else None

    def all_states(self) -> States:
        return self._states(self._keys)

    def _has_proof(self, state: State, waited: float) -> bool:
        groups = dict.fromkeys(each.members for each in reversed(state.waiting_in))
        ranks = {records.next_after(state.rank, records.unpack(each)) for each in groups}
        neighbours = self._states([self._keys[rank] for rank in sorted(ranks)[:MOST_NEIGHBOURS]])
        if not hangs.is_suspect(state, neighbours, self._endings(waited)):
            return False
        if not self._is_first("search", state, SEARCH_SECONDS):
            return False
        return self._hang(state, self._states(self._keys), waited) is not None

    def _is_first_to_note(self, state: State, waited: float) -> bool:
        if waited < self._timeout or self._has_noted:
            return False
        self._has_noted = not self._is_first("note", state, self._timeout)
        return not self._has_noted

    def _is_first(self, task: str, state: State, lasts: float) -> bool:
        self._requests += 1
        mine = f"{state.rank}/{self._requests}"
        return bool(self._channel.offer(task, mine, lasts) == mine)

    def _collect(self, state: State, waited: float, request: _Request) -> None:
        request.turns += 1
        states = {**self._states(self._keys), state.rank: state}
        current = {
            rank: each
            for rank, each in states.items()
            if each.ending or each.answers == request.name
        }
        if len(current) < len(self._keys) and request.turns < ANSWER_TURNS:
            return
        self._request = None
        # Of a rank that has not answered, only what it had entered is still known.
        entered = {
            rank: each
            for rank, each in states.items()
            if not each.entered.keys().isdisjoint(state.waits)
        }
        self._conclude(state, {**entered, **current}, waited, self._agreed)

    def _agreed(self, finding: Finding) -> Finding:
        with contextlib.suppress(ChannelError):
            mine = Report((finding,)).to_json()
            if (first := self._channel.offer("verdict", mine)) != mine:
                return Report.from_json(first).findings[0]
        return finding

    def _conclude(
        self, state: State, states: States, waited: float, agreed: Callable[[Finding], Finding]
    ) -> None:
        if hang := self._hang(state, states, waited):
            mine = hang_findings.finding(hang, states)
            finding = agreed(mine)
            self._host.stop(finding, is_own=finding is mine)
        elif waited >= self._timeout and not self._has_noted:
            self._has_noted = True
            collective = hangs.awaited(state, states)
            if collective and not self._host.ignores(wait := Hang("long-wait", collective)):
                self._host.note(hang_findings.finding(wait, states, waited))

    def _hang(self, state: State, states: States, waited: float) -> Hang | None:
        hang = hangs.proven(state, {**states, state.rank: state}, self._endings(waited))
        return None if hang is None or self._host.ignores(hang) else hang

    def _endings(self, waited: float) -> tuple[Ending, ...]:
        """A rank that has failed gets time to print its traceback, before a launcher stops it."""
        late: tuple[Ending, ...] = ("failed", "followed") if waited >= self._timeout else ()
        return ("ended", "killed", *late)

    def _states(self, keys: list[str]) -> States:
        states = {each.rank: each for each in map(State.from_data, self._channel.read_all(keys))}
        # A rank that was killed has told the store nothing.
        dead = {r: s for r, s in self._host.on_this_machine().items() if s.ending == "killed"}
        return {**states, **dead}
