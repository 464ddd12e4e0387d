"""The frames of an exception or of the running code, and what an expression in one of them loads."""

import dis
import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchsan._compat import bytecode
from torchsan.core import places

Entry = tuple[FrameType, int]
"""A frame, and the offset of its instruction."""
_LOADS = re.compile(r"LOAD_(FAST|NAME|GLOBAL|DEREF)")


def of_traceback(entry: TracebackType | None) -> list[Entry]:
    """Outermost first."""
    entries = []
    while entry is not None:
        entries.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return entries


def of_error(error: BaseException) -> list[Entry]:
    """The same without torchsan's own."""
    return of_traceback(places.without_own_frames(error.__traceback__))


def running() -> Iterator[FrameType]:
    """From the caller outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def instructions(frame: FrameType, offset: int) -> list[dis.Instruction]:
    """Those of the frame's code, up to the one at `offset`."""
    return [each for each in bytecode.instructions(frame.f_code) if each.offset <= offset]


def loaded_by(frame: FrameType, offset: int) -> Iterator[tuple[str, Any]]:
    """The variables and attributes that one expression loads. No code of the program's runs."""
    before = instructions(frame, offset)
    if not before:  # The frame of a Cython function.
        return
    # The names that a tuple is unpacked into have a span of their own.
    span = before[-2 if before[-1].opname == "UNPACK_SEQUENCE" else -1].positions
    if span is None or span.col_offset is None:
        return
    variables, name, value = {**frame.f_globals, **frame.f_locals}, "", None
    for each in bytecode.within(before, span):
        if _LOADS.match(each.opname):
            name, value = each.argval, variables.get(each.argval)
            yield name, value
        elif each.opname == "LOAD_ATTR" and not isinstance(value, Tensor):
            name, value = f"{name}.{each.argval}", _attribute(value, each.argval)
            yield name, value


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, Module) and name not in vars(owner):
        held = owner.named_parameters(recurse=False), owner.named_buffers(recurse=False)
        return {**dict(held[0]), **dict(held[1]), **dict(owner.named_children())}.get(name)
    return inspect.getattr_static(owner, name, None)
