"""Autograd's errors, traced to their cause, and cuts that leave weights or terms without effect."""

from torchsan._compat import needs
from torchsan.checks.autograd import freezing
from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.failures import Failures
from torchsan.checks.autograd.inspection import Inspection
from torchsan.checks.autograd.passes import Passes
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    needs.require(needs.GRAPHS)
    cuts = monitor.provide(Cuts(monitor))
    monitor.share(freezing.patch)
    Failures(monitor, Passes(monitor), cuts)
    if not monitor.session.is_trial:
        Inspection(monitor, cuts)
