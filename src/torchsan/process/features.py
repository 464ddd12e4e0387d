"""What a session is made of. Each feature is a module with `install(monitor)`."""

import functools
import importlib
from collections.abc import Callable, Collection

from torchsan.core import patches
from torchsan.core.session import Session
from torchsan.families import FAMILIES
from torchsan.process import new_processes, new_threads, passed_warnings

_AFTER_FAMILIES = {
    "torchsan.intercept.overrides": "the index checks",
    "torchsan.intercept.steps": "the checks around backward and the optimizer",
    "torchsan.intercept.host_transfers": "the check of results that leave the program",
    "torchsan.intercept.blind_spots": "the notice of compiled and scripted code",
    "torchsan.intercept.launches": "the notice of Triton kernels",
    "torchsan.intercept.profiling": "the pause while PyTorch's profiler runs",
    "torchsan.intercept.compiled": "the checks inside compiled regions",
    "torchsan.intercept.loaders": "the batch and rows of a finding",
    "torchsan.intercept.mode": "the check of each op",
    "torchsan.intercept.exact_results": "the plain last bits of a few ops",
    "torchsan.process.workers": "errors and origins from worker processes",
    "torchsan.repro": "reproducers",
    "torchsan.watch": "level watch",
}


def equip(session: Session) -> None:
    """Give an opening session every feature, as soon as the program has imported torch."""
    if session.settings.repro:
        importlib.import_module("torchsan.repro").attach(session)
    with_torch(session, install)


def with_torch(session: Session, then: Callable[[Session], None]) -> None:
    session.undo.enter_context(patches.shared(new_threads.follow))
    session.undo.enter_context(patches.shared(new_processes.follow))
    session.undo.enter_context(patches.shared(passed_warnings.follow))
    attach = functools.partial(session.attach, then)
    session.undo.enter_context(patches.when_imported("torch", attach))


def install(session: Session, only: Collection[str] | None = None) -> None:
    """A feature that does not fit this torch is left out, and the report says so."""
    from torchsan.core.monitor import Monitor

    monitor = session.monitor = session.monitor or Monitor(session)
    for module, words in {**FAMILIES, **_AFTER_FAMILIES}.items():
        if only is None or module in only:
            with session.contained(words):
                importlib.import_module(module).install(monitor)
