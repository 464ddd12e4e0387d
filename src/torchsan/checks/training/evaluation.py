"""An evaluation with dropout or batch statistics on.

A pass in training mode is no mistake in itself, so its results are followed until the next update.
"""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchsan._compat import autograd, dispatch, training
from torchsan._compat.modules import modules_of
from torchsan._compat.tensors import tensors_in
from torchsan.checks.training.forwards import Forwards, Outermost, outermost_call
from torchsan.checks.training.run import Run
from torchsan.checks.training.values import checksum
from torchsan.core import events
from torchsan.core.identity import ByIdentity
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import Severity

DROPOUTS = ("bernoulli", "native_dropout")
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
LOSSES = (
    *("nll_loss_forward", "nll_loss2d_forward", "mse_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
COMPARISONS = ("eq", "ne", "sub")
CHOICES = ("argmax", "max", "topk")
SPREADS = ("std", "var", "std_mean", "var_mean")

SAMPLES = 4
"""So many passes over one input are samples of its output, as in MC dropout."""
MOST_PASSES = 2000
MOST_STRETCHES = 3
"""For each line that calls a model."""
MOST_ASKS, FIRST_CALLS = 8, 3


@dataclass
class _Stretch:
    """The passes that one line has made in training mode since the last update."""

    model: weakref.ref[nn.Module]
    first: Site
    has_grad: bool
    ignores_eval: bool
    layer: tuple[str, Site]
    inputs: Counter[object] = field(default_factory=Counter)
    is_unreached: bool = False
    """It is a dropout layer that is no registered part of the model."""
    is_bare: bool = False
    """The model is one dropout layer, which may be there to make noisy inputs."""
    is_scored: bool = False
    is_chosen_from: bool = False
    is_read: bool = False
    is_meant: bool = False
    is_open: bool = True
    has_asked_again: bool = False


def is_dropout(run: Run, call: Call) -> bool:
    """On the CPU, dropout makes an empty tensor and fills it with `bernoulli_`, in one call."""
    if call.info.name == "native_dropout":
        return call.args[2] is not False
    if not call.info.written or isinstance(call.bound.get("p"), Tensor):
        return False
    origin = run.monitor.origins.makers(call.args[0])[-1]
    return origin.is_allocation and origin.site is call.site


class Evaluations:
    def __init__(self, run: Run, forwards: Forwards) -> None:
        self._run = run
        self._forwards = forwards
        self.dropping: ByIdentity[bool] = ByIdentity()
        """The modules that have been seen to run dropout."""
        self._tag = run.monitor.tags.declare("evaluation")
        self._open: dict[Hashable, _Stretch] = {}
        self._judged: Counter[Hashable] = Counter()
        self._cleared: set[tuple[Site, bool]] = set()
        self._asked: set[Site] = set()
        self._calls = 0
        self._follows = False
        run.monitor.rules.after((*DROPOUTS, *BATCH_NORMS), self._layer)
        forwards.on_call.append(self._call_starts)
        on = run.monitor.events.subscribe
        on(events.BackwardStarts, self._before_backward)
        on(events.ValueRead, self._value_read)
        on(events.UpdateEnded, lambda event: self._close(at_end=False))
        on(events.Ending, lambda event: self._close(at_end=event.error is None))

    def _has_learnt(self, model: nn.Module) -> bool:
        run = self._run
        return run.monitor.session.step > 0 or any(map(run.is_loaded, modules_of(model)))

    def _call_starts(self, model: nn.Module) -> None:
        """At `watch`: the first pass without gradients from each line is looked into."""
        monitor = self._run.monitor
        if monitor.sees_ops:
            return
        if self._open:
            self._call_is_unseen()
        if torch.is_grad_enabled() or self._calls >= FIRST_CALLS or len(self._asked) >= MOST_ASKS:
            return
        self._calls += 1
        if (site := monitor.sites.live()) not in self._asked and self._has_learnt(model):
            self._asked.add(site)
            self._forwards.want_ops(1)

    def _call_is_unseen(self) -> None:
        outer, has_grad = outermost_call(), torch.is_grad_enabled()
        for key, stretch in self._open.items():
            if outer is not None and key == (outer.caller, has_grad):
                stretch.is_read = True
                self._count_pass(stretch, outer)
            elif has_grad and not stretch.has_asked_again:
                stretch.has_asked_again = True  # This pass may be trained on the results.
                self._forwards.want_ops()

    def _layer(self, call: Call) -> None:
        site, has_grad = call.site, torch.is_grad_enabled()
        if site is None or (site, has_grad) in self._cleared or autograd.in_backward():
            return
        is_norm = call.info.name in BATCH_NORMS
        if is_norm and not (call.bound["training"] and call.bound["running_mean"] is not None):
            return
        outer = outermost_call()
        if outer is None or not (is_norm or is_dropout(self._run, call)):
            self._cleared.add((site, has_grad))
            return
        layer, key = site.modules[0], (outer.caller, has_grad)
        if not is_norm:
            self.dropping.set(layer, True)
        stretch = self._open.get(key)
        if stretch is None:
            if not self._has_learnt(outer.model) and not has_grad:
                return
            # The lines that run before the first update with gradients on are the training's own.
            is_trainings = has_grad and not self._run.monitor.session.step
            if is_trainings or self._judged[key] >= MOST_STRETCHES:
                self._judged[key] = MOST_STRETCHES
                self._cleared.add((site, has_grad))
                return
            stretch = self._open[key] = self._start(outer, site, has_grad, is_norm)
        if not is_norm and stretch.layer[0] != "dropout":
            stretch.layer = "dropout", site
        if site is stretch.first:
            self._count_pass(stretch, outer)
        self._tag.set(next(tensors_in(call.result)), stretch)

    def _start(self, outer: Outermost, site: Site, has_grad: bool, is_norm: bool) -> _Stretch:
        if not self._follows:
            self._follows = True
            self._run.monitor.rules.after(lambda info: not info.is_idle, self._follow)
        self._forwards.want_ops()
        model, layer = outer.model, site.modules[0]
        words = "batch norm with the statistics of each batch" if is_norm else "dropout"
        stretch = _Stretch(weakref.ref(model), site, has_grad, not model.training, (words, site))
        site.pin_module()
        is_part = any(each is layer for each in modules_of(model))
        stretch.is_unreached = isinstance(layer, training.dropout_class()) and not is_part
        stretch.is_bare = layer is model and isinstance(layer, training.dropout_class())
        # A layer that `eval()` has reached, and that is in training mode, was set back on purpose.
        stretch.is_meant = not model.training and layer.training and is_part
        return stretch

    def _count_pass(self, stretch: _Stretch, outer: Outermost) -> None:
        if len(stretch.inputs) < MOST_PASSES and not stretch.is_meant:
            with self._run.monitor.checking():
                held = [getattr(each, "x", each) for each in (*outer.args, *outer.kwargs.values())]
                inputs = list(tensors_in(held))
                key = tuple(map(checksum, inputs))
                is_tiled = not stretch.inputs and _repeats_each_row(inputs)
                stretch.inputs[key] += 1
                stretch.is_meant = is_tiled or (bool(key) and stretch.inputs[key] >= SAMPLES)

    def _follow(self, call: Call) -> None:
        if not self._open or call.site is None:
            return
        operands = list(tensors_in(call.args))
        tags = [self._tag.get(each) for each in operands]
        stretches = [each for each in tags if each is not None and each.is_open]
        name = call.info.name
        for stretch in stretches:
            is_outside = not any(each is stretch.model() for each in call.site.modules)
            others = [t for t, tag in zip(operands[:2], tags, strict=False) if tag is not stretch]
            if name in LOSSES or (name in COMPARISONS and is_outside and _are_alike(operands)):
                stretch.is_scored |= bool(others)
            # The largest of all values is no choice: it shows a range, or scales an image.
            is_choice = name in CHOICES and (name != "max" or "dim" in call.bound)
            stretch.is_chosen_from |= is_outside and is_choice
            if stretch.is_bare and call.site.modules:
                stretch.is_meant |= not call.site.modules[-1].training
            stretch.is_read |= name == "_local_scalar_dense"
            if is_outside and name in SPREADS and operands[0].dim() > 1:
                stretch.is_meant |= call.bound.get("dim") is not None
            if not stretch.has_grad and torch.is_grad_enabled():
                stretch.is_meant |= any(each.requires_grad for each in operands)
        if stretches:
            # One storage has one tag, so the others share the fate of the first.
            for other in stretches[1:]:
                other.is_meant |= other is not stretches[0]
            for result in tensors_in(call.result):
                self._tag.set(result, stretches[0])

    def _value_read(self, event: events.ValueRead) -> None:
        if self._open and (stretch := self._tag.get(event.tensor)) is not None:
            stretch.is_read = True

    def _before_backward(self, event: events.BackwardStarts) -> None:
        if self._open:
            trained_on = [self._tag.get(root) for root in event.roots]
            for stretch in self._open.values():
                is_unknown = stretch.has_grad and not self._run.monitor.sees_ops
                stretch.is_meant |= is_unknown or any(each is stretch for each in trained_on)

    def _close(self, at_end: bool) -> None:
        self._calls = 0
        if not self._open:
            return
        stretches, self._open = self._open, {}
        for key, stretch in stretches.items():
            stretch.is_open = False
            self._judged[key] += MOST_STRETCHES if stretch.is_meant else 1
            is_last = at_end and self._judged[key] == 1
            if (
                stretch.is_read
                and not stretch.is_meant
                and (draft := self._draft(stretch, is_last))
            ):
                self._run.send(draft)

    def _draft(self, stretch: _Stretch, is_last: bool) -> Draft | None:
        """`is_last`: this line runs only once the training is over."""
        words, site = stretch.layer
        predicts = not stretch.has_grad and (words == "dropout" or stretch.is_chosen_from)
        if not (stretch.is_scored or predicts):
            return None
        # Between updates, predictions may be an agent's actions, whose noise can be meant.
        is_sure = stretch.is_scored or is_last or stretch.ignores_eval
        severity: Severity = "warning" if is_sure else "note"
        use = "compared with targets" if stretch.is_scored else "read by the program"
        message = (
            f"the model runs {words} in an evaluation: its output is {use}, and not trained on"
        )
        origin: tuple[str, Site | None] = "the layer runs at", site
        if not stretch.ignores_eval:
            hint = "call `model.eval()` before evaluating, and `model.train()` afterwards"
            site = site.outside_modules
        else:
            origin = "the model is called at", site.outside_modules
            message += ", though the model is in `eval` mode"
            hint = (
                "make the layer in `__init__` and keep it as an attribute, or in an "
                "`nn.ModuleList`, so that `eval()` reaches it"
                if stretch.is_unreached
                else "pass `training=self.training` to `F.dropout`, or for attention "
                "`dropout_p=p if self.training else 0.0`"
            )
            severity = "note" if site.is_in_package else severity
        return self._run.draft("evaluation-in-train-mode", message, hint, site, origin, severity)


def _repeats_each_row(inputs: list[Tensor]) -> bool:
    """Whether one batch holds all the samples of MC dropout. Its first and last rows tell."""
    batches = [each for each in inputs if each.dim() > 1 and dispatch.stored_values(each) is each]
    batch = max(batches, key=Tensor.numel, default=None)
    if batch is None or not batch.numel():
        return False
    first, last = (int((batch == batch[end]).flatten(1).all(1).sum()) for end in (0, -1))
    return first == last >= SAMPLES and len(batch) % first == 0


def _are_alike(operands: list[Tensor]) -> bool:
    """Predictions and targets come in pairs, unlike a value and its threshold."""
    sizes = [operand.numel() for operand in operands[:2]]
    return len(sizes) == 2 and min(sizes) > 1 and max(sizes) <= 10 * min(sizes)
