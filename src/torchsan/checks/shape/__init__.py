"""Family `shape`: sizes, dtypes and devices that do not match, and a loss that broadcasts.

The crash is PyTorch's own, so the work is done after it, from the history in `history.py`.
"""

from torchsan.checks.shape.reporting import Mismatches
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    Mismatches(monitor)
