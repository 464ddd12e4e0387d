"""Bytes in use on the host and on the accelerator. Each reading takes microseconds, and no sync."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import torch

_PROBE = 1 << 20
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


def _resident() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    if sys.platform != "darwin":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def _host_gauge() -> Callable[[], int]:
    """What glibc has handed out, if tensors come from there. Resident size counts freed blocks."""
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return _resident
    mallinfo.restype = _Mallinfo

    def allocated() -> int:
        info = mallinfo()
        return info.uordblks + info.hblkhd

    before = allocated()
    probe = torch.UntypedStorage(_PROBE, device="cpu")
    return allocated if allocated() - before >= probe.nbytes() / 2 else _resident


def on_host() -> int:
    return _host_gauge()()


def on_device() -> int | None:
    """None until the program has used an accelerator: asking must not start one."""
    accelerator = torch.accelerator.current_accelerator()
    module = getattr(torch, accelerator.type, None) if accelerator else None
    if not (hasattr(module, "memory_allocated") and getattr(module, "is_initialized", bool)()):
        return None
    return module.memory_allocated()  # type: ignore[union-attr]
