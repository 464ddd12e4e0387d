"""Gets back a tensor of the op log: from its storage, or by running the ops that made it again."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchsan._compat import dispatch
from torchsan._compat.ops import STATISTICS
from torchsan._compat.tensors import tensors_in
from torchsan.core import preconditions, ranges
from torchsan.core.records import Entry, Logged, Slot, entry_of, output_number
from torchsan.core.tags import Tag

MOST_OPS = 4096
TOLERANCE = 0.01
"""Kernels that add in any order give other last bits."""


class Differs(Exception):
    """The operands do not give the logged result, so unseen code had written to one."""


def kept_storage(logged: Logged, slots: Tag[Slot]) -> UntypedStorage | None:
    """The storage, if it is still there and no op has written to it since."""
    storage = logged.kept() if isinstance(logged.kept, weakref.ref) else logged.kept
    if not isinstance(storage, UntypedStorage):
        return None
    last = sum((size - 1) * step for size, step in zip(logged.shape, logged.strides, strict=True))
    # FSDP frees a storage by resizing it.
    fits = (logged.offset + last + 1) * logged.dtype.itemsize <= storage.nbytes()
    return storage if fits and getattr(storage, slots.attribute, None) is logged.slot else None


def recomputed(wanted: list[Logged], slots: Tag[Slot]) -> list[Tensor] | None:
    """None if an op on the way is random, or an operand is gone whose op was not logged.

    Raises `Differs` if only the first of `wanted` comes out otherwise than it was logged.
    """
    plan = _plan(wanted, slots)
    if plan is None:
        return None
    needed = [*wanted, *(each for entry in plan.values() for each in _tensors(entry))]
    uses = Counter(each.slot for each in needed)
    made: dict[Slot | None, UntypedStorage] = {}

    def storage_of(logged: Logged) -> UntypedStorage:
        storage = made[logged.slot] if logged.slot in made else kept_storage(logged, slots)
        if storage is None:
            raise LookupError
        uses[logged.slot] -= 1
        if not uses[logged.slot]:
            made.pop(logged.slot, None)
        return storage

    try:
        for slot, entry in plan.items():
            result = _run(slot, entry, storage_of)
            if not _is_as_logged(result, slot):
                if slot is wanted[0].slot:
                    raise Differs
                return None
            made[slot] = result.untyped_storage()
        return [each.on(storage_of(each)) for each in wanted]
    except (LookupError, RuntimeError):  # Out of memory, too.
        return None


def _plan(wanted: list[Logged], slots: Tag[Slot]) -> dict[Slot, Entry] | None:
    """The ops to run, each after those that it needs."""
    plan: dict[Slot, Entry] = {}
    stack: list[tuple[Logged, Entry | None]] = [(each, None) for each in wanted]
    while stack:
        logged, entry = stack.pop()
        slot = logged.slot
        if slot in plan or (entry is None and kept_storage(logged, slots) is not None):
            continue
        if slot is None or slot.record is None or len(plan) + len(stack) > MOST_OPS:
            return None
        if entry is not None:
            plan[slot] = entry
            continue
        entry = entry_of(slot.record)
        if output_number(slot.record) is None or not _is_repeatable(entry):
            return None
        stack += [(logged, entry), *((each, None) for each in _tensors(entry))]
    return plan


def _is_repeatable(entry: Entry) -> bool:
    info = entry.info
    draws = entry.bound.get("dropout_p") if "dropout_p" in info.parameters else info.is_random
    return info.is_builtin and not (draws or info.is_arrival or info.is_foreach)


def _arguments(entry: Entry) -> dict[str, Any]:
    """A batch norm in training only updates its statistics, and can do without them."""
    unread = STATISTICS if entry.info.written and entry.bound.get("training") else ()
    return {name: None if name in unread else each for name, each in entry.bound.items()}


def _tensors(entry: Entry) -> Iterator[Logged]:
    for argument in _arguments(entry).values():
        items = argument if isinstance(argument, list) else [argument]
        yield from (each for each in items if isinstance(each, Logged))


def _run(slot: Slot, entry: Entry, storage_of: Callable[[Logged], UntypedStorage]) -> Tensor:
    info = entry.info

    def revived(argument: Any, is_written: bool) -> Any:
        if isinstance(argument, list):
            return [revived(each, is_written) for each in argument]
        if not isinstance(argument, Logged):
            return argument
        storage = storage_of(argument)
        return argument.on(_copy_of(storage) if is_written else storage)

    bound = {name: revived(each, name in info.written) for name, each in _arguments(entry).items()}
    if precondition := preconditions.table().get(info.op):
        keywords = dispatch.keyword_only(info.op)
        args = [each for name, each in bound.items() if name not in keywords]
        kwargs = {name: each for name, each in bound.items() if name in keywords}
        if not all(rule.holds() for rule in precondition.rules(*args, **kwargs)):
            raise LookupError  # The kernel would assert.
    assert slot.record is not None
    result = list(tensors_in(info.op(**bound)))[output_number(slot.record) or 0]
    logged = entry.result
    if (result.stride(), result.storage_offset()) != (logged.strides, logged.offset):
        raise LookupError
    return result


def _copy_of(storage: UntypedStorage) -> UntypedStorage:
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


def _is_as_logged(result: Tensor, slot: Slot) -> bool:
    if slot.low is None or slot.high is None:
        return True
    low, high = ranges.range_of(result)
    margin = TOLERANCE * max(filter(math.isfinite, (abs(slot.low), abs(slot.high))), default=0)
    return _is_near(low, slot.low, margin) and _is_near(high, slot.high, margin)


def _is_near(value: float, logged: float, margin: float) -> bool:
    return math.isnan(value) if math.isnan(logged) else math.isclose(value, logged, abs_tol=margin)
