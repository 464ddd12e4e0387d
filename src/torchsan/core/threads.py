"""What each thread is doing, and the context for torchsan's own tensor work."""

import threading
from collections.abc import Callable

import torch

from torchsan._compat import autograd, dispatch, profiler
from torchsan.findings import Phase, SanitizerError


class ThreadState(threading.local):
    in_check = False
    """torchsan's own code is running, or a kernel whose arguments were checked."""
    in_optimizer = False
    looking = False
    """The dispatch mode is on."""
    inside = False
    """The thread is in an outermost call or a backward pass, so its ops are no glue."""
    resting = False
    """The dispatch mode is off for a stretch that needs no look at each op."""
    profiled = False
    """PyTorch's profiler is recording, and must not count torchsan's work."""

    def __init__(self, bug: Callable[[Exception], None]) -> None:
        self.bug = bug

    def phase(self) -> Phase:
        if autograd.in_backward():
            return "backward"
        return "optimizer" if self.in_optimizer else "forward"


class Checking:
    """For torchsan's own tensor work: unseen, unchecked, outside autograd, its bugs contained."""

    # A class, as a generator would cost `watch` a few percent on a small model.
    __slots__ = ("_before", "_functions", "_modes", "_profiler", "_thread")

    def __init__(self, thread: ThreadState) -> None:
        self._thread = thread

    def __enter__(self) -> None:
        thread = self._thread
        self._before = thread.in_check, torch.is_grad_enabled()
        thread.in_check = True
        dispatch.set_grad_enabled(False)
        self._functions = dispatch.without_torch_function()
        self._functions.__enter__()
        self._modes = dispatch.without_modes() if dispatch.mode_count() else None
        if self._modes is not None:
            self._modes.__enter__()
        self._profiler = profiler.unrecorded() if thread.profiled else None
        if self._profiler is not None:
            self._profiler.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._profiler is not None:
            self._profiler.__exit__(None, None, None)
        if self._modes is not None:
            self._modes.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)
        self._thread.in_check, with_grad = self._before
        dispatch.set_grad_enabled(with_grad)
        if isinstance(error, Exception) and not isinstance(error, SanitizerError):
            self._thread.bug(error)
            return True
        return False
