"""The groups of ranks that are at one place in a hang, and the words for what each is doing."""

from typing import NamedTuple

from torchsan.checks.distributed import records
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.checks.distributed.records import NEW_GROUP, PAIRED, Collective, State
from torchsan.findings import Place
from torchsan.findings.words import ranks_named

_ISSUED = {
    "gradients": "DDP's `{}` of the gradients",
    "ddp": "DDP's own `{}`",
    "fsdp": "FSDP's `{}`",
}
ENDED = {
    "ended": "ended",
    "failed": "failed",
    "followed": "stopped after another rank",
    "killed": "died",
}


class Party(NamedTuple):
    """Ranks that are at the same place."""

    ranks: list[int]
    state: State
    collective: Collective | None
    words: str
    """Without a verb, so that they fit one rank or several."""
    frames: list[Place]


def is_in(party: Party, collective: Collective) -> bool:
    return party.collective is not None and party.collective.key == collective.key


def parties_of(hang: Hang, states: States) -> list[Party]:
    ranks = set(hang.collective.ranks)
    for rank in hang.ranks if hang.code == "deadlock" else ():
        ranks.update(states[rank].waiting_in[-1].ranks)
    parties: dict[object, Party] = {}
    for rank in sorted(ranks):
        party = _party(hang, states.get(rank), rank)
        parties.setdefault((party.words, *party.frames[:1]), party).ranks.append(rank)
    return list(parties.values())


def _party(hang: Hang, state: State | None, rank: int) -> Party:
    if state is None:
        words = "no answer: stopped, busy with other ranks, or run without torchsan"
        return Party([], State(rank), None, words, [])
    collective = state.entered.get(hang.collective.key)
    has_gone = hang.code == "rank-ended" and rank in hang.ranks
    if state.blocked and (collective is None or hang.code == "deadlock"):
        prefix = "elsewhere, " * (hang.code != "deadlock")
        collective = state.waiting_in[-1]
        words = f"{prefix}in {described(collective)}"
        if collective.op not in (*PAIRED, NEW_GROUP):
            name = collective.group.partition("/")[0]
            words += f", in group {name[:8]} ({ranks_named(collective.ranks)})"
    elif collective is not None and not has_gone:
        words = f"in {described(collective)}"
    elif state.ending:
        cause = f" ({state.cause})" if state.cause else ""
        frames = state.frames
        words = ENDED[state.ending] + cause
        if state.ending == "killed" and state.recent:
            words, frames = (
                f"{words}, last seen in `{state.recent[-1].op}`",
                state.recent[-1].frames,
            )
        return Party([], state, None, words, records.places_of(frames))
    else:
        words = "not there yet" if state.is_behind(hang.collective) else "past it"
        return Party([], state, None, words, records.places_of(state.frames))
    return Party([], state, collective, words, records.places_of(collective.frames))


def named(collective: Collective) -> str:
    return _ISSUED.get(collective.issuer, "`{}`").format(collective.op)


def payload(collective: Collective) -> str:
    shape = tuple(collective.shape or ())
    return f"{collective.dtype} {shape}" if shape else f"one {collective.dtype}"


def described(collective: Collective) -> str:
    words = named(collective)
    if collective.op == NEW_GROUP:
        return f"{words} of {ranks_named(collective.ranks)}"
    if collective.dtype:
        words += f", {payload(collective)}" if "of the" in words else f" of {payload(collective)}"
    if collective.peer is not None:
        direction = "to" if collective.op in ("send", "reduce", "gather") else "from"
        words += f" {direction} rank {collective.peer}"
    return words


def waits(party: Party) -> str:
    return "waits" if len(party.ranks) == 1 else "wait"
