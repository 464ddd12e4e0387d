"""A fault in a compiled graph of which only the flag tells, as the rerun does not show it."""

import functools

from torchsan.checks.index import index_causes
from torchsan.checks.index.causes import Overrun, likely_cause
from torchsan.core.events import CompiledCheckFailed
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor


def report(monitor: Monitor, event: CompiledCheckFailed) -> None:
    fault = _index(event) if event.bound >= 0 else _OTHER
    monitor.reporter.report(
        fault, event.site, step=event.step, plain=event.plain, raises=event.raises
    )


_OTHER = Fault(
    code="assertion-failed",
    message="a kernel in compiled code was given values that it asserts on",
    hint="run without `torch.compile` to see which: set `TORCH_COMPILE_DISABLE=1`",
)


def _index(event: CompiledCheckFailed) -> Fault:
    value = event.high if event.high >= event.bound else event.low
    overrun = Overrun(value, event.bound, event.low, event.high)
    return Fault(
        code="index-out-of-range",
        message=f"index {value} is out of range for a dimension of size {event.bound} "
        f"(valid: 0 to {event.bound - 1})",
        hint=functools.partial(likely_cause, index_causes.INDEX, overrun),
        details={"value": value, "bound": event.bound},
    )
