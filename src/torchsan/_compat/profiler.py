"""PyTorch's profiler: when it records, and work that it must not record."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch


class _ThisThread(threading.local):
    is_hidden = False


_thread = _ThisThread()


def switch() -> tuple[Any, str]:
    """Called with True as a profiler starts to record, and with False once it has stopped."""
    return torch.autograd.profiler, "_set_is_profiler_enabled"


def is_recording() -> bool:
    return torch.autograd._profiler_enabled()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    was_hidden, _thread.is_hidden = _thread.is_hidden, True
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        _thread.is_hidden = was_hidden
        torch.autograd._enable_record_function(not was_hidden)
