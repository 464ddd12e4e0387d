"""Constants that PyTorch refuses, because they do not fit the dtype."""

from typing import Any

import torch

from torchsan.checks.precision import dtypes, float_faults, lost, repairs
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.runs import Run
from torchsan.checks.precision.wide_copies import WideCopies
from torchsan.core.events import ProgramFailed
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site, has_programs_words


class RefusedConstants:
    def __init__(self, monitor: Monitor, copies: WideCopies) -> None:
        self._monitor = monitor
        self._copies = copies
        monitor.rules.on_failure.append(self._op_failed)
        monitor.events.subscribe(ProgramFailed, lambda event: self._program_failed(event.error))

    def _op_failed(self, call: Call, error: Exception) -> Any:
        dtype = float_faults.refused_dtype(error)
        if dtype is None:
            return NotImplemented
        monitor = self._monitor
        run = Run(call.info, call.args, call.kwargs)
        low, high = dtypes.span(dtype)
        numbers = run.numbers(lost.CONSTANTS | {"alpha"})
        value = next((each for each in numbers if not low <= each <= high), None)
        fault = float_faults.constant_overflow(value, dtype)
        if monitor.settings.fix and dtype in dtypes.SIXTEEN_BIT and value is not None:
            cause = LostValue.here(monitor, run, fault, is_margin=value < 0)
            if (result := self._repair(run, dtype, cause)) is not None:
                return result
        monitor.reporter.report(fault, op=call.op, plain=error)
        return NotImplemented

    def _repair(self, run: Run, dtype: torch.dtype, cause: LostValue) -> torch.Tensor | None:
        """A bound that nothing reaches does no damage, and a mask goes on with its true value."""
        if self._monitor.thread.in_optimizer or not run.is_repeatable:
            return None
        outputs = run.again([dtype], torch.float32)
        if outputs is None or len(outputs) != 1:
            return None
        result = outputs[0].to(dtype)
        beyond = result.isinf() & outputs[0].isfinite()
        if beyond.any() and not (cause.is_margin or run.name == "masked_fill"):
            return None
        if run.written:
            result = run.written[0].copy_(result)
        self._copies.attach(result, outputs[0], beyond, cause)
        repairs.note_repair(self._monitor, cause)
        return result

    def _program_failed(self, error: Exception) -> None:
        """At level `watch`, and where the number is refused before any op runs."""
        if (dtype := float_faults.refused_dtype(error)) and not has_programs_words(error):
            site = Site.of_traceback(error.__traceback__)
            self._monitor.reporter.report(float_faults.constant_overflow(None, dtype), site)
