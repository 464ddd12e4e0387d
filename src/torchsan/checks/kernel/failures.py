"""An op raised: if its kernel is missing, say so, or compute it by another route."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchsan._compat import dispatch
from torchsan.checks.kernel import faults, refusals, routes
from torchsan.checks.kernel.gap import Gap, locate, working_dtypes
from torchsan.checks.kernel.task import NoRoute, Task
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.findings import Remark


class _ThisThread(threading.local):
    composite: Any = None
    """The op further out that will deal with a missing kernel, for all of its parts at once."""


thread = _ThisThread()
_working: dict[tuple[str, Gap], list[torch.dtype]] = {}
"""Trying each dtype takes time, and a program with a fallback fails at every step."""


def op_failed(monitor: Monitor, call: Call, error: Exception) -> Any:
    return NotImplemented if thread.composite else handle(monitor, call, error)


def is_for_composite(error: Exception) -> bool:
    """Whether the op further out will take this error, so that no other family should."""
    return thread.composite is not None and _refusal(thread.composite, error) is not None


def _refusal(op: Any, error: Exception) -> refusals.Refusal | None:
    return refusals.read(error, getattr(op, "__name__", ""))


def handle(monitor: Monitor, call: Call, error: Exception) -> Any:
    """Gives the repaired result, or NotImplemented to let `error` through; or raises a finding."""
    refusal = _refusal(call.op, error)
    if refusal is None:
        return NotImplemented
    task = _task(call)
    site = monitor.sites.here()
    if any(map(dispatch.is_wrapped, task.tensors())):
        return NotImplemented
    gap = locate(refusal, task.name, task.tensors())
    remarks = []
    if monitor.settings.fix:
        try:
            with _with_index_checks(monitor, call.op):
                repair = routes.repair(task, gap)
        except NoRoute as reason:
            remarks.append(Remark("not repaired", str(reason)))
        else:
            monitor.reporter.report(faults.repaired(gap, repair), site, op=call.op)
            return repair.result
    key = (str(call.op), gap)
    if key not in _working:
        with monitor.checking():
            _working[key] = working_dtypes(task, gap)
    fault = faults.missing(gap, _working.get(key, ()), remarks)
    monitor.reporter.report(fault, site, op=call.op, plain=error, evidence=call)
    return NotImplemented


@contextlib.contextmanager
def _with_index_checks(monitor: Monitor, op: Any) -> Iterator[None]:
    """The other route's kernel may be the first to read the program's indices."""
    before = monitor.thread.in_check, thread.composite
    monitor.thread.in_check, thread.composite = False, op
    try:
        yield
    finally:
        monitor.thread.in_check, thread.composite = before


def _task(call: Call) -> Task:
    info = call.info
    return Task(
        op=call.op,
        name=info.name,
        arguments=call.bound,
        written=info.written,
        outs=info.outs,
        numbers=_number_parameters(call.op),
        is_pointwise=info.is_pointwise,
        is_foreach=info.is_foreach,
    )


@functools.cache
def _number_parameters(op: Any) -> frozenset[str]:
    """Where the schema says Tensor, `x + 1` has a Python number."""
    return frozenset(
        each.name
        for each in dispatch.schema(op).arguments
        if "number" in str(each.type) or "Tensor" in str(each.type)
    )
