"""What the checks share: the run's optimizers and models, when to look, and how to warn."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from torchsan._compat import training
from torchsan._compat.modules import parameters_of
from torchsan.checks.training.calls import OptimizerMade
from torchsan.core import events, optimizers
from torchsan.core.fault import Fault
from torchsan.core.identity import ByIdentity
from torchsan.core.monitor import Monitor
from torchsan.core.names import largest_first, parameter_names
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Severity
from torchsan.findings.words import counted
from torchsan.render.terminal import where

T = TypeVar("T")

FIRST_LOOKS = 2
"""The first updates of the run, and of each of its first optimizers, are all looked at."""
FIRST_OPTIMIZERS = 16
EARLY_UPDATES, EARLY_GAP, GAP = 128, 16, 128
"""After those, one update in `EARLY_GAP`, and later one in `GAP`."""


@dataclass
class Known:
    """An optimizer. Each check keeps its own state under its class."""

    made_at: Site | None
    updates: int = 0
    states: dict[type, Any] = field(default_factory=dict)

    def state(self, kind: type[T]) -> T:
        if kind not in self.states:
            self.states[kind] = kind()
        return self.states[kind]

    @property
    def words(self) -> str:
        place = self.made_at and self.made_at.location
        return f"the optimizer made at {where(place)}" if place else "the optimizer"

    def lines(self, step: Site) -> tuple[Site, tuple[str, Site | None]]:
        """The location and the origin. Where a library runs the loop, its one line says little."""
        if step.is_in_package and self.made_at is not None and not self.made_at.is_in_package:
            return self.made_at, ("the updates run at", step)
        return step, ("the optimizer was made at", self.made_at)


class Run:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.optimizers: ByIdentity[Known] = ByIdentity()
        self.called: ByIdentity[bool] = ByIdentity()
        """At `watch`, the outermost modules."""
        self.loaded: ByIdentity[bool] = ByIdentity()
        """The modules whose own parameters came from a state dict."""
        self.trained = monitor.tags.declare("trained")
        self.looks = True
        """Whether the step that is under way gets a close look."""
        # Preparing the data may use up the opening, and masks show only in the ops.
        self.wants_ops = monitor.session.has_opening and monitor.settings.opening_ops > 0
        """At `watch`, ask for every op of the next step."""
        self._updates = self._optimizers_made = 0
        self._looks_until = FIRST_LOOKS
        monitor.events.subscribe(OptimizerMade, lambda event: self._made(event.optimizer))
        monitor.events.subscribe(events.UpdateEnded, self._updated)

    def of(self, optimizer: Optimizer) -> Known:
        return self.optimizers.get(optimizer) or self.optimizers.set(optimizer, Known(None))

    def _made(self, optimizer: Optimizer) -> None:
        if self.optimizers.get(optimizer) is None:
            self.optimizers.set(optimizer, Known(self.monitor.sites.live()))
            self._optimizers_made += 1
            if self._optimizers_made <= FIRST_OPTIMIZERS:
                others = min(self._optimizers_made, 4) - 1  # Each takes its turn.
                self.looks, self._looks_until = True, self._updates + FIRST_LOOKS + others

    def _updated(self, event: events.UpdateEnded) -> None:
        known = self.of(event.optimizer)
        known.updates += 1
        if self.looks:
            for parameter in optimizers.parameters(event.optimizer):
                if parameter.grad is not None and type(parameter) is nn.Parameter:
                    self.trained.set(parameter, True)
        count = self._updates = self._updates + 1
        # Three in a row, as several optimizers may take turns.
        is_due = count % (EARLY_GAP if count < EARLY_UPDATES else GAP) < min(
            3, self._optimizers_made or 1
        )
        self.looks = is_due or count < self._looks_until

    def models(self) -> list[nn.Module]:
        """The outermost modules that have been called, the largest first."""
        found = [*self.monitor.sites.models(), *(model for model, _ in self.called.items())]
        return largest_first(found)

    def names(self) -> dict[int, str]:
        return parameter_names(self.models())

    def is_loaded(self, module: nn.Module) -> bool:
        """Whether the module's own parameters were read from a checkpoint."""
        own = parameters_of(module, recurse=False)
        return bool(self.loaded.get(module)) or any(map(training.is_from_file, own))

    def draft(
        self,
        code: str,
        message: str,
        hint: str,
        site: Site | None = None,
        origin: tuple[str, Site | None] = ("", None),
        severity: Severity = "warning",
        op: object = None,
        **details: Any,
    ) -> Draft:
        """`origin` is the other line of the two, with the words that lead up to it."""
        site, (words, other) = site or self.monitor.sites.live(), origin
        site.pin_module()
        fault = Fault(code, message, hint, details=details, severity=severity)
        draft = Draft(fault, site, op, self.monitor.thread.phase(), self.monitor.session.step)
        is_another = other is not None and other.line not in (None, site.line)
        return draft.with_origin(words, other if is_another else None)

    def send(self, draft: Draft) -> None:
        """Report it once. A comment on either of its lines silences it."""
        key: Hashable = draft.fault.code, draft.fault.severity, draft.site.line
        reporter = self.monitor.reporter
        if not (reporter.is_dismissed(key) or self.is_silenced(draft)):
            reporter.dismiss(key, for_good=True)
            reporter.send(draft)

    def hold(self, key: Hashable, draft: Draft, until: Any) -> None:
        if not self.is_silenced(draft):
            self.monitor.reporter.hold(key, draft, until)

    @staticmethod
    def is_silenced(draft: Draft) -> bool:
        return draft.origin is not None and draft.origin.site.silences(draft.fault.code)


def listed(names: list[str]) -> str:
    """As the subject of a sentence: "`a.weight` and 3 other parameters"."""
    more = f" and {counted(len(names) - 1, 'other parameter')}" if names[1:] else ""
    return f"`{names[0]}`{more}"
