"""A loss or a softmax that is given the wrong kind of input."""

from typing import NamedTuple

import torch.nn.functional as F

from torchsan._compat import training
from torchsan._compat.graphs import LAYERS, kind_of
from torchsan.checks.training.forwards import arguments_of
from torchsan.checks.training.graphs import RESHAPING, Graphs, Node, before, producer
from torchsan.checks.training.run import Run
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings.words import number

CODE = "wrong-loss-input"
MOST_ASKS = 3

_PROBABILITIES = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_TAKES_LOGITS = {
    "LogSoftmax": ("`cross_entropy` or `log_softmax`", "softmax"),
    "Logsumexp": ("`logsumexp`", "softmax"),
    "BinaryCrossEntropyWithLogits": ("`binary_cross_entropy_with_logits`", "sigmoid"),
    "LogSigmoid": ("`logsigmoid`", "sigmoid"),
    "Softmax": ("`softmax`", "softmax"),
    "Sigmoid": ("`sigmoid`", "sigmoid"),
}
_TAKES_LOGS = ("NllLoss", "NllLoss2D")
_SCORES = (*LAYERS, "Relu", "Tanh")
_POINTWISE = (RESHAPING - {"Permute", "Transpose", "T"}) | {
    *("Tanh", "Relu", "LeakyRelu", "Sigmoid", "MaskedFill", "Div", "Mul", "Add")
}


class _Wrong(NamedTuple):
    code: str
    message: str
    hint: str
    source: Node | None = None
    """The activation that is one too many."""


def _is_layer(node: Node) -> bool:
    """A product with weights, or the addition of a bias."""
    inputs = [kind_of(each) for each, _ in node.next_functions]
    return kind_of(node) in _SCORES or (kind_of(node) == "Add" and "AccumulateGrad" in inputs)


def _applied_twice(node: Node) -> _Wrong | None:
    source = producer(node)
    if source is None or kind_of(source) not in _PROBABILITIES:
        return None
    (taker, applied), given = _TAKES_LOGITS[kind_of(node)], _PROBABILITIES[kind_of(source)]
    # A softmax of gates, a gate of weights, and softmaxes along two dimensions, are designs.
    is_loss = kind_of(node) in ("LogSoftmax", "BinaryCrossEntropyWithLogits")
    if not is_loss and applied != given:
        return None
    if kind_of(node) == "Softmax" and _along(node) != _along(source):
        return None
    return _Wrong(
        CODE,
        f"{taker} takes logits and applies {applied} itself, but its input is already the result "
        f"of `{given}`",
        f"pass the logits: leave out that `{given}`, and apply it only where probabilities are shown",
        source,
    )


def _along(softmax: Node) -> tuple[tuple[int, ...], int]:
    return training.result_shape(softmax), training.softmax_dim(softmax)


def _no_logarithms(node: Node) -> _Wrong | None:
    source = producer(node)
    # Unreduced, `nll_loss` also serves to pick one value of each row.
    if source is None or not training.is_reduced(node):
        return None
    takes = "`nll_loss` takes log-probabilities, but its input is"
    if given := _PROBABILITIES.get(kind_of(source)):
        hint = f"use `log_softmax` in place of that `{given}`"
        return _Wrong(CODE, f"{takes} the result of `{given}`", hint, source)
    if _is_layer(source):
        hint = "use `cross_entropy` (`nn.CrossEntropyLoss`), which takes logits"
        return _Wrong(CODE, f"{takes} the raw output of a layer", hint)
    return None


def _over_one_value(node: Node) -> _Wrong | None:
    """Only where a layer's width makes the size 1: a sequence or a batch may have that by chance."""
    shape, dim = _along(node)
    if not shape or shape[dim] != 1 or max(shape) == 1 or dim == 0:
        return None
    layer = producer(node, _POINTWISE)
    if layer is None or kind_of(layer) not in LAYERS or training.result_shape(layer)[1] != 1:
        return None
    weights = (each for each, _ in layer.next_functions[1:] if each is not None)
    if not any("AccumulateGrad" in (kind_of(w), kind_of(producer(w))) for w in weights):
        return None
    # A layer's outputs lie along its last dimension, and a convolution's along the second.
    if dim != (1 if kind_of(layer) == "Convolution" else len(shape) - 1):
        return None
    # Scores of shape (batch, items, 1) may have lost their last dimension, and have one item.
    earlier = map(training.result_shape, before(node, _POINTWISE))
    if any(len(each) > len(shape) and each[-2:] == (1, 1) for each in earlier):
        return None
    others = [place for place, size in enumerate(shape) if size > 1]
    if kind_of(node) == "LogSoftmax" or others == [0]:
        hint = (
            "for one score a sample, use `sigmoid` and `binary_cross_entropy_with_logits`; to "
            "weigh the rows against each other, pass `dim=0`"
        )
    else:
        hint = f"pass the dimension whose entries are to be weighed, such as `dim={others[-1]}`"
    return _Wrong(
        "softmax-of-one-value",
        f"softmax runs along dimension {dim} of a tensor of shape {list(shape)}, which has size 1, "
        "so every probability is 1 and no gradient passes",
        hint,
    )


class LossInputs:
    def __init__(self, run: Run, walks: Graphs) -> None:
        self._run = run
        self._walks = walks
        self._asks = 0
        self._judged: set[Site | None] = set()
        walks.readers.append(self._read)
        run.monitor.rules.after(("xlogy",), self._kl_div)

    def _read(self, nodes: list[Node]) -> None:
        for node in nodes:
            name = kind_of(node)
            wrong = None
            if name in _TAKES_LOGS:
                wrong = _no_logarithms(node)
            elif name in _TAKES_LOGITS:
                wrong = _applied_twice(node)
                if wrong is None and name.endswith("Softmax"):
                    wrong = _over_one_value(node)
            if wrong is not None:
                self._report(node, wrong)

    def _report(self, node: Node, wrong: _Wrong) -> None:
        run, reporter, key = self._run, self._run.monitor.reporter, ("no line yet", wrong.message)
        site = self._walks.site_of(node)
        if site is None:
            # At `watch`, the lines come from the next step. If there is none, this one has to do.
            run.hold(key, run.draft(*wrong[:3]), "end")
            if self._asks < MOST_ASKS and not reporter.is_dismissed(key):
                self._asks, run.wants_ops = self._asks + 1, True
                self._walks.want(2)
            return
        reporter.dismiss(key, for_good=True)
        source = wrong.source and self._walks.site_of(wrong.source)
        if site.is_in_package and (source or site).is_in_package:
            return  # A library's own design, which the user did not write.
        origin = "its input comes from", source
        if source is not None and not _is_torchs_layer(source):
            site, origin = source, ("the result is used at", site)
        run.send(run.draft(*wrong[:3], site, origin))

    def _kl_div(self, call: Call) -> None:
        """It is made of plain ops, so its node does not tell it from other arithmetic."""
        if call.site in self._judged:
            return
        self._judged.add(call.site)
        given = (arguments_of(F.kl_div) or {}).get("input")
        if given is None or not given.requires_grad or not given.numel():
            return
        if type(given) is type(call.result) and (largest := given.detach().max().item()) > 1e-2:
            run = self._run
            message = (
                "`kl_div` takes log-probabilities as its first argument, which are at most 0, "
                f"but is given values up to {number(largest)}"
            )
            hint = "pass `logits.log_softmax(-1)` first, and the target probabilities second"
            run.send(run.draft(CODE, message, hint, call.site, value=largest))


def _is_torchs_layer(site: Site) -> bool:
    """Its line is then that of the whole model's call."""
    return any(type(module).__module__.startswith("torch.nn.") for module in site.modules[:1])
