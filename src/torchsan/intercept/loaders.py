"""Sees each batch that a DataLoader hands out."""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchsan._compat import dispatch, hooks
from torchsan.core.batches import Batch, Epoch, Loader, size_of
from torchsan.core.events import BackwardEnded, BatchFetched
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched

KEPT_SIZES = 64

_epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()


def install(monitor: Monitor) -> None:
    monitor.share(_patch)
    monitor.events.subscribe(BackwardEnded, lambda event: _count_backward(monitor))


def _patch(undo: ExitStack) -> None:
    undo.enter_context(patched(hooks.loader_iterator(), "__next__", _next))


def _count_backward(monitor: Monitor) -> None:
    if monitor.batches.epoch is not None:
        monitor.batches.epoch.backward_passes += 1


def _next(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @dispatch.uncompiled
    def noticed(iterator: Any) -> Any:
        monitor = active()
        state = None
        if monitor is not None:
            with monitor.session.contained("the batch and rows of a finding"):
                state = hooks.loader_state(iterator)
        if monitor is None or state is None:
            return fetch(iterator)
        dataset, handed_out = state
        epoch = _epochs.get(iterator)
        if epoch is None or handed_out == 0:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            loader = Loader(*hooks.loader_settings(iterator))
            epoch = _epochs[iterator] = Epoch(caller.startswith("accelerate."), loader)
        batches = monitor.batches
        batches.epoch, batches.pinned = epoch, Batch(handed_out, None)
        monitor.look()
        try:
            batch = fetch(iterator)
        except StopIteration:
            batches.epoch = epoch if epoch.reads_ahead else None
            raise
        finally:
            batches.pinned = None
            monitor.look()
        epoch.fetched = handed_out + 1
        epoch.sizes = (*epoch.sizes[-KEPT_SIZES:], size_of(batch))
        monitor.events.publish(BatchFetched(dataset, batch))
        return batch

    return noticed
