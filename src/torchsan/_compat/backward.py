"""Work that waits for the end of a backward pass."""

from collections.abc import Callable

import torch


def after_this_pass(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, which raises what it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
