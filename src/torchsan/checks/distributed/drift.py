"""Copies of a model whose weights are not the same on every rank."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from torchsan._compat import distributed
from torchsan._compat.modules import plain_path
from torchsan.checks.distributed import teams
from torchsan.checks.distributed.records import Collective
from torchsan.checks.distributed.samples import Group, Sample, Update
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.findings import Remark
from torchsan.findings.words import counted

TOLERANCE = 1e-5
"""Of a norm. Two machines may round the same update differently."""
PATIENCE = 2000
"""Backward passes in which a program may still average the weights, as local SGD does."""
REGULAR = 3
"""Gathers in so many steps are a part of training, and no evaluation at the end."""

_CAUSES = {
    "start": (
        "the ranks apply the same gradients to weights that differed from the start",
        "start every rank from the same weights: seed alike before the model is built, or run "
        "`dist.broadcast(p.data, 0)` for each parameter. Load a checkpoint on every rank",
    ),
    "update": (
        "the ranks have the same gradients, so the update differs, or one rank writes the weights",
        "use the same learning rate on every rank: step the scheduler everywhere, with a metric "
        "that was all-reduced. Call `optimizer.step()` and `load_state_dict` on every rank",
    ),
    "bypassed": (
        "the DDP wrapper was not called in this step, so no gradient was averaged",
        "call the wrapper, `model(...)`, and not `model.module` or a method of it: compute the "
        "loss inside `forward`",
    ),
    "no_sync": (
        "every forward pass of this step ran under `no_sync`, so no gradient was averaged",
        "run the last forward and backward pass before each update outside `no_sync`",
    ),
    "unequal": (
        "the gradients differ between the ranks, though the DDP wrapper was called",
        "call `backward()` on the wrapper's result, and not `torch.autograd.grad`. Change the "
        "gradients only in ways that are the same on every rank, and step on every rank",
    ),
    "outside": (
        "the optimizer holds it, but DDP does not, so its gradient is not averaged",
        "make it a trainable parameter of the model before that is wrapped in DDP, or wrap its "
        "module in a DDP of its own",
    ),
}


@dataclass
class _History:
    """Of one optimizer and one peer."""

    equal_at_first: set[int]
    agreed_step: int | None = None
    first: Draft | None = None
    first_number: int = 0
    blamed: int = 0
    size: int = 0
    """Of the largest parameter that differs."""


class Drift:
    def __init__(self, monitor: Monitor, rank: int) -> None:
        self._monitor = monitor
        self._rank = rank
        self._histories: dict[tuple[int, int], _History] = {}
        self._largest_shared = 0
        """The most floats that the program itself has sent since its first update."""
        self._gather_steps: set[int] = set()
        self._is_reported = False

    def before(self, collective: Collective) -> None:
        if collective.issuer != "program" or "float" not in (collective.dtype or ""):
            return
        if "gather" in collective.op or collective.op == "all_to_all":
            if len(self._gather_steps) < REGULAR:
                self._gather_steps.add(collective.step)
            if len(self._gather_steps) < REGULAR:
                return
        if collective.step:
            self._largest_shared = max(self._largest_shared, math.prod(collective.shape or ()))

    def compare(self, update: Update, theirs: Sample, group: Group) -> None:
        mine, parameters = update.sample, update.parameters
        numbers = (*mine.weights, *mine.gradients, *theirs.weights, *theirs.gradients)
        if self._is_reported or not all(map(math.isfinite, numbers)):
            return
        differing = _differing(mine.weights, theirs.weights)
        key = mine.layout, group.peer
        equal = set(range(len(parameters))).difference(differing)
        history = self._histories.setdefault(key, _History(equal))
        cause, blamed = _cause(update, theirs, group, history, differing)
        if not differing:
            history.agreed_step = update.step
        if history.first is not None and history.blamed in equal:
            history.first = None
            self._monitor.reporter.dismiss((Drift, key))
        if not blamed:
            return
        if history.first is None:
            history.blamed = blamed[0]
            history.first_number = mine.number
            history.size = max(update.sizes[place] for place in blamed)
            history.first = self._draft(update, theirs, group, history, cause, blamed)
        elif mine.number > history.first_number:
            is_certain = cause in ("start", "update")
            pending = _Pending(self, history.first, cause, history.size)
            if is_certain or (mine.number > history.first_number + PATIENCE and pending.draft()):
                self._is_reported = True
                self._monitor.reporter.dismiss((Drift, key))
                self._monitor.reporter.send(history.first)
            else:
                self._monitor.reporter.hold((Drift, key), pending, until="end")

    def is_meant(self, cause: str, size: int) -> bool:
        """Whether the program sends enough to average the weights, or to combine shards, itself."""
        is_sharded = cause == "outside" and len(self._gather_steps) >= REGULAR
        return self._largest_shared >= size or is_sharded

    def _draft(
        self,
        update: Update,
        theirs: Sample,
        group: Group,
        history: _History,
        cause: str,
        blamed: list[int],
    ) -> Draft:
        parameters = update.parameters
        first, agreed = blamed[0], history.agreed_step
        name = _name(parameters[first]) or f"parameter {first} of the optimizer"
        moment = f"after {counted(update.step, 'step')}" if update.step else "before any step"
        norms = update.sample.weights[first], theirs.weights[first]
        why, hint = _CAUSES[cause]
        remarks = [
            Remark(
                "norm", f"{norms[0]:.7g} on rank {self._rank}, {norms[1]:.7g} on rank {group.peer}"
            ),
            Remark("cause", why),
        ]
        if agreed is not None:
            when = f"after {counted(agreed, 'step')}" if agreed else "before the first step"
            remarks.insert(1, Remark("last agreed", when))
        fault = Fault(
            "replica-drift",
            f"`{name}` differs between rank {self._rank} and rank {group.peer} {moment}, so the "
            "ranks train different models",
            hint,
            f"{len(blamed)} of this optimizer's {counted(len(parameters), 'parameter')} "
            f"differ{'s' * (len(blamed) == 1)}",
            {"parameters": [name], "count": len(blamed), "peer": group.peer, "agreed_step": agreed},
            "warning",
            tuple(remarks),
        )
        return Draft(fault, update.site, phase="optimizer", step=update.step)


@dataclass
class _Pending:
    drift: Drift
    first: Draft
    cause: str
    size: int

    def draft(self) -> Draft | None:
        return None if self.drift.is_meant(self.cause, self.size) else self.first


def _differing(mine: Sequence[float], theirs: Sequence[float]) -> list[int]:
    pairs = enumerate(zip(mine, theirs, strict=True))
    return [place for place, pair in pairs if not math.isclose(*pair, rel_tol=TOLERANCE)]


def _cause(
    update: Update,
    theirs: Sample,
    group: Group,
    history: _History,
    differing: list[int],
) -> tuple[str, list[int]]:
    """Why parameters that should be copies differ, and which. Shards differ in gradient too."""
    if not differing:
        return "", []
    gradients, parameters = update.sample.gradients, update.parameters
    wrappers = [each for each in teams.wrappers if group.peer in distributed.ranks_of(each)]
    owners = {id(p): each for each in wrappers for p in distributed.reduced_parameters(each)}
    held = [owners[each] for each in parameters if each in owners]
    # Clipping gives a lone gradient the same norm everywhere.
    has_enough = sum(map(bool, gradients)) >= (1 if held else 2)
    if has_enough and not _differing(gradients, theirs.gradients):
        trained = [place for place in differing if gradients[place]]
        return "update" if history.agreed_step is not None else "start", trained
    if not held or any(map(distributed.has_comm_hook, held)):  # A hook may mean not to reduce.
        return "", []
    if wrapped := [place for place in differing if parameters[place] in owners]:
        synced = update.synced.get(id(owners[parameters[wrapped[0]]]))
        return {None: "bypassed", False: "no_sync", True: "unequal"}[synced], wrapped
    others = {id(p) for each in teams.wrappers for p in distributed.reduced_parameters(each)}
    began_equal = (place for place in differing if place in history.equal_at_first)
    outside = [place for place in began_equal if parameters[place] not in others]
    ignores_some = any(each.parameters_to_ignore for each in held)
    return "outside", [] if ignores_some else outside


def _name(parameter: int) -> str | None:
    """Its path in the largest module that holds it. No module need have been seen running."""
    paths = [
        plain_path(path)
        for module in gc.get_objects()
        if issubclass(type(module), Module)
        and not isinstance(module, DistributedDataParallel)
        and "_parameters" in vars(module)
        for path, each in module.named_parameters()
        if id(each) == parameter
    ]
    return max(paths, key=lambda path: (path.count("."), path), default=None)
