"""Makes the ranks of a job stop together, with one finding from the rank where the fault began."""

import torch

from torchsan import families
from torchsan._compat import needs
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    if torch.distributed.is_available() and families.has("nonfinite"):
        needs.require(needs.RANKS)
        from torchsan.checks.distributed.consensus import Consensus

        Consensus(monitor).install()
