"""Runs the tape again at `full`, in a session of its own. The program's loop takes no part in it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchsan._compat import autograd, dispatch, distributed
from torchsan._compat.modules import unwrapped
from torchsan._compat.tensors import base_of, tensors_in
from torchsan.checks.nonfinite.tracker import SourceFound
from torchsan.core import events
from torchsan.core.monitor import Monitor, monitor_of
from torchsan.core.reporter import is_distributed
from torchsan.core.rules import Call
from torchsan.findings import Finding
from torchsan.intercept import steps
from torchsan.watch.states import DEVICES
from torchsan.watch.tape import Entry, Kept, Made, View, rebuilt, results_of
from torchsan.watch.undo import Undo


class _Stop(BaseException):
    """The code that runs again is about to update weights, or to wait for other ranks."""


class _Unavailable(Exception):
    pass


def has_ranks() -> bool:
    return is_distributed() and torch.distributed.get_world_size() > 1


class Rerun:
    """One rerun. With `together`, all ranks make it, so it may hold collectives."""

    def __init__(self, monitor: Monitor, entries: Sequence[Entry], together: bool = False) -> None:
        self._outer = monitor
        self._entries = [entry for entry in entries if entry.kind != "batch"]
        self.together = together
        self.results: dict[Entry, list[Tensor]] = {}
        self.roots: list[tuple[Entry, Tensor]] = []
        """What went into each backward pass."""
        self.gradients: list[Tensor] = []
        self.failure: Exception | None = None
        self.is_whole = True
        self._time = 0
        self._findings: list[Finding] = []

    @property
    def error(self) -> Finding | None:
        return next((each for each in self._findings if each.severity == "error"), None)

    def run(
        self, judge: Callable[[Monitor], None], is_enough: Callable[[], bool] | None = None
    ) -> None:
        """`judge` is called after the last entry, or after the first for which `is_enough`."""
        with self._session() as inner, Undo(inner) as undo:
            try:
                for entry in self._entries:
                    self._time = entry.time
                    self._run_entry(inner, undo, entry)
                    if is_enough and not self.together and is_enough():
                        break
            except _Stop:
                self.is_whole = False
            except Exception as error:
                self.is_whole, self.failure = False, error
            self.gradients += [each.grad for each in undo.leaves if each.grad is not None]
            with inner.checking():
                judge(inner)
            inner.finish(self.failure)

    def _run_entry(self, inner: Monitor, undo: Undo, entry: Entry) -> None:
        context, function = entry.context, entry.function
        try:
            if entry.kind == "call" and function is None:
                raise _Unavailable
            with inner.checking():
                undo.set_gradients_aside(kept.tensor for kept in entry.kept)
            with dispatch.without_modes(), torch.enable_grad():
                args, kwargs = rebuilt(entry.arguments, self._given)
        except Exception:  # An input has changed, or cannot be copied.
            self.is_whole = False
            return
        if isinstance(function, nn.Module):
            function = function if self.together else unwrapped(function)
            undo.keep(function)
            if function.training != context.training:
                function.train(bool(context.training))
        elif entry.kind == "backward":
            function = getattr(torch.autograd, autograd.RUN_BACKWARD)
            if kwargs.get("accumulate_grad"):
                self.roots += [(entry, root) for root in tensors_in(args[0])]
                if has_ranks() and not self.together:
                    function = functools.partial(self._backward_alone, undo.leaves)
        inner.batches.pinned = entry.batch
        if context.random is not None:
            context.random.restore()
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(context.inference))
            modes.enter_context(torch.set_grad_enabled(context.with_grad))
            for device, dtype in (dict.fromkeys(DEVICES) | dict(context.autocast)).items():
                modes.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            result = inner.sites.from_site(entry.site, function, args, kwargs)
        self.results[entry] = list(results_of(result))

    def _backward_alone(
        self, leaves: list[Tensor], roots: Any, given: Any, *_: Any, **__: Any
    ) -> None:
        """DDP's hooks run as a gradient is stored, and would wait for the other ranks."""
        found = torch.autograd.grad(roots, leaves, given, retain_graph=True, allow_unused=True)
        self.gradients += [each for each in found if each is not None]

    def _given(self, value: Any) -> Any:
        kind = type(value)
        if kind is Kept:
            if not value.is_intact:
                raise _Unavailable
            # Not the leaf itself, which could not be written to.
            return (
                value.tensor.detach().requires_grad_().clone() if value.is_cut else self._own(value)
            )
        if kind is Made:
            results = self.results.get(value.entry, [])
            if value.number >= len(results):
                raise _Unavailable
            result = results[value.number]
            tensor = base_of(result) if value.of_base else result
            if tensor.shape != value.shape or (value.of_base and tensor is result):
                raise _Unavailable
            return tensor
        if kind is View:
            return self._given(value.base).as_strided(*value.geometry)
        # A call may change an object that it is given, such as a cache.
        return copy.deepcopy(value) if hasattr(value, "__dict__") and not callable(value) else value

    def _own(self, kept: Kept) -> Tensor:
        """An alias, as an op that writes to it may give it a history."""
        return kept.tensor if kept.tensor.requires_grad else kept.tensor.detach()

    @contextlib.contextmanager
    def _session(self) -> Iterator[Monitor]:
        outer = self._outer.session
        session = outer.trial(outer.step, keep_going=True)
        session.history = outer.history.copy()
        with (
            dispatch.with_modes(),
            steps.outside_optimizer(),
            torch.compiler.set_stance("force_eager"),
        ):
            session.open()
            try:
                inner = monitor_of(session)
                assert inner is not None
                inner.tags.continue_from(self._outer.tags.prefix)
                inner.events.subscribe(events.UpdateStarts, self._before_update, first=True)
                inner.events.subscribe(SourceFound, self._backdate)
                if not self.together:
                    inner.rules.before(
                        lambda info: info.op.namespace in distributed.COLLECTIVES, _stop
                    )
                yield inner
            finally:
                session.close(self.failure)
                self._findings = session.ledger.findings

    def _backdate(self, event: SourceFound) -> None:
        """So that it compares rightly with the sources that were seen in the glue the first time."""
        event.source.time = self._time = self._time + 1

    def _before_update(self, event: events.UpdateStarts) -> None:
        if not self.together:
            raise _Stop


def _stop(call: Call) -> None:
    raise _Stop
