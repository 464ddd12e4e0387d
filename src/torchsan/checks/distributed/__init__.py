"""Makes the ranks of a job stop together, with one finding from where the fault was born."""

from __future__ import annotations

import torch

from torchsan._compat import needs
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    if torch.distributed.is_available():
        needs.require(needs.RANKS)
        from torchsan.checks.distributed.consensus import Consensus

        Consensus(monitor).install()
