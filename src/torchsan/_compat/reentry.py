"""What PyTorch switches off inside a dispatch mode, and a kernel that calls other ops still needs.

Without it `x.conj()` in such a kernel does nothing, and autocast does not reach its parts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchsan._compat import dispatch

_C: Any = torch._C
_CONJUGATE, _NEGATIVE = _C.DispatchKey.Conjugate, _C.DispatchKey.Negative


def honour_lazy_signs() -> None:
    """For the rest of this op, let `conj()` and its `imag` count. PyTorch resets it afterwards."""
    _C._dispatch_tls_set_dispatch_key_excluded(_CONJUGATE, False)
    _C._dispatch_tls_set_dispatch_key_excluded(_NEGATIVE, False)


def count_writes() -> None:
    """For the rest of this op, let its parts move versions. A foreach op leaves that to them."""
    _C._dispatch_tls_set_dispatch_key_excluded(_C.DispatchKey.ADInplaceOrView, False)


def under_callers_autocast(
    op: Any, callers: Sequence[str], kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """`kernel`, run with autocast as it would be without a mode."""
    # An op that autocast has a rule for runs with autocast off, and so does all that it calls.
    names = [op.name(), *(f"aten::{caller}" for caller in callers)]
    has_rule = _C._dispatch_has_kernel_for_dispatch_key
    keys = [key for key in _autocast_keys() if not any(has_rule(name, key) for name in names)]

    @dispatch.uncompiled
    def run(*args: Any, **kwargs: Any) -> Any:
        included = _C._dispatch_tls_local_include_set()
        excluded = _C._dispatch_tls_local_exclude_set()
        # This also makes each part take a snapshot of its own.
        with _C._RestorePythonTLSSnapshot():
            for key in keys:
                if not _C._dispatch_tls_is_dispatch_key_excluded(key):
                    excluded = excluded.remove(key)
            with _C._ForceDispatchKeyGuard(included, excluded):
                return kernel(*args, **kwargs)

    return run


@functools.cache
def _autocast_keys() -> list[Any]:
    names = (f"Autocast{backend}" for backend in dispatch.backend_keys())
    return [key for name in names if (key := _C._parse_dispatch_key(name)) is not None]
