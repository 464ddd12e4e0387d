"""SIGTERM ends the program as it would without torchsan, but after the report is written."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchsan.core.patches import patched

STATUS = 128 + signal.SIGTERM
PATIENCE_POLLS = 2

_signal: Any = sys.modules["_signal"]
"""`signal` calls into it, however the program has imported that module's functions."""


class Termination:
    """A handler that stands in for the default action. The program is told that there is none."""

    def __init__(self, close: Callable[[], object], report_now: Callable[[], object]) -> None:
        self._close = close
        self._report_now = report_now
        self._set, self._get = _signal.signal, _signal.getsignal
        self._is_on = False
        self._polls = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # The default action does nothing to process 1, as in a container.
        if threading.current_thread() is not threading.main_thread() or os.getpid() == 1:
            yield
            return
        self._is_on = True
        self._stand_in()
        if hasattr(os, "register_at_fork"):  # A child hands in each finding at once.
            os.register_at_fork(after_in_child=self._leave)
        try:
            with (
                patched(_signal, "signal", self._hidden),
                patched(_signal, "getsignal", self._hidden),
            ):
                yield
        finally:
            self._leave()

    def poll(self) -> None:
        """From another thread: the handler runs in the main one, which may be stuck in native code."""
        self._polls = self._polls + 1 if self._is_in_charge() and _has_arrived() else 0
        if self._polls >= PATIENCE_POLLS:
            try:
                self._report_now()
            finally:
                os._exit(STATUS)

    def _hidden(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def hidden(number: int, /, *handler: Any) -> Any:
            found = function(number, *handler)
            if handler and number == signal.SIGTERM:
                self._stand_in()
            return _signal.SIG_DFL if found == self._handle else found

        return hidden

    def _stand_in(self) -> None:
        if self._is_on and self._get(signal.SIGTERM) == _signal.SIG_DFL:
            self._set(signal.SIGTERM, self._handle)
            _reset_on_arrival()

    def _leave(self) -> None:
        self._is_on = False
        if self._is_in_charge():
            with contextlib.suppress(ValueError):  # Not in the main thread.
                self._set(signal.SIGTERM, _signal.SIG_DFL)

    def _is_in_charge(self) -> bool:
        return bool(self._get(signal.SIGTERM) == self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._leave()
        try:
            self._close()
        finally:
            os.kill(os.getpid(), number)


# Python tells other threads of a signal only through a file descriptor, which the program could
# close or reuse. So on Linux the handler is for one use, and the kernel shows when that is spent.
_SA_RESETHAND = 0x80000000


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


_HAS_ACTIONS = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64", "ppc64le")
_sigaction: Any = ctypes.CDLL(None).sigaction if _HAS_ACTIONS else lambda *_: None


def _action() -> _Action:
    _sigaction(signal.SIGTERM, None, ctypes.byref(action := _Action()))
    return action


def _reset_on_arrival() -> None:
    action = _action()
    action.flags |= _SA_RESETHAND
    _sigaction(signal.SIGTERM, ctypes.byref(action), None)


def _has_arrived() -> bool:
    """A library that sets the default action itself also clears the flag."""
    action = _action()
    return not action.handler and bool(action.flags & _SA_RESETHAND)
