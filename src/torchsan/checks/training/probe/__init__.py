"""`--probe`: asks autograd, on a copy of the model, which inputs one output depends on."""

import torch
from torch import Tensor, nn

from torchsan.checks.training.forwards import Forwards, outermost_call
from torchsan.checks.training.probe import future, samples
from torchsan.checks.training.probe.dependence import Dependence
from torchsan.checks.training.probe.subject import NotPlain, Subject
from torchsan.checks.training.run import Run
from torchsan.core import events
from torchsan.core.identity import ByIdentity
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call

LOSSES = (
    "nll_loss_forward",
    "nll_loss2d_forward",
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "gather",
)
SECOND_LOOK = 16
"""A branch that starts with weights of 0 passes no gradient in the first update."""
MOST_MODELS, MOST_INPUTS, MOST_TARGETS = 4, 2, 8


class Probe:
    def __init__(self, run: Run, forwards: Forwards) -> None:
        self._run = run
        self._forwards = forwards
        self._subjects: list[Subject] = []
        self._targets: list[future.Target] = []
        self._seen: ByIdentity[bool] = ByIdentity()
        self._updates = 0
        self._listen()
        run.monitor.rules.after(LOSSES, self._loss)
        run.monitor.events.subscribe(events.BackwardStarts, self._before_backward)
        run.monitor.events.subscribe(events.UpdateEnded, self._after_update)
        run.monitor.events.subscribe(events.Ending, self._ending)

    def _listen(self) -> None:
        self._seen = ByIdentity()
        self._forwards.listeners[self] = self._forward

    def _after_update(self, event: object) -> None:
        self._updates += 1
        if self._updates == SECOND_LOOK:
            self._listen()
        elif self._updates in (MOST_MODELS, SECOND_LOOK + MOST_MODELS):
            self._forwards.listeners.pop(self, None)

    def _forward(self) -> None:
        outer, monitor = outermost_call() if torch.is_grad_enabled() else None, self._run.monitor
        if outer is None or self._seen.get(outer.model) or len(self._subjects) >= MOST_MODELS:
            return
        self._seen.set(outer.model, True)
        if _is_one_layer(outer.model):
            return
        self._forwards.want_ops(1 << 30)  # The loss's target may be made inside the model.
        with monitor.checking():
            try:
                self._subjects.append(
                    Subject(monitor, *outer[:3], monitor.sites.live().outside_modules)
                )
            except NotPlain:
                monitor.session.cannot_see(
                    "--probe of a model whose arguments are not plain tensors"
                )

    def _loss(self, call: Call) -> None:
        if self._subjects and call.site is not None:
            values = call.args[2 if call.info.name == "gather" else 1]
            if type(values) is Tensor and call.args[0].is_floating_point():
                target = future.Target(values.detach().clone(), call.bound.get("ignore_index"))
                self._targets = [*self._targets[1 - MOST_TARGETS :], target]

    def _before_backward(self, event: events.BackwardStarts) -> None:
        subjects, targets, self._subjects, self._targets = self._subjects, self._targets, [], []
        session = self._run.monitor.session
        for subject in subjects:
            try:
                drafts = self._examine(subject, targets)
            except Exception as error:  # The model's own code has run, with inputs of torchsan's.
                kind = type(subject.model).__name__
                session.cannot_see(f"--probe of {kind}, whose copy failed ({type(error).__name__})")
                continue
            session.checked["probe"] += 1
            for draft in drafts:
                self._run.send(draft)

    def _examine(self, subject: Subject, targets: list[future.Target]) -> list[Draft]:
        places = [place for place, each in enumerate(subject.inputs) if _is_data(each)][
            :MOST_INPUTS
        ]
        aligned = {place: future.alignment(subject.inputs[place], targets) for place in places}
        mixed, leaks = [], []
        for place, alignment in aligned.items():
            dependence = Dependence(subject, place)
            if not dependence.is_used():
                continue
            is_shifted = alignment is not None and bool(alignment.shift)
            if not (is_shifted and alignment and alignment.time == 0):
                mixed.append(samples.verdict(self._run, dependence, is_shifted))
            if alignment is not None:
                leaks.append((is_shifted, future.verdict(self._run, dependence, alignment)))
        # An encoder may see all of the text that its decoder, which does not, is to write.
        shifted = [draft for is_shifted, draft in leaks if is_shifted]
        found = [*mixed, *(shifted * all(shifted) if shifted else [draft for _, draft in leaks])]
        return [draft for draft in found if draft is not None][:1]

    def _ending(self, event: object) -> None:
        session = self._run.monitor.session
        if not (session.checked["probe"] or session.is_child):
            del session.checked["probe"]
            session.cannot_see("--probe, which met no training step of a model that it could run")


def _is_one_layer(model: nn.Module) -> bool:
    """Which axis is the batch is a guess for a layer of torch's that is called by itself."""
    return type(model).__module__.startswith("torch.nn.modules.") and not isinstance(
        model, nn.Sequential
    )


def _is_data(tensor: Tensor) -> bool:
    """Not a mask, or a number for each sample."""
    is_number = tensor.is_floating_point() or not (
        tensor.is_complex() or tensor.dtype is torch.bool
    )
    return (
        tensor.dim() > 1
        and is_number
        and (len(tensor.unique()) > 2 or (tensor.is_floating_point() and tensor.dim() > 2))
    )
