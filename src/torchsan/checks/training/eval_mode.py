"""Training that goes on in `eval` mode after a validation."""

from dataclasses import dataclass

import torch
from torch import nn

from torchsan._compat import training
from torchsan._compat.modules import modules_of, parameters_of
from torchsan.checks.training.calls import ModeSet
from torchsan.checks.training.evaluation import Evaluations
from torchsan.checks.training.forwards import Forwards, outermost_call
from torchsan.checks.training.run import Run
from torchsan.core import events, optimizers
from torchsan.core.identity import ByIdentity
from torchsan.core.sites import Site
from torchsan.findings import Severity
from torchsan.findings.words import counted

PATIENCE = 10
MOST_WAITS = 512
"""After `eval()`, so many layers of other models may run before the model itself does."""


@dataclass
class _Switch:
    """The `eval()` call that took a model out of training mode."""

    site: Site
    step: int
    is_validated: bool = False
    """A pass without gradients came next."""
    is_repeated: bool = False
    updates: int = 0


class EvalMode:
    def __init__(self, run: Run, forwards: Forwards, evaluations: Evaluations) -> None:
        self._run = run
        self._forwards = forwards
        self._dropping = evaluations.dropping
        self._switches: ByIdentity[_Switch] = ByIdentity()
        self._fresh: ByIdentity[_Switch] = ByIdentity()
        self._inside: set[int] = set()
        self._follows = False
        self._waits = 0
        self._called: int | None = None
        run.monitor.events.subscribe(ModeSet, self._mode_set)
        run.monitor.events.subscribe(events.UpdateStarts, self._before_update)

    def _mode_set(self, event: ModeSet) -> None:
        module = event.module
        if id(module) in self._inside:  # `train` calls itself on each child.
            self._inside.remove(id(module))
            return
        self._inside = {id(each) for each in modules_of(module)} - {id(module)}
        if event.training:
            self._switches.drop(module)
            self._fresh.drop(module)
            return
        site, switch = self._run.monitor.sites.live(), self._switches.get(module)
        if module.training:
            switch = self._switches.set(module, _Switch(site, self._run.monitor.session.step))
        elif switch is None:
            return
        elif switch.site.line == site.line:
            switch.is_repeated = switch.updates > 0
        self._fresh.set(module, switch)
        self._waits, self._called = 0, None
        self._forwards.listeners[self] = self._forward

    def _forward(self) -> None:
        """A model's own next pass tells what its `eval()` was for. A teacher's may come first."""
        outer = outermost_call()
        self._waits += 1
        if outer is not None and id(outer.model) != self._called:
            self._called = id(outer.model)
            for model, switch in self._fresh.items():
                if _holds(model, outer.model) or _holds(outer.model, model):
                    self._fresh.drop(model)
                    if torch.is_grad_enabled() or _is_frozen_part(model, outer.model):
                        self._switches.drop(model)  # It was for the training that follows.
                    else:
                        switch.is_validated = self._follows = True
        if self._waits >= MOST_WAITS or not self._fresh.items():
            self._fresh = ByIdentity()
            del self._forwards.listeners[self]

    def _before_update(self, event: events.UpdateStarts) -> None:
        if not self._follows:
            return
        followed = [each for each in self._switches.items() if each[1].is_validated]
        self._follows = bool(followed)
        for model, switch in followed:
            if switch.updates >= PATIENCE and not switch.is_repeated:
                continue
            learning = {id(p) for p in optimizers.parameters(event.optimizer) if p.grad is not None}
            own = list(map(id, parameters_of(model)))
            if switch.updates == 0 and not self._all_off(model):
                self._switches.drop(model)
            elif 2 * len(learning.intersection(own)) > len(own):
                switch.updates += 1
                if switch.updates >= PATIENCE:
                    self._judge(model, switch, event)
            elif self._run.monitor.session.step > switch.step + PATIENCE and not switch.updates:
                self._switches.drop(model)  # Another optimizer's model, or a frozen one.

    def _layers(self, model: nn.Module) -> list[nn.Module]:
        return [
            each for each in modules_of(model) if _depends_on_mode(each) or self._dropping.get(each)
        ]

    def _all_off(self, model: nn.Module) -> bool:
        layers = self._layers(model)
        return bool(layers) and not any(layer.training for layer in layers)

    def _judge(self, model: nn.Module, switch: _Switch, event: events.UpdateStarts) -> None:
        run = self._run
        # A model that never trained in training mode may be meant to train without dropout.
        is_sure = switch.is_repeated or run.of(event.optimizer).updates >= switch.updates
        severity: Severity = "warning" if is_sure else "note"
        if self._all_off(model):
            layers = counted(len(self._layers(model)), "dropout or batch norm layer")
            run.send(
                run.draft(
                    "training-in-eval-mode",
                    f"{switch.updates} updates have run in `eval` mode since a validation, with "
                    f"the model's {layers} switched off",
                    "call `model.train()` after the validation, or at the start of each epoch",
                    switch.site,
                    ("the update is at", run.monitor.sites.live()),
                    severity,
                    steps=switch.updates,
                )
            )
        if is_sure:
            self._switches.drop(model)


def _holds(whole: nn.Module, part: nn.Module) -> bool:
    return any(each is part for each in modules_of(whole))


def _is_frozen_part(part: nn.Module, model: nn.Module) -> bool:
    """Other layers of the model are in training mode. A wrapper has none of its own."""
    inside = set(map(id, modules_of(part)))
    others = (each for each in modules_of(model) if each.training and id(each) not in inside)
    return any(True for each in others for _ in parameters_of(each, recurse=False))


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, training.dropout_class()):
        return vars(module)["p"] > 0
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0 and getattr(module, "num_layers", 2) > 1
    return isinstance(module, training.batch_norm_class()) and vars(module)["track_running_stats"]
