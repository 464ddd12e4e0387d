"""A variance, a squared distance or a KL divergence that rounding takes below 0."""

import dataclasses
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat.tensors import is_plain
from torchsan.checks.precision import dtypes
from torchsan.checks.precision.runs import first
from torchsan.core import events
from torchsan.core.fault import Fault
from torchsan.core.flows import Flow
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import Remark
from torchsan.findings.words import dtype_name, number

ROUNDINGS = 16
"""A difference of no more steps of the dtype than this may be nothing but rounding."""
TOTALS = frozenset(("mean", "sum", "div", "avg_pool2d", "avg_pool3d", "convolution", "add"))
PRODUCTS = frozenset(("pow", "mul", "mm", "bmm"))
SCALINGS = frozenset(("add", "mul", "div", "_to_copy", "clone"))
LOGS = frozenset(("_log_softmax", "log"))
SAMPLED_ROWS = 64
FLOAT32_NOISE = 1e-5
LARGEST_NOISE = 0.1


def _maker(monitor: Monitor, value: object) -> str:
    """The name of the op that made a tensor's values."""
    return monitor.origins.makers(value)[-1].name if isinstance(value, Tensor) else ""


def _readable(monitor: Monitor, call: Call) -> Tensor | None:
    values = call.values
    if values is None or call.site is None or values.dtype not in dtypes.FLOATS:
        return None
    is_pair = all(map(is_plain, call.args[:2]))
    return values if is_pair and values.numel() and not monitor.log.defers(values) else None


class Cancelled(NamedTuple):
    origin: Origin
    size: float
    """Of the two terms."""
    value: float
    dtype: torch.dtype
    is_variance: bool

    def refine(self, fault: Fault) -> Fault:
        """The fault of a root or a logarithm that got the value."""
        words = Remark("origin", f"{self._words}, at", self.origin.site.location)
        message = f"{fault.message}, and cancellation made this one negative"
        return dataclasses.replace(fault, message=message, hint=_STABLE, remarks=(words,))

    def as_result(self) -> Fault:
        return Fault(
            "cancellation",
            f"this variance is negative by cancellation: {self._words}",
            _STABLE,
            details={"dtype": dtype_name(self.dtype), "value": self.value},
            severity="warning",
        )

    @property
    def _words(self) -> str:
        return (
            f"two terms of about {number(self.size)} leave {self.value:.3g}, which is only the "
            f"rounding of {dtype_name(self.dtype)}"
        )


_STABLE = (
    "subtract before you square. For a variance use `x.var(dim, correction=0)` or "
    "`(x - mean).square().mean(dim)`, and Welford's update for a running one; for a distance use "
    "`(a - b).norm(dim=-1)`. A clamp would hide the sign, but not bring back the lost digits"
)


class Differences:
    """Looks at `total - product` and `difference + total`, until the line gives a real negative."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._signed: weakref.WeakSet[Site] = weakref.WeakSet()
        self.flow: Flow[Cancelled] = Flow(monitor, "cancelled", SCALINGS, lambda *each: each[-1])
        monitor.rules.after(["sub", "add"], self._look)
        monitor.rules.after(["_local_scalar_dense"], lambda call: self._read(call.args[0]))
        monitor.events.subscribe(events.ValueRead, lambda event: self._read(event.tensor))

    def _look(self, call: Call) -> None:
        site, monitor = call.site, self._monitor
        if site is None or site in self._signed:
            return
        values = _readable(monitor, call)
        left, right = (_maker(monitor, each) for each in call.args[:2])
        if call.info.name == "sub":
            may_cancel = left in TOTALS and right in PRODUCTS
        else:
            may_cancel = left in ("sub", "addmm") and right in TOTALS
        if values is None or not may_cancel:
            self._signed.add(site)
            return
        if not values.min().item() < 0:
            return
        size = call.args[0].abs().expand_as(values)
        negative = values < 0
        if (values < -ROUNDINGS * torch.finfo(values.dtype).eps * size).any():
            self._signed.add(site)
            return
        is_variance = left in ("mean", "div") and right == "pow"
        origin = Origin(site, call.info.label)
        big, value = first(negative, size, values)
        self.flow.set(values, Cancelled(origin, big, value, values.dtype, is_variance))

    def _read(self, tensor: Tensor) -> None:
        found = self.flow.get(tensor)
        is_variance = (
            found and found.is_variance and self._monitor.origins.of(tensor) == found.origin
        )
        if found and is_variance and (tensor < 0).any():
            self._monitor.reporter.report(found.as_result(), found.origin.site, op=found.origin.op)


class _Logs(NamedTuple):
    origin: Origin
    dtype: torch.dtype
    dim: int


class _Terms(NamedTuple):
    logs: _Logs
    site: Site
    op: str
    is_weighted: bool
    """Else it is still the difference of the two logarithms."""


class Divergences:
    """Follows the terms of a KL of 16-bit log-probabilities, where rounding decides their sign."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._logs: _Logs | None = None
        self._flow: Flow[_Terms] = Flow(
            monitor, "kl", SCALINGS - {"add"} | {"sum", "mean"}, self._passed
        )
        monitor.rules.after(["_log_softmax"], self._note_logs)

    def _note_logs(self, call: Call) -> None:
        values = call.values
        if values is not None and call.site is not None and values.dtype in dtypes.SIXTEEN_BIT:
            if self._logs is None:
                self._monitor.rules.after(["sub"], self._subtracted)
            dim = call.args[1] % max(1, values.dim()) - values.dim()
            self._logs = _Logs(Origin(call.site, call.info.label), values.dtype, dim)

    def _subtracted(self, call: Call) -> None:
        monitor, logs = self._monitor, self._logs
        values = _readable(monitor, call)
        if values is None or logs is None or call.site is None or values.dim() < -logs.dim:
            return
        makers = [_maker(monitor, each) for each in call.args[:2]]
        terms = _Terms(logs, call.site, call.info.label, is_weighted=True)
        if makers == ["xlogy", "mul"] and _is_noise(values, logs.dim):  # As in `F.kl_div`.
            self._flow.set(values, terms)
        elif set(makers) <= LOGS and call.args[0].shape == values.shape:
            totals = _rows(call.args[0], logs.dim).exp().sum(-1)
            if ((totals - 1).abs() < 4 * torch.finfo(logs.dtype).eps).all():
                self._flow.set(values, terms._replace(is_weighted=False))

    def _passed(self, call: Call, operand: Tensor, terms: _Terms) -> _Terms | None:
        values, name = call.values, call.info.name
        if values is None or call.site is None:
            return None
        if not terms.is_weighted:
            makers = {_maker(self._monitor, each) for each in call.args}
            is_product = name == "mul" and makers & {"exp", "_softmax"}
            is_noise = is_product and _is_noise(values, terms.logs.dim)
            return terms._replace(is_weighted=True) if is_noise else None
        factor = call.bound.get("other", 1)
        if values.numel() == 1 and not isinstance(factor, Tensor) and factor > 0 > values.item():
            self._report(terms, values.item())
            return None
        return None if not isinstance(factor, Tensor) and factor < 0 else terms

    def _report(self, terms: _Terms, value: float) -> None:
        name, origin = dtype_name(terms.logs.dtype), terms.logs.origin
        fault = Fault(
            "cancellation",
            f"this KL divergence is negative ({value:.3g}): the two log-probabilities cancel, and "
            f"what is left is the rounding of {name}",
            "take both log-probabilities in float32: `logits.float().log_softmax(-1)`. A cast "
            "after the `log_softmax` comes too late, and a clamp leaves the noise in the gradient",
            details={"dtype": name, "value": value},
            severity="warning",
            remarks=(Remark("origin", f"they were rounded to {name} at", origin.site.location),),
        )
        self._monitor.reporter.send(Draft(fault, terms.site, terms.op, origin=origin))


def _rows(values: Tensor, dim: int) -> Tensor:
    """The first few distributions, in float32."""
    rows = values.movedim(dim, -1)
    while rows.dim() > 2:
        rows = rows[0] if rows.shape[1:-1].numel() >= SAMPLED_ROWS else rows.flatten(0, 1)
    return rows.reshape(-1, rows.shape[-1])[:SAMPLED_ROWS].float()


def _is_noise(terms: Tensor, dim: int) -> bool:
    """Whether the divergences are small and of either sign. A true one keeps its sign."""
    sums = _rows(terms, dim).sum(-1)
    return bool(-LARGEST_NOISE < sums.min() < -FLOAT32_NOISE and sums.max() > FLOAT32_NOISE)
