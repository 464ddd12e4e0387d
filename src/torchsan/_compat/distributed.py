"""Process groups, and the wrappers that keep a model's copies in step."""

from typing import Any

from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

COLLECTIVES = ("c10d", "_c10d_functional")
"""The namespaces of the ops that move tensors between ranks."""


def default_group_change() -> tuple[Any, str]:
    """Called with the default group as it is made, and with None as it is destroyed."""
    return distributed_c10d, "_update_default_pg"


def default_store() -> Any:
    return distributed_c10d._get_default_store()


def ddp_call() -> tuple[Any, str]:
    """Called before each forward pass."""
    return DistributedDataParallel, "_pre_forward"


def allows_uneven_inputs(model: DistributedDataParallel) -> bool:
    """Whether it has been given to a `Join`."""
    return model._join_config.enable
