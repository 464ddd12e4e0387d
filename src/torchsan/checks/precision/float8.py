"""Casts to float8_e4m3fn, which has no Inf, so that its overflow leaves no trace."""

import dataclasses

import torch

from torchsan.checks.precision import dtypes, float_faults
from torchsan.checks.precision.runs import Run, first, share_of
from torchsan.core.monitor import Monitor


class SaturatingCasts:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def wants(self, run: Run) -> bool:
        return run.name == "_to_copy" and run.bound.get("dtype") is torch.float8_e4m3fn

    def look(self, run: Run) -> None:
        source, dtype = run.operands[0], run.outputs[0].dtype
        if source.dtype not in dtypes.FLOATS:
            return
        # A scale from the largest value may overshoot by a rounding.
        beyond = source.isfinite() & (source.abs() > dtypes.span(dtype)[1] * 1.25)
        if beyond.any():
            fault = float_faults.overflow(run.name, first(beyond, source)[0], dtype)
            fault = dataclasses.replace(
                fault, severity="warning", label=share_of(beyond, "do not fit")
            )
            self._monitor.reporter.report(fault, op=run.info.label)
