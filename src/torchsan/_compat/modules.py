"""Modules that wrap another."""

from __future__ import annotations

from torch.nn import Module


def uncompiled(module: Module) -> Module:
    """The module that `torch.compile` was given; any other as it is."""
    return getattr(module, "_orig_mod", module)
