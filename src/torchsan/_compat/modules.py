"""A module's parts, and modules that wrap another."""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

# A program's class may give these names another meaning, such as a list of parameter groups.
parameters_of, modules_of = Module.parameters, Module.modules


def uncompiled(module: Module) -> Module:
    """The module that `torch.compile` was given; any other as it is."""
    return getattr(module, "_orig_mod", module)


def unwrapped(module: Module) -> Module:
    """The module inside `torch.compile` and DDP."""
    inner = uncompiled(module)
    return uncompiled(inner.module) if isinstance(inner, DistributedDataParallel) else inner


def is_sharded(module: Module) -> bool:
    """Whether its forward pass gathers weights from other ranks, as under FSDP."""
    marks = ("device_mesh", "_fsdp_flattened", "_is_flat_param")
    return any(hasattr(weight, mark) for weight in parameters_of(module) for mark in marks)


def plain_path(path: str) -> str:
    """A module's path without the step through a `torch.compile` wrapper."""
    return ".".join(step for step in path.split(".") if step != "_orig_mod")
