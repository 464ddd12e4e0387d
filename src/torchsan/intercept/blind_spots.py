"""Notices compiled and scripted code, so that the closing line can say what was not seen."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from torchsan._compat import dispatch, hooks
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched, when_imported
from torchsan.core.rules import Call
from torchsan.findings import SanitizerError

COMPILED = "the inside of compiled regions"
SCRIPTED = "the lines inside scripted functions"


def install(monitor: Monitor) -> None:
    monitor.share(_patch)
    monitor.rules.on_failure.insert(0, _with_tensors)


def _with_tensors(call: Call, error: Exception) -> Any:
    """A mode gets a TorchScript constant as a Python number, which most ops then refuse."""
    if "Expected a value of type 'Tensor'" not in str(error):
        return NotImplemented

    def restored(value: Any, kind: Any) -> Any:
        if not (isinstance(value, int | float) and isinstance(kind, torch.TensorType)):
            return value
        return torch.tensor(value, dtype=type(value), device="cpu")  # type: ignore[arg-type]

    kinds = (each.type for each in dispatch.schema(call.op).arguments)
    return call.op(*map(restored, call.args, kinds), **call.kwargs)


def _patch(undo: ExitStack) -> None:
    def patch_dynamo() -> None:
        owner, name = hooks.compiled_call()
        if hasattr(owner, name):
            undo.enter_context(patched(owner, name, _compiled))

    undo.enter_context(when_imported(hooks.DYNAMO, patch_dynamo))
    for owner, name in hooks.scripted_calls():
        undo.enter_context(patched(owner, name, _scripted))
    if hasattr(*hooks.trace_check()):
        undo.enter_context(patched(*hooks.trace_check(), _unseen))


def _unseen(check: Callable[..., Any]) -> Callable[..., Any]:
    """It computes with TorchScript's constants, which do not pass a dispatch mode."""

    def with_mode_off(*args: Any, **kwargs: Any) -> Any:
        with monitor.resting() if (monitor := active()) else nullcontext():
            return check(*args, **kwargs)

    return with_mode_off


def _compiled(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @dispatch.uncompiled
    def noticed(callback: Any) -> Any:
        if callback is not None and (monitor := active()):
            monitor.uses_compile = True
            if monitor.settings.level == "full":
                monitor.session.cannot_see(COMPILED)
            elif monitor.thread.looking:
                # A compiled function puts the dispatch keys back as it returns, which silences
                # a mode that was switched on inside it.
                monitor.look_away()
                monitor.look()
        return choose(callback)

    return noticed


def _scripted(call: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(*args: Any, **kwargs: Any) -> Any:
        monitor = active()
        if monitor is None:
            return call(*args, **kwargs)
        monitor.session.cannot_see(SCRIPTED)
        ledger = monitor.session.ledger
        with ledger.holding_errors() as errors:
            try:
                return call(*args, **kwargs)
            except RuntimeError as error:
                # The TorchScript interpreter turns any exception into a RuntimeError of its own.
                if not errors or isinstance(error, SanitizerError):
                    raise
                ledger.settle(errors[-1], stands=False)
                raise ledger.error(errors[-1].finding, error, count=0) from None

    return noticed
