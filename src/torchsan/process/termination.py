"""SIGTERM ends the program as it would without torchsan, but after the report is written."""

import _thread
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

STATUS = 128 + signal.SIGTERM
PATIENCE_SECONDS = 1


class Termination:
    """Python runs a handler in the main thread, which may be stuck in a kernel or a collective.

    So a second thread hears of the signal too, and ends the process if the handler does not run.
    """

    def __init__(self, close: Callable[[], object], report_now: Callable[[], object]) -> None:
        self._close = close
        self._report_now = report_now

    def install(self) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return
        signal.signal(signal.SIGTERM, self._handle)
        signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        _replace_wakeup(-1, self._wakeup.fileno())
        if hasattr(os, "register_at_fork"):  # A child's signals must not end its parent.
            os.register_at_fork(after_in_child=lambda: _replace_wakeup(self._wakeup.fileno(), -1))
        # Not a `threading.Thread`, which the program could list and wait for.
        _thread.start_new_thread(self._listen, (signals,))

    def _is_in_charge(self) -> bool:
        """A framework that has set a handler of its own may call this one too, and wants to live."""
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_in_charge():
            signal.signal(number, signal.SIG_DFL)
            self._close()
            signal.raise_signal(number)

    def _listen(self, signals: socket.socket) -> None:
        while numbers := signals.recv(64):
            if signal.SIGTERM in numbers and self._is_in_charge():
                time.sleep(PATIENCE_SECONDS)
                if self._is_in_charge():
                    try:
                        self._report_now()
                    finally:
                        os._exit(STATUS)


def _replace_wakeup(old: int, new: int) -> None:
    """A process has one file to which Python writes each signal. Somebody else's stays."""
    if (found := signal.set_wakeup_fd(new)) != old:
        signal.set_wakeup_fd(found)
