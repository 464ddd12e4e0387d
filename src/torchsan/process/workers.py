"""Keeps what is known of an error or a tensor as it passes from a worker to the main process."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchsan._compat import hooks, needs
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched
from torchsan.findings import SanitizerError


def install(monitor: Monitor) -> None:
    needs.require(needs.WORKERS)
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    undo.enter_context(patched(hooks.exception_wrapper(), "__init__", _wrap_error))
    undo.enter_context(patched(hooks.exception_wrapper(), "reraise", _reraise))
    reducers = hooks.process_reducers()
    reduce = reducers[torch.UntypedStorage]
    reducers[torch.UntypedStorage] = lambda storage: _with_tags(storage, reduce(storage))
    undo.callback(reducers.__setitem__, torch.UntypedStorage, reduce)


def _wrap_error(initialise: Callable[..., None]) -> Callable[..., None]:
    def keeping_finding(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        initialise(wrapper, *args, **kwargs)
        error = sys.exception()
        if isinstance(error, SanitizerError) and type(error) is wrapper.exc_type:
            wrapper.exc_type = error._plain_class
            wrapper.torchsan_finding = error.finding

    return keeping_finding


def _reraise(reraise: Callable[[Any], None]) -> Callable[[Any], None]:
    def with_finding(wrapper: Any) -> None:
        try:
            reraise(wrapper)
        except Exception as plain:
            monitor, finding = active(), getattr(wrapper, "torchsan_finding", None)
            if monitor is None or finding is None:
                raise
            raise monitor.session.ledger.error(finding, plain) from None

    return with_finding


def _with_tags(storage: Any, reduced: Any) -> Any:
    monitor = active()
    facts = monitor.tags.pack(storage) if monitor else None
    return (_rebuild, (*reduced, facts)) if facts else reduced


def _rebuild(rebuild: Callable[..., Any], arguments: Any, facts: dict[str, Any]) -> Any:
    storage = rebuild(*arguments)
    if (monitor := active()) and isinstance(storage, torch.UntypedStorage):
        monitor.tags.unpack(storage, facts)
    return storage
