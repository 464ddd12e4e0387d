"""torchsan's one thread. It takes no signal, and is gone while the process forks."""

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchsan.core.patches import patched

POLL_SECONDS = 0.5
MOST_WAITS = 1000


class Background:
    """Calls each task twice a second."""

    def __init__(self, tasks: Sequence[Callable[[], object]]) -> None:
        self._tasks = tasks
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._stop, self._stopped = threading.Event(), threading.Event()
        self._due = time.monotonic() + POLL_SECONDS
        self._native_id = 0
        self._is_wanted = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name in ("fork", "forkpty"):
                if hasattr(os, name):
                    undo.enter_context(patched(os, name, self._paused))
            self._start()
            try:
                yield
            finally:
                self._is_wanted = False
                if os.getpid() == self._pid:
                    self._stop.set()

    def _start(self) -> None:
        self._stop.clear()
        self._stopped.set()
        # Not a `threading.Thread`, which the program could list and wait for.
        with _signals_blocked(), contextlib.suppress(RuntimeError):  # No thread is to be had.
            _thread.start_new_thread(self._run, (started := threading.Event(),))
            started.wait()

    def _run(self, started: threading.Event) -> None:
        self._native_id = threading.get_native_id()
        self._stopped.clear()
        started.set()
        try:
            while not self._stop.wait(max(0, self._due - time.monotonic())):
                for task in self._tasks:
                    task()
                self._due = time.monotonic() + POLL_SECONDS
        finally:
            self._stopped.set()

    def _paused(self, fork: Callable[[], Any]) -> Callable[[], Any]:
        """From 3.12 on, Python warns of a fork in a process that has a second thread."""

        def alone() -> Any:
            if os.getpid() != self._pid:
                return fork()
            with self._lock:
                self._join()
                try:
                    return fork()
                finally:
                    if os.getpid() == self._pid and self._is_wanted:
                        self._start()

        return alone

    def _join(self) -> None:
        self._stop.set()
        self._stopped.wait()
        for _ in range(MOST_WAITS):  # The system lists a thread a little longer than Python does.
            if not os.path.exists(f"/proc/self/task/{self._native_id}"):
                break
            time.sleep(0.0001)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A new thread inherits this, so a signal that the program blocks is not delivered to it."""
    with contextlib.ExitStack() as undo:
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield
