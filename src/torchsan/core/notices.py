"""Wrappers for `patched` that tell the active monitor of a call which runs no op."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from torchsan._compat import dispatch
from torchsan.core.monitor import active

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


def before(check: Callable[..., None]) -> Wrap:
    """First call `check` with the monitor and the function's arguments."""
    return _first(_check, check)


def announcing(event: Callable[..., object]) -> Wrap:
    """First make an event of the function's arguments. Its handlers run in the caller's state."""
    return _first(_notify, event)


def after(check: Callable[..., None]) -> Wrap:
    """Then call `check` with the monitor, the result and the arguments."""

    def wrap(function: Function) -> Function:
        def noticed(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not is_compiling():
                _check(check, (result, *args), kwargs)
            return result

        return dispatch.uncompiled(noticed, callees=False)

    return wrap


def _first(tell: Callable[[Function, Any, Any], None], listener: Function) -> Wrap:
    def wrap(function: Function) -> Function:
        def noticed(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                tell(listener, args, kwargs)
            return function(*args, **kwargs)

        return dispatch.uncompiled(noticed, callees=False)

    return wrap


@dispatch.uncompiled
def _check(check: Function, args: Any, kwargs: Any) -> None:
    if monitor := active():
        with monitor.checking():
            check(monitor, *args, **kwargs)


@dispatch.uncompiled
def _notify(event: Function, args: Any, kwargs: Any) -> None:
    if monitor := active():
        monitor.events.notify(event(*args, **kwargs))
