"""While PyTorch's profiler records, the dispatch mode is off: it would count each op twice."""

from collections.abc import Callable
from contextlib import ExitStack

from torchsan._compat import needs, profiler
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched

PROFILED = "the results of ops while PyTorch's profiler recorded"


def install(monitor: Monitor) -> None:
    needs.require(needs.PROFILER)
    monitor.share(_patch)
    if profiler.is_recording():
        _switch(monitor, True)


def _patch(undo: ExitStack) -> None:
    undo.enter_context(patched(*profiler.switch(), _noticing))


def _noticing(switch: Callable[[bool], None]) -> Callable[[bool], None]:
    def noticed(on: bool) -> None:
        switch(on)
        if monitor := active():
            _switch(monitor, on)
            monitor.look()

    return noticed


def _switch(monitor: Monitor, on: bool) -> None:
    monitor.thread.profiled = on
    monitor.session.cannot_see(PROFILED)
