"""Ranks that hang, drift apart or read the same data; and one verdict for all ranks on a NaN."""

import torch

from torchsan import families
from torchsan._compat import needs
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    if not torch.distributed.is_available():
        return
    needs.require(needs.RANKS)
    from torchsan.checks.distributed import membership, shuffles, teams, unused

    monitor.share(teams.follow_wrappers)
    membership.install(monitor)
    shuffles.install(monitor)
    monitor.events.subscribe(teams.WrapperFailed, lambda event: unused.explain(monitor, event))
    if families.has("nonfinite"):
        from torchsan.checks.distributed.consensus import Consensus

        Consensus(monitor).install()
