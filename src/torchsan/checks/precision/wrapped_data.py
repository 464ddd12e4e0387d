"""Data that wrapped around in an unsigned dtype before it reached torch, as in NumPy.

Sensors and files mark missing values with the same numbers, so this only explains a later NaN or Inf.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import is_plain
from torchsan.core.fault import Fault
from torchsan.core.flows import Flow
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.rules import Call
from torchsan.findings import Remark

WIDE = frozenset((torch.float32, torch.float64, torch.int32, torch.int64))
BITS = (16, 32)
NEAR = 1 / 16
"""Of the dtype's range: wrapped values lie this close to its top, and all others to 0."""
LARGEST_ARRIVAL = 1 << 20
MOST_HOPS = 12


class Wrapped(NamedTuple):
    origin: Origin
    value: int
    bits: int
    hops: int = 0

    def refine(self, fault: Fault) -> Fault:
        top, name = 1 << self.bits, f"uint{self.bits}"
        # float32 rounds the top of uint32 up.
        meant = self.value - top if self.value < top else "a small negative number"
        words = f"the operand comes from {self.value} among small numbers, in data that arrived at"
        hint = (
            f"{self.value} is what {meant} wraps around to in {name}. If the data had that dtype, "
            "widen it before any subtraction, as in `a.astype(np.int64) - 1`; if it marks a missing "
            "value, leave those entries out"
        )
        remark = Remark("origin", words, self.origin.site.location)
        return dataclasses.replace(fault, hint=hint, remarks=(remark,))


class WrappedData:
    def __init__(self, monitor: Monitor) -> None:
        self.flow: Flow[Wrapped] = Flow(monitor, "wrapped_data", _is_followed, _passed)
        monitor.rules.after(["lift_fresh"], self._arrived)

    def _arrived(self, call: Call) -> None:
        values = call.result
        if not (call.site and is_plain(values) and values.is_cpu):
            return
        if not 2 < values.numel() <= LARGEST_ARRIVAL:
            return
        values = values.long() if values.dtype in (torch.uint16, torch.uint32) else values
        if values.dtype not in WIDE:
            return
        high = values.max().item()
        for bits in BITS:
            if (1 - NEAR) * (1 << bits) < high <= 1 << bits and _has_gap(values, 1 << bits):
                self.flow.set(
                    call.result, Wrapped(Origin(call.site, call.info.label), int(high), bits)
                )


def _has_gap(values: Tensor, top: int) -> bool:
    values = values.double()
    small, large = values < NEAR * top, values > (1 - NEAR) * top
    return bool(small.any() and ((small | large) & (values >= 0) & (values % 1 == 0)).all())


def _is_followed(info: OpInfo) -> bool:
    return not (info.is_idle or info.is_arrival)


def _passed(call: Call, operand: Tensor, wrapped: Wrapped) -> Wrapped | None:
    """A clamp or a mask may have dealt with it."""
    may_remove = call.info.name.startswith(("clamp", "where", "masked", "index", "embedding"))
    is_mask = call.values is not None and call.values.dtype is torch.bool
    if may_remove or is_mask or wrapped.hops >= MOST_HOPS:
        return None
    return wrapped._replace(hops=wrapped.hops + 1)
