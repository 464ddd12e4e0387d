"""How much glue `watch` may see. It counts ops, not time, so each run sees the same ones."""

from typing import Any

from torchsan._compat.ops import OpInfo
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Kernel

MOST_OPS = 20_000
"""The budget starts with so many ops, and so does that for ops inside a DataLoader."""
MOST_OPS_IN_TRAINING = 5000
"""Both are cut to this at the first backward pass, as from there on the program repeats itself."""
OPS_FOR_A_BACKWARD_PASS = 12
IDLE_CALL_COST = 2
"""Keeping a call without a gradient costs about as much as seeing two ops."""
WEIGHTS_FOR_AN_OP = 20_000
"""A larger model does more work in each call, and so pays for more ops."""
OPS_TO_RESUME = 1000
SLOWDOWNS = (1, 1, 4, 16)
"""Of a budget's growth back, by how often in a row a training loop has used it up.

Such a loop is seen only in part, and each look shows the same ops again.
"""


class Budget:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._most = MOST_OPS
        self._left: float = MOST_OPS
        self._left_in_loaders = MOST_OPS
        self._left_at_backward: float | None = None
        """None if the glue went unseen at the last backward pass."""
        self._has_looked = True
        self._shortfalls = 0
        self.has_run_out = False
        monitor.sees_glue = monitor.sees_loaders = True

    def earn(self, ops: float) -> None:
        if not self._monitor.sees_glue:
            ops /= SLOWDOWNS[self._shortfalls]
        self._left = min(self._left + ops, self._most)
        if self._left >= OPS_TO_RESUME:
            self._monitor.sees_glue = self._has_looked = True

    def backward_starts(self) -> None:
        self._most = MOST_OPS_IN_TRAINING
        self._left_in_loaders = min(self._left_in_loaders, self._most)
        self.earn(OPS_FOR_A_BACKWARD_PASS)
        is_seen, before = self._monitor.sees_glue, self._left_at_backward
        if not is_seen and self._has_looked:
            self._shortfalls = min(self._shortfalls + 1, len(SLOWDOWNS) - 1)
        elif is_seen and before is not None and self._left >= before:
            self._shortfalls = 0  # This step has paid for its own glue.
        self._has_looked, self._left_at_backward = is_seen, self._left if is_seen else None

    def keeps_call(self, weights: int, with_grad: bool) -> bool:
        self.earn(weights / WEIGHTS_FOR_AN_OP)
        if with_grad:
            return True
        if self._monitor.sees_glue:
            self._left -= IDLE_CALL_COST
        return self._monitor.sees_glue or self._monitor.sees_ops

    def around_op(self, info: OpInfo, kernel: Kernel) -> Kernel:
        monitor = self._monitor

        def counted(*args: Any, **kwargs: Any) -> Any:
            if not monitor.sees_ops:
                if monitor.batches.pinned is None:
                    self._left -= 1
                    monitor.sees_glue = self._left > 0
                else:
                    self._left_in_loaders -= 1
                    monitor.sees_loaders = self._left_in_loaders > 0
                self.has_run_out |= not (monitor.sees_glue and monitor.sees_loaders)
            return kernel(*args, **kwargs)

        return counted
