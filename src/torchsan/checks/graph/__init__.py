"""Hooks in PyG and DGL, set when the program imports them. torchsan imports neither."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchsan._compat import hooks
from torchsan.checks.graph import (
    dgl_failures,
    dgl_hooks,
    pyg_caches,
    pyg_failures,
    pyg_history,
    pyg_hooks,
    sparse,  # noqa: F401 (it files preconditions)
)
from torchsan.core.events import OperandsRefused, ProgramFailed
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched, when_imported

# A package may still be half imported when it imports torch, so each waits for a late submodule.
LIBRARIES = {
    "torch_geometric.data": ("PyG", pyg_hooks.install),
    "torch_geometric.transforms": ("PyG's transforms", pyg_hooks.install_in_transforms),
    "torch_geometric.nn.conv": ("PyG's cached layers", pyg_caches.install),
    "dgl.convert": ("DGL", dgl_hooks.install),
    "dgl.data.graph_serialize": ("DGL's files", dgl_hooks.install_in_files),
}


def install(monitor: Monitor) -> None:
    def hook(name: str, install_hooks: Callable[[Monitor], None]) -> Callable[[], None]:
        def imported() -> None:
            with monitor.session.contained(f"the graph checks in {name}"):
                install_hooks(monitor)
                monitor.share(_explain_in_workers)

        return imported

    for module, library in LIBRARIES.items():
        monitor.session.undo.enter_context(when_imported(module, hook(*library)))
    monitor.events.subscribe(ProgramFailed, lambda event: _explain(monitor, event.error))
    monitor.events.subscribe(OperandsRefused, lambda event: _has_graphs())


def _has_graphs() -> bool:
    has_pyg_graphs = next(pyg_history.recent_graphs(), None) is not None
    return has_pyg_graphs or pyg_failures.in_layer() or "dgl.convert" in sys.modules


def _explain(monitor: Monitor, error: Exception) -> None:
    if not sanitizer_errors(error):
        dgl_failures.explain(monitor, error)
        pyg_failures.explain(monitor, error)


def _explain_in_workers(undo: ExitStack) -> None:
    """A DataLoader worker hands on only the text of an error, so its frames are read there."""

    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        def explained(*args: Any, **kwargs: Any) -> None:
            monitor, error = active(), sys.exception()
            if monitor is not None and isinstance(error, Exception):
                with monitor.checking():
                    _explain(monitor, error)
            initialise(*args, **kwargs)

        return explained

    undo.enter_context(patched(hooks.exception_wrapper(), "__init__", wrap))
