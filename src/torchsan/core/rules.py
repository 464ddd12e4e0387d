"""Op rules: the functions that a family files under ops, and each op's route through them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import OpInfo, without_other_statistics
from torchsan._compat.tensors import tensors_in
from torchsan.core.sites import Site
from torchsan.core.threads import ThreadState
from torchsan.findings import Phase

Kernel = Callable[..., Any]
"""Takes an op's arguments, and gives its result."""


class Output(NamedTuple):
    tensor: Tensor
    values: Tensor
    """The strided tensor that holds its numbers."""
    bound: dict[str, Any]
    """The arguments that it was computed from, by name."""
    in_place: bool
    is_first: bool


class Call:
    """One call of an op. A rule must not keep it, as that would keep its tensors alive."""

    __slots__ = (
        "_bound",
        "args",
        "before",
        "info",
        "kwargs",
        "result",
        "results",
        "site",
        "values",
    )

    def __init__(self, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.info = info
        self.args = args
        self.kwargs = kwargs
        self._bound: dict[str, Any] | None = None
        self.before: Tensor | None = None
        """A copy of the argument that the op overwrites, if a rule has made one."""
        self.result: Any = None
        self.values: Tensor | None = None
        """The result, if it is one new strided tensor. Nearly every op gives that."""
        self.results: Sequence[Tensor] | None = None
        """The tensors of `outputs`, if all are plain and new, or if it gives only `self` back."""
        self.site: Site | None = None
        """None in a backward pass, where few rules need it: ask `Sites.here`."""

    @property
    def op(self) -> Any:
        return self.info.op

    @property
    def bound(self) -> dict[str, Any]:
        if self._bound is None:
            self._bound = self.info.bind(self.args, self.kwargs)
        return self._bound

    def outputs(self) -> list[Output]:
        """The new tensors, then those written in place. Those that cannot be read are left out."""
        info, bound = self.info, self.bound
        if self.results is not None:
            in_place = bool(info.written)
            return [Output(t, t, bound, in_place, not n) for n, t in enumerate(self.results)]
        written = info.written_tensors(bound)
        results = list(tensors_in(self.result))[: info.real_results]
        fresh = [tensor for tensor in results if not any(tensor is each for each in written)]
        calls, found = info.single_calls(bound), []
        for number, tensor in enumerate(fresh + written):
            if (values := dispatch.stored_values(tensor)) is not None:
                own = calls[number % len(calls)]
                own = without_other_statistics(own, tensor) if written else own
                found.append(Output(tensor, values, own, number >= len(fresh), number == 0))
        return found


Check = Callable[[Call], None]
Ops = Collection[str] | Callable[[OpInfo], object]
"""Names as in `OpInfo.name`, or a test of the op."""


class Route(NamedTuple):
    before: tuple[Check, ...]
    kernel: Kernel
    after: tuple[Check, ...]


class Rules:
    """Rules run below the dispatch mode and below autograd, and never change an argument."""

    def __init__(self, thread: ThreadState) -> None:
        self._thread = thread
        self._before: list[tuple[Ops, Check]] = []
        self._after: list[tuple[Ops, Check]] = []
        self._around: list[tuple[Ops, Callable[[OpInfo, Kernel], Kernel]]] = []
        self._forward_only: list[object] = []
        self.on_failure: list[Callable[[Call, Exception], Any]] = []
        """For an op that raised. Each gives a result to go on with or NotImplemented, or reports."""
        self.routes: dict[int, Any] = {}
        """The interceptor's routes, by the id of the op. A new rule empties it."""

    def before(
        self,
        ops: Ops,
        check: Check,
        dtypes: Collection[torch.dtype] = (),
        phase: Phase | None = None,
    ) -> None:
        """With `dtypes`, only for calls whose first tensor has one of them."""
        self._before.append((ops, self._filtered(check, dtypes, phase)))
        self.routes.clear()

    def after(
        self,
        ops: Ops,
        check: Check,
        dtypes: Collection[torch.dtype] = (),
        phase: Phase | None = None,
        backward: bool = True,
    ) -> None:
        """Without `backward`, a backward pass that records no graph pays nothing for the rule."""
        self._after.append((ops, check := self._filtered(check, dtypes, phase)))
        self._forward_only += [check] * (not backward)
        self.routes.clear()

    def around(
        self, ops: Ops, wrap: Callable[[OpInfo, Kernel], Kernel], backward: bool = True
    ) -> None:
        """`wrap` is asked once for each route. The kernel that it gives must contain its own bugs."""
        self._around.append((ops, wrap))
        self._forward_only += [wrap] * (not backward)
        self.routes.clear()

    def route(self, info: OpInfo, kernel: Kernel, is_backward: bool = False) -> Route:
        def filed(rules: list[tuple[Ops, Any]]) -> tuple[Any, ...]:
            own = (
                rule for ops, rule in rules if (ops(info) if callable(ops) else info.name in ops)
            )
            return tuple(rule for rule in own if not (is_backward and rule in self._forward_only))

        for wrap in filed(self._around):
            kernel = wrap(info, kernel)
        return Route(filed(self._before), kernel, filed(self._after))

    def _filtered(
        self, check: Check, dtypes: Collection[torch.dtype], phase: Phase | None
    ) -> Check:
        def filtered(call: Call) -> None:
            first = next(tensors_in(call.args), None)
            has_dtype = not dtypes or (first is not None and first.dtype in dtypes)
            if has_dtype and phase in (None, self._thread.phase()):
                check(call)

        return filtered if dtypes or phase else check
