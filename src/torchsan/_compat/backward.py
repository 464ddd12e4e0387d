"""Work that waits for the end of a backward pass."""

from __future__ import annotations

from collections.abc import Callable

import torch


def after_this_pass(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call `callback` at its end. What that raises, `backward` raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
