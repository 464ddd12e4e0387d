"""Runs an outermost module again on its kept inputs, at `full`, in a session of its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.held import Harm
from torchsan.checks.nonfinite.source import Trail, foremost
from torchsan.core.blame import is_distributed
from torchsan.core.monitor import Monitor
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
    monitor: Monitor, calls: Sequence[KeptCall], damage: str, spoilt: Sequence[Tensor] = ()
) -> Lead | None:
    """The best lead from these calls. `spoilt` are the parameters whose gradients were non-finite."""
    if is_distributed() and torch.distributed.get_world_size() > 1:
        return None  # A forward pass may hold collectives, which the other ranks would not join.
    best = None
    for call in calls:
        module = call.module()
        if module is not None and module.training == call.training:
            with dispatch.with_modes():
                lead = _run_once(monitor, module, call, damage, spoilt)
            if lead is not None and lead.is_certain:
                return lead
            best = best or lead
    return best


def _run_once(
    monitor: Monitor, module: nn.Module, call: KeptCall, damage: str, spoilt: Sequence[Tensor]
) -> Lead | None:
    buffers, random = Buffers(buffer_slots(module)), RandomState.of_everything()
    trail = None
    try:
        with _at_full(monitor, call) as inner:
            call.random.restore()
            with _programs_code(), contextlib.ExitStack() as modes:
                for device, dtype in call.autocast:
                    modes.enter_context(torch.autocast(device, dtype))
                outputs = list(
                    tensors_in(inner.sites.from_site(call.site, module, call.args, call.kwargs))
                )
            trail, in_output = _bad_trail(inner, outputs, spoilt)
            if trail is not None:
                inner.sinks.report(
                    Harm(trail, damage, call.site if not spoilt else monitor.sites.live())
                )
    except SanitizerError as error:
        # An infinite output may be meant, and made-up output gradients may wake a harmless NaN.
        is_certain = trail is None or (
            in_output and trail.holds == NAN and trail.birth.kind != "unseen"
        )
        is_written = trail is not None and trail.birth.kind in ("constant", "input")
        return Lead(error.finding, is_certain, is_written and not (trail and trail.computed))
    except _CannotRunTwice:
        return None
    finally:
        buffers.restore()
        random.restore()
    return None


def _bad_trail(
    inner: Monitor, outputs: list[Tensor], spoilt: Sequence[Tensor]
) -> tuple[Trail | None, bool]:
    """The accident in the outputs, else in the gradients; and whether it is in the outputs."""

    def accident(tensors: Any) -> Trail | None:
        with inner.checking():
            trail = foremost(map(inner.trails.of, tensors_in(tensors)))
            return trail if trail and trail.is_accident else None
        return None

    if trail := accident(outputs):
        return trail, True
    roots = [output for output in outputs if output.requires_grad]
    if not (roots and spoilt):
        return None, False
    directions = [torch.randn_like(root) for root in roots]
    with _programs_code():
        gradients = torch.autograd.grad(roots, list(spoilt), directions, allow_unused=True)
    return accident(gradients), False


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
            assert session.monitor is not None
            session.monitor.batches.pinned = call.batch
            yield session.monitor
        except SanitizerError as error:
            ending = error
            raise
        finally:
            session.close(ending)
