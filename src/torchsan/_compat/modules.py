"""Modules that wrap another."""

from torch.nn import Module


def uncompiled(module: Module) -> Module:
    """The module that `torch.compile` was given; any other as it is."""
    return getattr(module, "_orig_mod", module)


def plain_path(path: str) -> str:
    """A module's path without the step through a `torch.compile` wrapper."""
    return path.replace("_orig_mod.", "")
