"""What happens in a run, as frozen records, and the subscriptions to them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, profiler
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.core.threads import Checking, ThreadState
from torchsan.findings import Phase, SanitizerError

E = TypeVar("E")

Destination = Literal["python", "numpy", "terminal", "file"]
_DESTINATIONS = {
    "python": "a result that the program reads",
    "numpy": "a result that goes to NumPy",
    "terminal": "a result that the program prints",
    "file": "a tensor that the program saves",
}


class BatchFetched(NamedTuple):
    dataset: object
    batch: Any


class CallStarts(NamedTuple):
    """At `watch`: a module or a compiled function that no other has called is about to run."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_backward: bool = False
    """It is the autograd engine."""


class CallEnded(NamedTuple):
    result: Any
    failed: bool = False


class LossScaled(NamedTuple):
    """A GradScaler is about to scale these."""

    losses: list[Tensor]


class BackwardStarts(NamedTuple):
    roots: list[Tensor]
    into_grad: bool
    """False for `torch.autograd.grad`."""
    skip: Callable[[], None]
    """Leaves the pass out."""
    keeps_graph: bool = False


class BackwardFailed(NamedTuple):
    """The engine has raised an exception that is not torchsan's. A family may raise its finding."""

    roots: list[Tensor]
    error: Exception


class BackwardEnded(NamedTuple):
    gradients: Any = None
    """The result of `torch.autograd.grad`."""


class UpdateStarts(NamedTuple):
    """The gradients are ready, and the optimizer is about to apply them."""

    optimizer: Optimizer
    by_scaler: bool


class UpdateEnded(NamedTuple):
    optimizer: Optimizer


class ScalerStepped(NamedTuple):
    scaler: Any
    optimizer: Optimizer


class ValueRead(NamedTuple):
    """A tensor's numbers leave PyTorch."""

    tensor: Tensor
    to: Destination

    @property
    def words(self) -> str:
        return _DESTINATIONS[self.to]


class KernelLaunched(NamedTuple):
    """A Triton kernel, which is no op, has been launched. It may have written any of `tensors`."""

    name: str
    tensors: list[Tensor]


class OpsWanted(NamedTuple):
    """At `watch`, a family asks to see every op until the next update, or until `ops` were seen."""

    ops: int = 20_000


class ResultsWanted(NamedTuple):
    """At `watch`, as the program ends: a family asks for the step's calls to run again at `full`."""

    results: list[Tensor]
    """Gets what the calls give, in their order."""


class PreconditionChecked(NamedTuple):
    """A rule is about to be checked."""

    call: Call
    rule: Rule


class PreconditionBroken(NamedTuple):
    """Offered before the rule's fault is reported. A family that knows its cause reports that."""

    fault: Fault
    call: Call
    site: Site
    subject_fact: object
    """What the op log knew of the rule's subject."""
    plain: Exception | None
    raises: bool


class CompiledRan(NamedTuple):
    """While ops are seen: a compiled graph has given these results or gradients."""

    graph: object
    phase: Phase
    values: Sequence[Tensor | None]
    again: Callable[[], Sequence[Any]]
    """Runs it op by op, which is slow. For each of `values` it gives tagged tensors, or else ()."""


class CompiledCheckFailed(NamedTuple):
    """A rule was broken in a compiled graph, and is not when that runs again."""

    low: int
    high: int
    bound: int
    """Of indices that span `low` to `high`; -1 for another kind of rule."""
    site: Site
    step: int
    plain: Exception
    raises: bool


class OperandsRefused(NamedTuple):
    """Offered before an op's own error is raised as a mismatch of its operands.

    A family that may know the cause takes it, and explains the plain error if it ends the program.
    """

    error: Exception


class ProgramFailed(NamedTuple):
    """An exception that is not torchsan's ends the program. A family may report its cause."""

    error: Exception


class Crashed(NamedTuple):
    """Any exception ends the program, and has not been shown yet. Its finding may be improved."""

    error: Exception


class Ending(NamedTuple):
    """The session is closing. From here on errors are recorded, not raised."""

    error: BaseException | None


class Events:
    """A handler that throws anything but a `SanitizerError` is contained."""

    def __init__(self, thread: ThreadState) -> None:
        self._thread = thread
        self._handlers: dict[type, list[Callable[[Any], object]]] = {}

    def subscribe(self, kind: type[E], handler: Callable[[E], object], first: bool = False) -> None:
        handlers = self._handlers.setdefault(kind, [])
        handlers.insert(0 if first else len(handlers), handler)

    def wanted(self, kind: type) -> bool:
        return kind in self._handlers

    @dispatch.uncompiled
    def publish(self, event: object) -> None:
        """Call the handlers as torchsan's own work, which is unseen and outside autograd."""
        if type(event) in self._handlers:
            with Checking(self._thread):
                self.notify(event)

    @dispatch.uncompiled
    def notify(self, event: object) -> None:
        """Call the handlers in the caller's own state, which costs less."""
        for handler in self._handlers.get(type(event), ()):
            try:
                if self._thread.profiled:
                    with profiler.unrecorded():
                        handler(event)
                else:
                    handler(event)
            except SanitizerError:
                raise
            except Exception as error:
                self._thread.bug(error)

    def offer(self, event: object) -> bool:
        """Call the handlers until one takes the event by returning True."""
        return any(handler(event) for handler in self._handlers.get(type(event), ()))
