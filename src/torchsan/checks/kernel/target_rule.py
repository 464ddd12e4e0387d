"""Warns of ops that ran here, and have no kernel for their dtype on the target device."""

import torch

from torchsan._compat.tensors import tensors_in
from torchsan.checks.kernel import target
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call


def install(monitor: Monitor) -> None:
    def check(call: Call) -> None:
        # What a DataLoader worker computes stays on the CPU on any machine.
        if torch.utils.data.get_worker_info() is None:
            with monitor.checking():
                if fault := target.check(call.info.name, list(tensors_in(call.args))):
                    monitor.reporter.report(fault, op=call.op)

    if target.releases_since_table():
        monitor.session.cannot_see(
            f"CUDA kernels that differ between torch {target.table().torch} and this release"
        )
    monitor.rules.after(lambda info: info.is_builtin and info.name in target.table().ops, check)
