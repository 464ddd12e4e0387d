"""Memory that is read before anything wrote it, whatever numbers it held.

Much is written with no op: through NumPy, by a collective, in compiled code. So new memory gets a few
known bytes at each end, and counts as unwritten only while they are still there.
"""

import ctypes
import dataclasses
from os.path import basename
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd
from torchsan._compat.ops import CASTS, REPLACERS, STATISTICS, UNWRITTEN, OpInfo
from torchsan._compat.tensors import covers_storage, is_plain
from torchsan.checks.nonfinite import other_causes
from torchsan.checks.nonfinite.tracker import SourceFound
from torchsan.checks.nonfinite.writes import INITIALISERS
from torchsan.core import events, places
from torchsan.core.flows import Flow
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import Remark

STAMP = bytes.fromhex("5b01a7023901c302")
"""Tiny positive numbers in every float dtype."""
COPIES = CASTS | {"clone", "_pin_memory"}
SUMS = frozenset(("add", "sub", "addmm", "addcmul", "index_add", "scatter_add", "lerp"))
SELECTORS = frozenset(("embedding", "index", "index_select", "gather", "repeat"))
"""The ops that only move values, and whose result is nothing but their operand's."""


class Garbage(NamedTuple):
    site: Site
    op: str
    reader: tuple[str, Site] | None = None
    """The first op that computed with it. None on the memory itself."""


class Unwritten:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._flow: Flow[Garbage] = Flow(monitor, "unwritten", _reads_or_writes, self._passed)
        self._in_loss: tuple[Garbage, Site] | None = None
        self._target = 0
        """The id of unwritten memory that the running op adds to, and whose stamp it overwrites."""
        monitor.rules.before(_accumulates, self._before_sum)
        monitor.rules.after(UNWRITTEN, self._allocated)
        monitor.rules.after(["_local_scalar_dense"], self._item)
        on = monitor.events.subscribe
        on(events.ValueRead, self._read)
        on(events.BackwardStarts, self._before_backward)
        on(events.UpdateEnded, self._after_update)
        on(SourceFound, self._found)

    def _allocated(self, call: Call) -> None:
        values, site = call.values, call.site
        if values is None or site is None or not self._can_stamp(values):
            return
        # PyTorch's own scratch, as in dropout, is written at once. Its fill with NaN is left alone.
        if not _is_scratch(site) and not torch.are_deterministic_algorithms_enabled():
            _stamp(values)
            self._flow.set(values, Garbage(site, call.info.label))

    def _can_stamp(self, values: Tensor) -> bool:
        return (
            is_plain(values)
            and values.is_cpu
            and values.is_floating_point()
            and values.untyped_storage().nbytes() >= 4
            and not self._monitor.log.defers(values)
        )

    def _passed(self, call: Call, operand: Tensor, garbage: Garbage) -> Garbage | None:
        info, bound = call.info, call.bound
        is_target = id(operand) == self._target and _accumulates(info)
        if garbage.reader is None and not is_target and not _has_stamp(operand):
            self._flow.drop(operand)
            return None
        if not _is_read(info, bound, operand):
            return None
        if garbage.reader is not None:
            return garbage
        if info.name in COPIES:
            result = call.result
            if not (self._can_stamp(result) and covers_storage(result) and covers_storage(operand)):
                return None
            _stamp(result)
            return garbage
        # A view of a parameter, such as its first rows, is written with the rest or not at all.
        is_whole = covers_storage(operand) or operand.requires_grad
        reader = info.name, self._monitor.sites.here()
        return garbage._replace(reader=reader) if is_whole else None

    def _before_sum(self, call: Call) -> None:
        target = call.args[0]
        self._target = id(target) if self._flow.get(target) and _has_stamp(target) else 0

    def _item(self, call: Call) -> None:
        if self._flow.get(call.args[0]):
            self._read(events.ValueRead(call.args[0], "python"))

    def _read(self, event: events.ValueRead) -> None:
        if (garbage := self._flow.get(event.tensor)) is None:
            return
        if garbage.reader is None:  # It is only looked at, or handed to NumPy to be filled.
            self._flow.drop(event.tensor)
        elif not (site := self._monitor.sites.here()).is_in_package:
            self._warn(garbage, event.words, site)

    def _before_backward(self, event: events.BackwardStarts) -> None:
        """A dry run on `torch.empty` may go this far, but makes no update."""
        if (garbage := self._flow.among(event.roots)) and garbage.reader:
            self._in_loss = garbage, self._monitor.sites.here()

    def _after_update(self, event: events.UpdateEnded) -> None:
        if self._in_loss is not None:
            self._warn(self._in_loss[0], "the loss", self._in_loss[1])
        self._in_loss = None
        self._flow.clear()

    def _warn(self, garbage: Garbage, words: str, site: Site) -> None:
        assert garbage.reader is not None
        name, reader = garbage.reader
        remarks = (
            Remark("read", f"`{name}` reads it at", reader.location),
            Remark("damage", f"what the memory held reaches {words}, at", site.location),
        )
        fault = other_causes.never_written(None, name)
        fault = dataclasses.replace(fault, severity="warning", remarks=remarks)
        self._monitor.reporter.send(Draft(fault, garbage.site, garbage.op, "forward"))

    def _found(self, event: SourceFound) -> None:
        """Large leftovers overflow in a later op, which is not to blame."""
        garbage = self._flow.among(event.bound)
        if garbage is not None and garbage.reader is not None:
            source = event.source
            source.fault = other_causes.never_written(None, garbage.reader[0])
            source.hop = source.hop._replace(site=garbage.site, op=garbage.op)


def _reads_or_writes(info: OpInfo) -> bool:
    return not (info.is_idle or info.is_allocation or info.is_arrival)


def _accumulates(info: OpInfo) -> bool:
    return info.name in SUMS and info.written == ("self",) and not info.is_foreach


def _is_scratch(site: Site) -> bool:
    file = site.innermost_file
    return autograd.in_backward() or ("functional" in basename(file) and places.is_library(file))


def _is_read(info: OpInfo, bound: dict[str, object], operand: Tensor) -> bool:
    """Whether all of the result is sure to depend on the operand's values."""
    name = info.name
    names = {key for key, value in bound.items() if value is operand} - set(info.outs)
    if bound.get("training"):
        names -= set(STATISTICS)
    overwrites = name in INITIALISERS or info.is_random or name in ("eye", "arange", "linspace")
    if overwrites or info.takes_only_sizes or bound.get("beta") == 0:
        names -= {"self"}
    if not info.is_builtin or name in REPLACERS or info.is_foreach:
        return False
    if info.moved and name not in COPIES | SELECTORS:
        return False
    other = bound.get("other")
    return bool(names) and not (name == "mul" and isinstance(other, int | float) and other == 0)


def _ends(tensor: Tensor) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    size = min(len(STAMP), storage.nbytes() // 2) if storage.nbytes() >= 8 else storage.nbytes()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes() - size, size


def _stamp(tensor: Tensor) -> None:
    first, last, size = _ends(tensor)
    ctypes.memmove(first, STAMP, size)
    ctypes.memmove(last, STAMP, size)


def _has_stamp(tensor: Tensor) -> bool:
    first, last, size = _ends(tensor)
    if not (size and tensor.is_cpu):
        return False
    return ctypes.string_at(first, size) == ctypes.string_at(last, size) == STAMP[:size]
