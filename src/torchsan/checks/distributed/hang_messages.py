"""The message and the hint for each kind of hang."""

from torchsan.checks.distributed.hangs import Hang
from torchsan.checks.distributed.parties import (
    ENDED,
    Party,
    described,
    is_in,
    named,
    payload,
    waits,
)
from torchsan.checks.distributed.records import NEW_GROUP, PAIRED, Collective
from torchsan.findings.words import ranks_named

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


def _mismatch(hang: Hang, parties: list[Party], waited: float) -> tuple[str, str]:
    (first, second), (one, other) = parties[:2], (each.collective for each in parties[:2])
    assert one is not None
    assert other is not None
    who, others = ranks_named(first.ranks), ranks_named(second.ranks)
    calls = "calls" if len(first.ranks) == 1 else "call"
    if one.op == NEW_GROUP:
        return f"{who} {calls} {described(one)}, and {others} {described(other)}", _SAME_GROUPS
    if (one.op != other.op and one.op not in PAIRED) or one.issuer != other.issuer:
        message = (
            f"{who} {waits(first)} in {named(one)} while {others} {waits(second)} in {named(other)}"
        )
        return message, _hint_for_order([one, other])
    if one.op not in PAIRED and one.peer != other.peer:
        return (
            f"{who} {calls} {named(one)} with rank {one.peer} as its root, and {others} with "
            f"rank {other.peer}",
            "pass the same `src` or `dst` on every rank: it names the root, and not the caller",
        )
    mine, theirs = payload(one), payload(other)
    if mine == theirs:
        mine, theirs = (f"room for {each.size} elements in all" for each in (one, other))
    partner = f"{others} {named(other)}" if one.op in PAIRED else others
    message = f"{who} {calls} {named(one)} with {mine}, and {partner} with {theirs}"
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
        f"{ranks_named(waiting.ranks)} {waits(waiting)} in {named(hang.collective)} for "
        f"{ranks_named(hang.ranks)}, which {has} {ENDED[gone.ending or 'ended']}"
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
    absent = [rank for each in parties if not is_in(each, hang.collective) for rank in each.ranks]
    return (
        f"{ranks_named(waiting.ranks)} {has} waited {waited:.0f} s in {named(hang.collective)}"
        + (f" for {ranks_named(absent)}" if absent else ""),
        "the job goes on, since a slow rank may still come. If such waits are usual, raise "
        "`hang-timeout` in `[tool.torchsan]`",
    )


WORDS = {
    "collective-mismatch": _mismatch,
    "rank-ended": _ended,
    "deadlock": _deadlock,
    "long-wait": _long_wait,
}
