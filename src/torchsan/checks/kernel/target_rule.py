"""Warns of ops that ran here, and have no kernel for their dtype on the target device."""

from __future__ import annotations

from typing import Any

import torch

from torchsan._compat import dispatch
from torchsan._compat.ops import op_info
from torchsan._compat.tensors import tensors_in
from torchsan.checks.kernel import target
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Kernel


def watching(monitor: Monitor, op: Any, kernel: Kernel) -> Kernel:
    name = op_info(op).name
    if op.namespace != "aten" or name not in target.table().ops:
        return kernel

    @dispatch.uncompiled
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        # What a DataLoader worker computes stays on the CPU on any machine.
        if torch.utils.data.get_worker_info() is None:
            with monitor.checking():
                if fault := target.check(name, list(tensors_in(args))):
                    monitor.report(fault, op=op)
        return result

    return watched
