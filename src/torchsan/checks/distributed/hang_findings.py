"""The finding for a hang or a long wait: whom to blame, and where each group of ranks is."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from torchsan.checks.distributed import records
from torchsan.checks.distributed.hang_messages import WORDS
from torchsan.checks.distributed.hangs import Hang, States
from torchsan.checks.distributed.parties import (
    Party,
    described,
    is_in,
    parties_of,
    waits,
)
from torchsan.checks.distributed.records import NEW_GROUP, Collective
from torchsan.findings import Finding, Place, Remark
from torchsan.findings.words import counted, ranks_named
from torchsan.render import terminal

MOST_PARTIES = 4
MOST_STORED = 8
LOOKED_AT = 2
"""How many collectives before the parting are kept for the HTML report."""


def finding(hang: Hang, states: States, waited: float = 0) -> Finding:
    parties = parties_of(hang, states)
    waiting = sorted((each for each in parties if each.collective), key=_blame)
    if hang.code != "collective-mismatch":
        waiting.sort(key=lambda party: not is_in(party, hang.collective))
    blamed = min(waiting, key=_blame) if hang.code == "deadlock" else waiting[0]
    others = sorted(
        (each for each in parties if each is not blamed),
        key=lambda each: not _is_opposed(each, blamed, hang),
    )
    parties = [blamed, *others]
    message, hint = WORDS[hang.code](hang, parties, waited)
    agreed = _agreed(hang, states, blamed)
    remarks = [_remark(party, party is blamed) for party in parties[:MOST_PARTIES]]
    if rest := [rank for party in parties[MOST_PARTIES:] for rank in party.ranks]:
        places = counted(len(parties) - MOST_PARTIES, "other place")
        remarks.append(Remark(ranks_named(rest), f"at {places}"))
    if agreed:
        last = agreed[-1]
        text = f"collective {last.number:,}, {described(last)}"
        remarks.append(Remark("last agreed", *_at(text, records.places_of(last.frames))))
    collective = blamed.collective or hang.collective
    verb = "got" if collective.op == NEW_GROUP else waits(blamed)  # It may have passed that.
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


def _is_opposed(party: Party, blamed: Party, hang: Hang) -> bool:
    if hang.code == "collective-mismatch":
        theirs, own = party.collective, blamed.collective
        return bool(theirs and own and is_in(party, hang.collective) and theirs.differs(own))
    if hang.ranks:
        return not set(hang.ranks).isdisjoint(party.ranks)
    return not is_in(party, hang.collective)


def _blame(party: Party) -> tuple[object, ...]:
    """The few are blamed before the many, and a barrier or DDP's gradients are seldom the cause."""
    collective = party.collective
    assert collective is not None
    usual = collective.op == "barrier", collective.issuer != "program"
    return party.words.startswith("elsewhere"), len(party.ranks), usual, party.ranks[0]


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
        "doing": described(collective),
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
