"""A sanitizer for PyTorch programs. Importing it does not import torch."""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # Importing `typing` would be most of this module's start-up time.
if TYPE_CHECKING:
    from torchsan.api.check_graph import check_graph
    from torchsan.api.guard import guard, ignore
    from torchsan.api.preflight import preflight
    from torchsan.findings import Finding, SanitizerError

__version__ = "0.1.0"
__all__ = ["Finding", "SanitizerError", "check_graph", "guard", "ignore", "preflight"]

_HOMES = {
    "Finding": "findings",
    "SanitizerError": "findings",
    "check_graph": "api.check_graph",
    "guard": "api.guard",
    "ignore": "api.guard",
    "load_ipython_extension": "integrations.ipython",
    "preflight": "api.preflight",
    "unload_ipython_extension": "integrations.ipython",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchsan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchsan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
