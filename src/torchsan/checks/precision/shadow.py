"""`--shadow`: runs each op again in the next wider dtype, from the same operands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd, devices
from torchsan.checks.precision import dtypes, lost, rounding
from torchsan.checks.precision.rounding import ModuleError
from torchsan.checks.precision.runs import Run, first, largest
from torchsan.core.events import Ending
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Phase
from torchsan.findings.words import dtype_name

MOST_ROUNDINGS = 16
LEAST_ERROR = 1e-3
"""Many float32 roundings are still a small error."""
SHOWN_MODULES = 5

HAS_NO_ONE_ANSWER = frozenset(
    [
        "_linalg_svd",
        "_linalg_eigh",
        "linalg_eig",
        "linalg_qr",
        "linalg_pinv",
        "linalg_lstsq",
        "linalg_lu",
        "linalg_lu_factor_ex",
        "_linalg_det",
        "_linalg_slogdet",
        "_linalg_solve_ex",
        "geqrf",
        "remainder",
        "fmod",
        "floor_divide",
        "round",
        "histc",
        "arange",
        "grid_sampler_2d",
        "grid_sampler_3d",
        "grid_sampler_2d_backward",
        "grid_sampler_3d_backward",
        "threshold",
        "threshold_backward",
        "hardtanh_backward",
        "hardshrink",
        "nan_to_num",
        "nextafter",
        "fake_quantize_per_tensor_affine_cachemask",
        "fake_quantize_per_channel_affine_cachemask",
        "mkldnn_rnn_layer",
        "mkldnn_rnn_layer_backward",
    ]
)
"""A sign, a pivot or a jump may rightly fall another way in another dtype."""
CANNOT_CANCEL = frozenset(("mul", "div", "pow"))


class Stray(NamedTuple):
    site: Site
    op: str
    phase: Phase
    step: int
    fault: Callable[[list[ModuleError]], rounding.Fault]


class Shadow:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._first: Stray | None = None
        self._worst: dict[str, ModuleError] = {}
        monitor.events.subscribe(Ending, self._finish)

    def wants(self, run: Run) -> bool:
        return (
            not run.dtypes.isdisjoint((*dtypes.SIXTEEN_BIT, torch.float32))
            and run.name not in HAS_NO_ONE_ANSWER
            and not run.bound.get("rounding_mode")
            and (not run.info.moved or run.name == "_to_copy" or bool(run.bound.get("accumulate")))
            and run.is_repeatable
        )

    def look(self, run: Run) -> None:
        actual = run.outputs[0] if run.outputs else None
        if actual is None or actual.dtype not in dtypes.FLOATS - {torch.float64}:
            return
        dtype = actual.dtype
        wide = torch.float64 if dtype is torch.float32 else torch.float32
        if wide is torch.float64 and not devices.has_float64(actual.device):
            return
        outputs = run.again(dtypes.FLOATS, wide)
        if not outputs or outputs[0].shape != actual.shape or not actual.numel():
            return
        monitor, true = self._monitor, outputs[0]
        monitor.session.checked["shadowed op"] += 1
        error = self._errors(run, actual, true)
        worst, unit = error.max().item(), torch.finfo(dtype).eps
        site = monitor.sites.here()
        module = site.module[0] if site.module else "(no module)"
        row = ModuleError(module, run.name, dtype_name(dtype), worst / unit)
        if module not in self._worst or row.roundings > self._worst[module].roundings:
            self._worst[module] = row
        strays = row.roundings > MOST_ROUNDINGS and worst > LEAST_ERROR
        if strays and self._first is None and not monitor.reporter.ignores("shadow-mismatch", site):
            name, (exact, got) = run.name, first(error == worst, true, actual)
            self._first = Stray(
                site,
                run.info.label,
                monitor.thread.phase(),
                monitor.session.step,
                lambda table: rounding.strayed(name, exact, got, dtype, wide, table),
            )

    def _errors(self, run: Run, actual: Tensor, true: Tensor) -> Tensor:
        """Each element's error, beside the largest number that the op works with."""
        scale = max(largest(true), torch.finfo(actual.dtype).smallest_normal / 1024)
        if run.name not in CANNOT_CANCEL:
            floating = [run.before(each) for each in run.operands if each.dtype in dtypes.FLOATS]
            scale = max([scale, *map(largest, floating)])
        error = ((actual - true).abs() / scale).nan_to_num(0, 0, 0)
        broken = ~actual.isfinite() & true.isfinite()
        if not broken.any() or (self._monitor.scaling and autograd.in_backward()):
            return error
        cause = lost.of_nonfinite(self._monitor, run, first(broken, true)[0], actual.dtype)
        is_mask = cause.is_margin and not actual.isnan().any()
        return error if is_mask else error.masked_fill(broken, math.inf)

    def _finish(self, event: Ending) -> None:
        if (stray := self._first) is None:
            return
        table = sorted(self._worst.values(), key=lambda row: -row.roundings)[:SHOWN_MODULES]
        self._monitor.reporter.report(
            stray.fault(table), stray.site, op=stray.op, phase=stray.phase, step=stray.step
        )
