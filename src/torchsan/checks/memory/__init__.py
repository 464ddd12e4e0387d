"""Memory that grows from step to step, and what holds the memory when it runs out."""

from torchsan._compat import needs
from torchsan.checks.memory.exhaustion import Exhaustion
from torchsan.checks.memory.leaks import Leaks
from torchsan.checks.memory.sampling import Sampling
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    needs.require(needs.GRAPHS)
    if not monitor.session.is_trial:
        leaks = Leaks(monitor)
        Exhaustion(monitor, leaks, Sampling(monitor, leaks))
