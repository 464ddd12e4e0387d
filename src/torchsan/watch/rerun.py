"""Runs an outermost module again on its kept inputs, at `full`, in a session of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.traces import Damage, Trace, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.monitor import Monitor, monitor_of
from torchsan.core.reporter import is_distributed
from torchsan.core.session import Session
from torchsan.findings import Finding, SanitizerError
from torchsan.intercept import steps
from torchsan.watch.states import Buffers, RandomState, buffer_slots
from torchsan.watch.window import KeptCall


class Lead(NamedTuple):
    finding: Finding
    is_certain: bool
    """The module itself turns these inputs into a NaN or an error."""
    is_marker: bool = False
    """The module writes the NaN into its output, and computes nothing from it."""


def rerun(
    monitor: Monitor, calls: Sequence[KeptCall], damage: str, corrupted: Sequence[Tensor] = ()
) -> Lead | None:
    """The best lead from these calls. `corrupted` are the parameters with non-finite gradients."""
    if is_distributed() and torch.distributed.get_world_size() > 1:
        return None  # A forward pass may hold collectives, which the other ranks would not join.
    best = None
    for call in calls:
        module = call.module()
        if module is not None and module.training == call.training:
            with dispatch.with_modes():
                lead = _run_once(monitor, module, call, damage, corrupted)
            if lead is not None and lead.is_certain:
                return lead
            best = best or lead
    return best


def _run_once(
    monitor: Monitor, module: nn.Module, call: KeptCall, damage: str, corrupted: Sequence[Tensor]
) -> Lead | None:
    buffers, random = Buffers(buffer_slots(module)), RandomState.of_everything()
    trace = None
    try:
        with _at_full(monitor, call) as inner:
            call.random.restore()
            with _programs_code(), contextlib.ExitStack() as modes:
                for device, dtype in call.autocast:
                    modes.enter_context(torch.autocast(device, dtype))
                outputs = list(
                    tensors_in(inner.sites.from_site(call.site, module, call.args, call.kwargs))
                )
            trace, in_output = _bad_trace(inner, outputs, corrupted)
            if trace is not None:
                inner.part(Verdicts).report(
                    Damage(trace, damage, call.site if not corrupted else monitor.sites.live())
                )
    except SanitizerError as error:
        # An infinite output may be meant, and made-up output gradients may wake a harmless NaN.
        is_certain = trace is None or (
            in_output and trace.holds == NAN and trace.source.kind != "unseen"
        )
        is_written = trace is not None and trace.source.kind in ("constant", "input")
        return Lead(error.finding, is_certain, is_written and not (trace and trace.computed))
    except _CannotRunTwice:
        return None
    finally:
        buffers.restore()
        random.restore()
    return None


def _bad_trace(
    inner: Monitor, outputs: list[Tensor], corrupted: Sequence[Tensor]
) -> tuple[Trace | None, bool]:
    """The bad value in the outputs, else in the gradients; and whether it is in the outputs."""

    def unintended(tensors: Any) -> Trace | None:
        with inner.checking():
            trace = foremost(map(inner.part(Tracker).of, tensors_in(tensors)))
            return trace if trace and trace.is_unintended else None
        return None

    if trace := unintended(outputs):
        return trace, True
    roots = [output for output in outputs if output.requires_grad]
    if not (roots and corrupted):
        return None, False
    directions = [torch.randn_like(root) for root in roots]
    with _programs_code():
        gradients = torch.autograd.grad(roots, list(corrupted), directions, allow_unused=True)
    return unintended(gradients), False


class _CannotRunTwice(Exception):
    """The module keeps state of its own, such as a cache, and fails the second time."""


@contextlib.contextmanager
def _programs_code() -> Iterator[None]:
    try:
        yield
    except SanitizerError:
        raise
    except Exception as error:
        raise _CannotRunTwice from error


@contextlib.contextmanager
def _at_full(monitor: Monitor, call: KeptCall) -> Iterator[Monitor]:
    outer = monitor.session
    settings = dataclasses.replace(
        outer.settings, level="full", keep_going=False, fix=False, rescue=None
    )
    session = Session(settings, outer.equip, is_trial=True)
    session.step, session.history = outer.step, outer.history.copy()
    ending = None
    with (
        steps.outside_optimizer(),
        torch.compiler.set_stance("force_eager"),
        torch.set_grad_enabled(call.with_grad),
    ):
        session.open()
        try:
            inner = monitor_of(session)
            assert inner is not None
            inner.batches.pinned = call.batch
            yield inner
        except SanitizerError as error:
            ending = error
            raise
        finally:
            session.close(ending)
