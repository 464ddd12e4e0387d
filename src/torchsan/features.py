"""What a session is made of. Each feature is a module with `install(monitor)`."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchsan.core.session import Session

if TYPE_CHECKING:
    from torchsan.core.monitor import Monitor

FEATURES = {
    "intercept.overrides": "the index checks",
    "intercept.steps": "the checks around backward and the optimizer",
    "intercept.host_transfers": "the check of results that leave the program",
    "process.workers": "errors and origins from worker processes",
    "intercept.blind_spots": "the notice of compiled and scripted code",
    "checks.nonfinite.damage": "the NaN and Inf checks",
    "checks.nonfinite.updates": "the check of the loss and the gradients",
    "checks.kernel": "the checks for missing kernels",
    "checks.precision": "the precision checks",
    "checks.graph": "the graph checks",
    "checks.distributed": "the checks across ranks",
    "intercept.loaders": "the batch and rows of a finding",
    "repro": "reproducers",
    "intercept.mode": "the check of each op",
    "intercept.exact_results": "the plain last bits of a few ops",
    "watch": "level watch",
}


def equip(session: Session) -> None:
    from torchsan.core.monitor import Monitor

    session.monitor = Monitor(session)
    install(session.monitor)


def install(monitor: Monitor, modules: Iterable[str] = FEATURES) -> None:
    """A feature that does not fit this torch is left out, and the report says so."""
    for module in modules:
        with monitor.session.contained(FEATURES[module]):
            importlib.import_module(f"torchsan.{module}").install(monitor)
