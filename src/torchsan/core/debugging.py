"""Lets `--pdb` open at a moment that has passed, with the variables of that moment."""

import sys
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple

from torchsan.findings import Place


class Frame(NamedTuple):
    place: Place
    globals: dict[str, Any]
    locals: dict[str, Any]


class Scene(NamedTuple):
    op: str
    frames: list[Frame]
    """The user's, outermost first."""


scenes: dict[object, Scene] = {}
"""By the cause of a finding."""


def capture(stack: Sequence[Place], op: str, operands: dict[str, Any]) -> Scene:
    """For a backward op `stack` is that of its forward, whose frames may have returned."""
    running = {
        (frame.f_code.co_filename, frame.f_code.co_name): frame
        for frame, _ in reversed(list(traceback.walk_stack(sys._getframe())))
    }
    frames = []
    for place in [each for each in stack if not each.library] or stack:
        frame = running.get((place.file, place.function or ""))
        names, own = (frame.f_globals, frame.f_locals) if frame else ({}, {})
        frames.append(Frame(place, names, {**own, "_operands": operands}))
    return Scene(op, frames)


def as_traceback(scene: Scene) -> TracebackType | None:
    """Frames that stand at the scene's lines. Only running code makes a frame, so each raises."""
    entry = None
    for place, names, own in reversed(scene.frames):
        code = compile("\n" * (place.line - 1) + "raise LookupError", place.file, "exec")
        try:
            exec(code.replace(co_name=place.function or "?"), names, own)
        except LookupError as error:
            made = error.__traceback__ and error.__traceback__.tb_next
            assert made is not None
            entry = TracebackType(entry, made.tb_frame, made.tb_lasti, place.line)
    return entry
