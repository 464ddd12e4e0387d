"""Notices `math.isnan`, `np.nanmean` and the like being called on a non-finite value.

The functions are wrapped only from the moment that such a value could reach Python until it is
settled, so a program that has none never meets the wrappers.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NamedTuple

import wrapt

from torchsan._compat import bytecode, dispatch
from torchsan.core import frames, places
from torchsan.core.monitor import active

_TESTS = ("isnan", "isinf", "isfinite")
_NUMPY_ONLY = ("nan_to_num", "nanmax", "nanmin")
"""NumPy's other `nan...` functions call `np.isnan` on their operand."""


class TestedInPython(NamedTuple):
    pass


def patch(undo: ExitStack) -> None:
    numpy = sys.modules.get("numpy")
    pandas = sys.modules.get("pandas.core.dtypes.missing")  # `dropna` and the like go through it.
    tables = [(math, _TESTS), (numpy, _TESTS + _NUMPY_ONLY), (pandas, ("_isna",))]
    homes = [(vars(module), name) for module, names in tables if module for name in names]
    tests = {id(table[name]) for table, name in homes if name in table}
    # After `from math import isnan`, the program has a name of its own for it.
    for table in [table for table, _ in homes] + [frame.f_globals for frame in _own_frames()]:
        for name, original in list(table.items()):
            if id(original) in tests:
                # A proxy, as NumPy's are ufuncs, with methods and attributes of their own.
                table[name] = wrapt.FunctionWrapper(original, _noticed)
                undo.callback(table.__setitem__, name, original)


def is_under_way() -> bool:
    """Whether the running code computes a test's argument, as in `math.isnan(model(x).item())`.

    That function was looked up before it could be wrapped.
    """
    modules = filter(None, (math, sys.modules.get("numpy")))
    tests = [vars(module).get(name) for module in modules for name in _TESTS + _NUMPY_ONLY]
    for frame in _own_frames():
        for name, *attributes in _enclosing_calls(frame.f_code, frame.f_lasti):
            callee = frame.f_globals.get(name)
            for attribute in attributes:
                callee = getattr(callee, attribute, None) if inspect.ismodule(callee) else None
            if callee is not None and any(callee is test for test in tests):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _enclosing_calls(code: CodeType, offset: int) -> list[list[str]]:
    """The dotted global names of the calls whose arguments hold the instruction at `offset`."""
    steps = [(each, each.positions) for each in bytecode.instructions(code)]
    spans = [(s, (p.lineno, p.col_offset), (p.end_lineno, p.end_col_offset)) for s, p in steps if p]
    known: list[Any] = [each for each in spans if None not in each[1]]
    before = [each for each in known if each[0].offset <= offset]
    calls = []
    for step, start, end in known[len(before) :] if before else ():
        if step.opname in bytecode.CALLS and start < before[-1][1] and before[-1][2] < end:
            loads = (s for s, at, _ in before if at == start and s.opname.startswith("LOAD_"))
            calls.append([str(each.argval) for each in loads])
    return [names for names in calls if names]


def may_be_unseen() -> bool:
    """Whether running code compares a variable with itself: a test that calls no function."""
    return any(_compares_with_itself(frame.f_code) for frame in _own_frames())


def _own_frames() -> list[FrameType]:
    return [frame for frame in frames.running() if not places.is_library(frame.f_code.co_filename)]


@functools.lru_cache(maxsize=256)
def _compares_with_itself(code: CodeType) -> bool:
    steps = bytecode.instructions(code)
    for left, right, use in zip(steps, steps[1:], steps[2:], strict=False):
        is_twice = (left.opname, left.argval) == (right.opname, right.argval)
        if use.opname == "COMPARE_OP" and is_twice and left.opname.startswith("LOAD_"):
            return True
    return any(_compares_with_itself(each) for each in code.co_consts if isinstance(each, CodeType))


@dispatch.uncompiled
def _noticed(test: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    result = test(*args, **kwargs)
    monitor, caller = active(), sys._getframe(1).f_globals.get("__name__", "")
    # PyTorch tests the numbers of a tensor that it prints.
    if monitor is not None and args and caller.partition(".")[0] not in ("torch", "torchsan"):
        with monitor.checking():
            if _is_nonfinite(args[0]):
                monitor.events.notify(TestedInPython())
    return result


def _is_nonfinite(value: Any) -> bool:
    if hasattr(value, "isfinite"):  # A tensor.
        return not value.isfinite().all()
    if (numpy := sys.modules.get("numpy")) is None:
        return isinstance(value, float) and not math.isfinite(value)
    array = numpy.asarray(value)
    return array.dtype.kind in "fc" and not numpy.isfinite(array).all()
