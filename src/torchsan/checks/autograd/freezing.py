"""Notices the line that freezes a weight. No op shows that."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from torchsan._compat import dispatch
from torchsan.checks.autograd.cuts import Cuts
from torchsan.core.monitor import active
from torchsan.core.patches import patched


def patch(undo: ExitStack) -> None:
    undo.enter_context(patched(Parameter, "requires_grad_", _noticing))
    if "requires_grad" not in vars(Parameter):
        # On Parameter alone, and reading it still runs no Python code.
        plain: Any = Tensor.requires_grad
        Parameter.requires_grad = property(plain.__get__, _noticing(plain.__set__))  # type: ignore[assignment]
        undo.callback(delattr, Parameter, "requires_grad")


def _noticing(change: Callable[..., Any]) -> Callable[..., Any]:
    @dispatch.uncompiled
    def noticed(weight: Parameter, *args: Any, **kwargs: Any) -> Any:
        result = change(weight, *args, **kwargs)
        is_frozen = not next(iter((*args, *kwargs.values())), True)
        if is_frozen and not is_compiling() and (monitor := active()):
            with monitor.checking():
                monitor.part(Cuts).frozen(weight)
        return result

    return noticed
