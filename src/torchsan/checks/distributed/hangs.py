"""Decides from the ranks' states whether a wait can never end. A slow rank proves nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torchsan.checks.distributed.records import PAIRED, Collective, Ending, State
from torchsan.core.ignoring import covers

States = Mapping[int, State]

_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")


class Hang(NamedTuple):
    code: str
    collective: Collective
    """Where the ranks part."""
    ranks: Sequence[int] = ()
    """Those that have ended, or those that wait for each other in this order."""

    def is_ignored(self, by_settings: Collection[str]) -> bool:
        return covers({*self.collective.silenced, *by_settings}, self.code)


def proven(waiter: State, states: States, endings: Collection[Ending]) -> Hang | None:
    """Why the waiter can never go on, if it cannot. `endings` are those that count."""
    for collective in waiter.waiting_in:
        # A program may post a receive that it never needs.
        if collective.op in PAIRED and collective.tracked and not _blocks(waiter, collective):
            continue
        if hang := _mismatch(waiter, collective, states) or _ended(collective, states, endings):
            return hang
    return _cycle(waiter, states)


def in_the_past(states: States, endings: Collection[Ending]) -> Hang | None:
    """The same for a job that has crashed, in which no rank can say where it waits."""
    cut_off = [each for _, each in sorted(states.items()) if each.ending != "ended"]
    pairs = [(state, collective) for state in cut_off for collective in state.collectives]
    mismatches = (_mismatch(state, collective, states) for state, collective in pairs)
    ends = (_ended(collective, states, endings) for _, collective in pairs)
    return next(filter(None, mismatches), None) or next(filter(None, ends), None)


def is_suspect(waiter: State, neighbours: States, endings: Collection[Ending]) -> bool:
    """Whether what the next rank of each group says is a reason to read every state."""
    if proven(waiter, {**neighbours, waiter.rank: waiter}, endings):
        return True
    return waiter.blocked and any(
        each.blocked and each.rank in last.ranks and each.is_behind(last)
        for last in waiter.waiting_in[-1:]
        for each in neighbours.values()
    )


def awaited(waiter: State, states: States) -> Collective | None:
    """The first collective that it is known to wait in."""
    for collective in waiter.waiting_in:
        members = (states.get(rank) or State(rank) for rank in collective.ranks)
        if collective.tracked or any(each.is_behind(collective) for each in members):
            return collective
    return None


def _blocks(state: State, collective: Collective) -> bool:
    return state.blocked and state.waits[-1] == collective.key


def _mismatch(state: State, collective: Collective, states: States) -> Hang | None:
    for rank in _known(collective, states):
        other = states[rank].entered.get(collective.key)
        is_counted = collective.op not in PAIRED or states[rank].counts_pairs
        if rank != state.rank and other and is_counted and collective.differs(other):
            return Hang("collective-mismatch", collective)
    return None


def _ended(collective: Collective, states: States, endings: Collection[Ending]) -> Hang | None:
    members = (states[rank] for rank in _known(collective, states))
    gone = [each.rank for each in members if each.ending in endings and each.is_behind(collective)]
    return Hang("rank-ended", collective, gone) if gone else None


def _known(collective: Collective, states: States) -> list[int]:
    return [rank for rank in sorted(states) if rank in collective.ranks]


def _cycle(start: State, states: States) -> Hang | None:
    """Ranks that are each inside a call which needs the next, and which the next has not made."""
    if not start.blocked:
        return None
    paths, frontier, searched = {start.rank: [start.rank]}, [start], set()
    for state in frontier:
        collective = state.waiting_in[-1]
        needed = _needed(state.rank, collective)
        if start.rank in needed and start.is_behind(collective):
            return Hang("deadlock", start.waiting_in[-1], paths[state.rank])
        if (collective.key, len(needed)) in searched:
            continue
        searched.add((collective.key, len(needed)))
        for other in filter(None, map(states.get, needed)):
            if other.rank not in paths and other.blocked and other.is_behind(collective):
                paths[other.rank] = [*paths[state.rank], other.rank]
                frontier.append(other)
    return None


def _needed(rank: int, collective: Collective) -> Sequence[int]:
    """The ranks without which this one's call cannot return."""
    if collective.peer is None or (collective.op in _TO_ROOT and collective.peer == rank):
        return collective.ranks
    is_enough = collective.op in (*PAIRED, *_FROM_ROOT) or len(collective.ranks) == 2
    if collective.peer == rank:
        return collective.ranks if len(collective.ranks) == 2 else ()
    return [collective.peer] if is_enough else ()
