"""Words a hang, or a long wait: each group of ranks, its line and its collective."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchsan.checks.distributed import records
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.checks.distributed.records import NEW_GROUP, PAIRED, Collective, State
from torchsan.findings import Finding, Place, Remark
from torchsan.findings.words import counted, ranks_named
from torchsan.render import terminal

MOST_PARTIES = 4
MOST_STORED = 8
LOOKED_AT = 2
"""How many collectives before the parting are kept for the HTML report."""

_ISSUED = {
    "gradients": "DDP's `{}` of the gradients",
    "ddp": "DDP's own `{}`",
    "fsdp": "FSDP's `{}`",
}
_ENDED = {
    "ended": "ended",
    "failed": "failed",
    "followed": "stopped after another rank",
    "killed": "died",
}
_SAME_CALLS = (
    "every rank of a group must make the same collectives in the same order. If a condition such "
    "as `rank == 0` guards this one, move the call out of it, and keep only the printing or saving "
    "inside"
)
_SAME_STEPS = (
    "every rank must run the same number of backward passes. If the ranks have different numbers "
    "of batches, give each the same number{join}. If a rank skips a batch, let all skip it: "
    "`all_reduce` the condition first"
)
_SAME_GROUPS = (
    "call `new_group` on every rank, also on those that are not in it, with the same ranks and in "
    "the same order"
)
_JOIN = ", or put the loop under `with model.join():`"


class Party(NamedTuple):
    """Ranks that are at the same place."""

    ranks: list[int]
    state: State
    collective: Collective | None
    words: str
    """Without a verb, so that they fit one rank or several."""
    frames: list[Place]


def finding(hang: Hang, states: States, waited: float = 0) -> Finding:
    parties = _parties(hang, states)
    waiting = sorted((each for each in parties if each.collective), key=_blame)
    if hang.code != "collective-mismatch":
        waiting.sort(key=lambda party: not _is_in(party, hang.collective))
    blamed = min(waiting, key=_blame) if hang.code == "deadlock" else waiting[0]
    others = sorted(
        (each for each in parties if each is not blamed),
        key=lambda each: not _is_opposed(each, blamed, hang),
    )
    parties = [blamed, *others]
    message, hint = _WORDS[hang.code](hang, parties, waited)
    agreed = _agreed(hang, states, blamed)
    remarks = [_remark(party, party is blamed) for party in parties[:MOST_PARTIES]]
    if rest := [rank for party in parties[MOST_PARTIES:] for rank in party.ranks]:
        places = counted(len(parties) - MOST_PARTIES, "other place")
        remarks.append(Remark(ranks_named(rest), f"at {places}"))
    if agreed:
        last = agreed[-1]
        text = f"collective {last.number:,}, {_described(last)}"
        remarks.append(Remark("last agreed", *_at(text, records.places_of(last.frames))))
    collective = blamed.collective or hang.collective
    verb = "got" if collective.op == NEW_GROUP else _waits(blamed)  # It may have passed that.
    is_note = hang.code == "long-wait"
    return Finding(
        hang.code,
        "distributed",
        "note" if is_note else "error",
        message,
        hint,
        phase="backward" if collective.issuer == "gradients" else "forward",
        op=f"c10d.{collective.op}",
        location=next(iter(blamed.frames), None),
        stack=tuple(reversed(blamed.frames)),
        origin=next(iter(others[0].frames), None) if others else None,
        step=collective.step,
        rank=blamed.ranks[0],
        details={
            "sequence_number": collective.number,
            "ranks": [_stored(party) for party in parties[:MOST_STORED]],
            "agreed": [_stored_call(each) for each in agreed],
        },
        label=f"{ranks_named(blamed.ranks)} {verb} here",
        remarks=tuple(remarks),
    )


def _is_in(party: Party, collective: Collective) -> bool:
    return party.collective is not None and party.collective.key == collective.key


def _is_opposed(party: Party, blamed: Party, hang: Hang) -> bool:
    if hang.code == "collective-mismatch" and party.collective and blamed.collective:
        return _is_in(party, hang.collective) and party.collective.differs(blamed.collective)
    if hang.ranks:
        return not set(hang.ranks).isdisjoint(party.ranks)
    return not _is_in(party, hang.collective)


def _blame(party: Party) -> tuple[object, ...]:
    """The few are blamed before the many, and a barrier or DDP's gradients are seldom the cause."""
    collective = party.collective
    assert collective is not None
    usual = collective.op == "barrier", collective.issuer != "program"
    return party.words.startswith("elsewhere"), len(party.ranks), usual, party.ranks[0]


def _parties(hang: Hang, states: States) -> list[Party]:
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
        words = f"{prefix}in {_described(collective)}"
        if collective.op not in (*PAIRED, NEW_GROUP):
            name = collective.group.partition("/")[0]
            words += f", in group {name[:8]} ({ranks_named(collective.ranks)})"
    elif collective is not None and not has_gone:
        words = f"in {_described(collective)}"
    elif state.ending:
        cause = f" ({state.cause})" if state.cause else ""
        frames = state.frames
        words = _ENDED[state.ending] + cause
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


def _agreed(hang: Hang, states: States, blamed: Party) -> list[Collective]:
    """The last collectives of the group that every rank made alike, oldest first."""
    parted = blamed.collective or hang.collective
    members = [states[rank] for rank in parted.ranks if rank in states]

    def is_agreed(collective: Collective) -> bool:
        others = (each.entered.get(collective.key) for each in members if each is not blamed.state)
        return not any(each.is_behind(collective) for each in members) and not any(
            collective.differs(other) for other in others if other
        )

    earlier = (
        each
        for each in reversed(blamed.state.recent)
        if each.group == parted.group and each.number < parted.number and is_agreed(each)
    )
    return list(itertools.islice(earlier, LOOKED_AT))[::-1]


def _named(collective: Collective) -> str:
    return _ISSUED.get(collective.issuer, "`{}`").format(collective.op)


def _payload(collective: Collective) -> str:
    shape = tuple(collective.shape or ())
    return f"{collective.dtype} {shape}" if shape else f"one {collective.dtype}"


def _described(collective: Collective) -> str:
    words = _named(collective)
    if collective.op == NEW_GROUP:
        return f"{words} of {ranks_named(collective.ranks)}"
    if collective.dtype:
        words += f", {_payload(collective)}" if "of the" in words else f" of {_payload(collective)}"
    if collective.peer is not None:
        direction = "to" if collective.op in ("send", "reduce", "gather") else "from"
        words += f" {direction} rank {collective.peer}"
    return words


def _waits(party: Party) -> str:
    return "waits" if len(party.ranks) == 1 else "wait"


def _progress(party: Party) -> tuple[int, int]:
    moment = party.collective or party.state
    return moment.step, moment.batches


def _remark(party: Party, has_stack: bool) -> Remark:
    steps, batches = _progress(party)
    done = [counted(steps, "step")] * bool(steps)
    done += [counted(batches, "batch", "batches")] * bool(batches)
    words = party.words + (f", after {' and '.join(done)}" if done else "")
    if not has_stack and len(party.frames) > 1 and party.frames[1].function != "<module>":
        words += f", by way of {terminal.where(party.frames[1])}"
    return Remark(ranks_named(party.ranks), *_at(words, party.frames))


def _at(words: str, frames: Sequence[Place]) -> tuple[str, Place | None]:
    return (f"{words}, at", frames[0]) if frames else (words, None)


def _stored_call(collective: Collective) -> dict[str, Any]:
    place = next(iter(records.places_of(collective.frames)), None)
    return {
        "sequence_number": collective.number,
        "doing": _described(collective),
        **_stored_place(place),
    }


def _stored_place(place: Place | None) -> dict[str, Any]:
    stored = dataclasses.asdict(place) if place else {}
    return {name: stored.get(name) for name in ("file", "line", "source")}


def _stored(party: Party) -> dict[str, Any]:
    collective, (step, batches) = party.collective, _progress(party)
    return {
        "name": ranks_named(party.ranks),
        "count": len(party.ranks),
        "doing": party.words,
        "op": collective and collective.op,
        "shape": collective and collective.shape,
        "dtype": collective and collective.dtype,
        "step": step,
        "batch_count": batches,
        "stack": [_stored_place(place) for place in party.frames],
    }


def _mismatch(hang: Hang, parties: list[Party], waited: float) -> tuple[str, str]:
    (first, second), (one, other) = parties[:2], (each.collective for each in parties[:2])
    assert one is not None
    assert other is not None
    who, others = ranks_named(first.ranks), ranks_named(second.ranks)
    calls = "calls" if len(first.ranks) == 1 else "call"
    if one.op == NEW_GROUP:
        return f"{who} {calls} {_described(one)}, and {others} {_described(other)}", _SAME_GROUPS
    if (one.op != other.op and one.op not in PAIRED) or one.issuer != other.issuer:
        message = (
            f"{who} {_waits(first)} in {_named(one)} while {others} {_waits(second)} in "
            f"{_named(other)}"
        )
        return message, _hint_for_order([one, other])
    if one.op not in PAIRED and one.peer != other.peer:
        return (
            f"{who} {calls} {_named(one)} with rank {one.peer} as its root, and {others} with "
            f"rank {other.peer}",
            "pass the same `src` or `dst` on every rank: it names the root, and not the caller",
        )
    mine, theirs = _payload(one), _payload(other)
    if mine == theirs:
        mine, theirs = (f"room for {each.size} elements in all" for each in (one, other))
    partner = f"{others} {_named(other)}" if one.op in PAIRED else others
    message = f"{who} {calls} {_named(one)} with {mine}, and {partner} with {theirs}"
    if one.issuer != "program" or (one.op not in PAIRED and one.frames[:1] != other.frames[:1]):
        return message, _hint_for_order([one, other])
    if one.dtype != other.dtype:
        return message, "cast the tensor to one dtype on every rank before the call"
    if "gather" in one.op:
        return message, (
            "each rank must pass the same shape: gather the lengths first and pad to the longest, "
            "or use `dist.all_gather_object`"
        )
    return message, (
        "each rank must pass the same shape: send the size first, and make the tensor that size"
    )


def _hint_for_order(collectives: list[Collective]) -> str:
    issuers = {each.issuer for each in collectives}
    if collectives[0].op == NEW_GROUP:
        return _SAME_GROUPS
    if "fsdp" in issuers:
        return (
            "under FSDP each forward pass, backward pass and `state_dict()` is a collective: run "
            "it on every rank, through the same modules, on the same number of batches"
        )
    steps = _SAME_STEPS.format(join=_JOIN)
    if "ddp" in issuers and "gradients" not in issuers:
        return (
            "DDP's forward pass broadcasts the model's buffers, so every rank must call it. To "
            "evaluate on one rank, call `model.module`. If the ranks have different numbers of "
            f"batches, give each the same number{_JOIN}"
        )
    own = [each for each in collectives if each.issuer == "program" and each.op != "barrier"]
    if "gradients" in issuers:
        return f"{_SAME_CALLS}. Besides, {steps}" if own else steps
    if len({each.step for each in collectives}) > 1:
        return _SAME_STEPS.format(join="")
    return _SAME_CALLS


def _ended(hang: Hang, parties: list[Party], waited: float) -> tuple[str, str]:
    waiting, gone = parties[0], parties[1].state
    has = "has" if len(hang.ranks) == 1 else "have"
    message = (
        f"{ranks_named(waiting.ranks)} {_waits(waiting)} in {_named(hang.collective)} for "
        f"{ranks_named(hang.ranks)}, which {has} {_ENDED[gone.ending or 'ended']}"
    )
    if gone.ending == "killed":
        return message, (
            "the process ended with no Python exception. If the signal was SIGKILL, look for the "
            "out-of-memory killer in `dmesg` or the scheduler's log; for any other, set "
            "`PYTHONFAULTHANDLER=1` to get its traceback"
        )
    if gone.ending != "ended":
        return message, f"start from the traceback of rank {gone.rank}: this wait only follows"
    hint = _hint_for_order([hang.collective])
    return message, f"{hint}. If a rank stops early, let all stop: `all_reduce` the decision first"


def _deadlock(hang: Hang, parties: list[Party], waited: float) -> tuple[str, str]:
    message = f"{ranks_named(hang.ranks)} wait for each other, in calls that can never meet"
    if any(party.collective and party.collective.op == NEW_GROUP for party in parties):
        return message, _SAME_GROUPS
    if all(party.collective and party.collective.op in PAIRED for party in parties):
        return message, (
            "a `send` returns only once its `recv` is made: let one rank receive first, or post "
            "both with `dist.batch_isend_irecv`. Check also that peers and tags match"
        )
    return message, "pass the same `group` on every rank, and use the groups in the same order"


def _long_wait(hang: Hang, parties: list[Party], waited: float) -> tuple[str, str]:
    waiting = parties[0]
    has = "has" if len(waiting.ranks) == 1 else "have"
    absent = [rank for each in parties if not _is_in(each, hang.collective) for rank in each.ranks]
    return (
        f"{ranks_named(waiting.ranks)} {has} waited {waited:.0f} s in {_named(hang.collective)}"
        + (f" for {ranks_named(absent)}" if absent else ""),
        "the job goes on, since a slow rank may still come. If such waits are usual, raise "
        "`hang-timeout` in `[tool.torchsan]`",
    )


_WORDS = {
    "collective-mismatch": _mismatch,
    "rank-ended": _ended,
    "deadlock": _deadlock,
    "long-wait": _long_wait,
}
