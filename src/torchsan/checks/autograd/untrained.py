"""Weights of an optimizer that feed the loss, and that a cut leaves without a gradient."""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat.modules import modules_of, parameters_of
from torchsan._compat.tensors import readable_values
from torchsan.checks.autograd.kinds import KINDS, Cut
from torchsan.checks.autograd.reach import Reach
from torchsan.core import optimizers
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.names import parameter_names
from torchsan.core.reporter import Draft
from torchsan.findings import Remark
from torchsan.findings.words import counted, first_few

_MAY_BE_MEANT = Remark(
    "note",
    "`no_grad` around whole layers is also a way to freeze them, so this may be what you mean",
)


@dataclass
class Suspect:
    cut: Cut
    names: dict[int, str]
    """Of its weights, by their ids."""
    sums: dict[int, float]
    is_meant_to_train: bool
    step: int
    weights: list[weakref.ref[Tensor]]

    def draft(self) -> Draft | None:
        names, cut = list(self.names.values()), self.cut
        if not names:
            return None
        remarks = [Remark("weights", first_few(names))]
        fault = Fault(
            "weights-cut-off",
            f"{cut.words} cuts {counted(len(names), 'weight tensor')} of the optimizer off from "
            "the loss, and no gradient ever reached them",
            f"{cut.hint}. If they should stay as they are, call `requires_grad_(False)` on them",
            details={"count": len(names), "weights": names},
            severity="warning" if self.is_meant_to_train else "note",
            remarks=(*remarks, *[_MAY_BE_MEANT] * (not self.is_meant_to_train)),
        )
        return cut.blamed_for(fault, self.step)


def _sum(weight: Tensor) -> float:
    values = readable_values(weight)
    return 0.0 if values is None else float(values.abs().sum())


def _has_gradient(weight: Tensor, zero_is_none: bool) -> bool:
    return weight.grad is not None and not (zero_is_none and _sum(weight.grad) == 0)


class Untrained:
    """For one optimizer. The verdict waits for the end of the run, as a cut may be for a warm-up."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.updates = 0
        self.suspects: list[Suspect] = []
        self._trained: set[int] = set()
        self._idle: set[int] = set()
        self._were_frozen: set[int] = set()

    def find(self, optimizer: Optimizer, has_flat_op: bool) -> bool:
        """Note the weights that have had no gradient so far. True if there is a new one."""
        before, self._idle = self._idle, set()
        for weight in optimizers.parameters(optimizer):
            if not weight.requires_grad:
                self._were_frozen.add(id(weight))
            elif id(weight) not in self._trained:
                (self._trained if _has_gradient(weight, has_flat_op) else self._idle).add(
                    id(weight)
                )
        return bool(self._idle - before)

    def idle_among(self, optimizer: Optimizer) -> list[Tensor]:
        return [weight for weight in optimizers.parameters(optimizer) if id(weight) in self._idle]

    def blame(self, optimizer: Optimizer, cuts: list[Cut], reached: int, reach: Reach) -> None:
        taken = {key for suspect in self.suspects for key in suspect.names}
        idle = [weight for weight in self.idle_among(optimizer) if id(weight) not in taken]
        idle = [weight for weight in idle if not reach.bit(weight) & reached]
        for cut in sorted(cuts, key=lambda cut: KINDS[cut.kind].rank) if idle else ():
            behind = [weight for weight in idle if reach.bit(weight) & cut.weights]
            if not behind or not (names := self._names(behind)):
                continue
            idle = [weight for weight in idle if id(weight) not in names]
            groups = [{id(w) for w in group["params"]} for group in optimizer.param_groups]
            # The program has singled these weights out, or else trains none at all.
            is_meant = (
                cut.kind != "no_grad"
                or cut.site in reach.with_frozen_weights
                or not self._were_frozen.isdisjoint(names)
                or any(group and group <= self._idle for group in groups)
            )
            sums = {id(weight): _sum(weight) for weight in behind}
            cut.site.pin_module()
            step, weights = self._monitor.session.step, list(map(weakref.ref, behind))
            self.suspects.append(suspect := Suspect(cut, names, sums, is_meant, step, weights))
            self._monitor.reporter.hold((Suspect, id(suspect)), suspect, "end")

    def _names(self, weights: list[Tensor]) -> dict[int, str]:
        """Those of a layer in eval mode are left out: it is frozen on purpose."""
        models = self._monitor.sites.models()
        layers = (layer for model in models for layer in modules_of(model) if not layer.training)
        frozen = {id(weight) for layer in layers for weight in parameters_of(layer, recurse=False)}
        names = parameter_names(models)
        return {
            id(weight): names.get(id(weight)) or f"a tensor of shape {list(weight.shape)}"
            for weight in weights
            if id(weight) not in frozen
        }

    def acquit_others(self) -> None:
        """The next stage of a training may have an optimizer of its own, and no cut."""
        for suspect in self._monitor.reporter.all_held(Suspect).values():
            for weight in (ref() for ref in suspect.weights):
                if weight is not None and id(weight) in self._trained:
                    suspect.names.pop(id(weight), None)

    def acquit(self, optimizer: Optimizer, compares_values: bool) -> None:
        """A weight gets a gradient after all, or is moved in another way, as by a moving average."""
        weights = {id(weight): weight for weight in optimizers.parameters(optimizer)}
        for suspect in self.suspects:
            is_flat = suspect.cut.kind == "flat"  # Weight decay moves those.
            for key in list(suspect.names):
                weight = weights.get(key)
                if (
                    weight is None
                    or not weight.requires_grad
                    or ((compares_values or not is_flat) and _has_gradient(weight, is_flat))
                    or (compares_values and not is_flat and _sum(weight) != suspect.sums[key])
                ):
                    del suspect.names[key]
                    self._trained.add(key)
        self.suspects = [suspect for suspect in self.suspects if suspect.names]
