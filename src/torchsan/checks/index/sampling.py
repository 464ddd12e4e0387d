"""Floats that a kernel reads as probabilities, weights, rates or standard deviations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan.checks.index.offence import FLOAT_DTYPES, EachElement, Offence, extremes
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition
from torchsan.findings.words import number

aten = torch.ops.aten

NAN_HINT = "the NaN was made earlier: if a model computed it, check that model's input and weights"


@dataclass(frozen=True)
class Parameter:
    """An argument that must lie between 0 and `top`."""

    name: str
    hint: str
    code: str = "probability-out-of-range"
    top: float = 1


BCE_INPUT = Parameter(
    "the input of `BCELoss`",
    "if these are logits (they span {low} to {high}), use `nn.BCEWithLogitsLoss`, which applies "
    "the sigmoid itself; if they are sums of probabilities, combine the logits instead",
)
BCE_TARGET = Parameter(
    "the target of `BCELoss`",
    "the targets span {low} to {high}: if they are pixels or -1 and 1, scale them to 0 to 1 (and "
    "do not normalize them); if they are class numbers, use `nn.CrossEntropyLoss`",
)
BERNOULLI = Parameter(
    "the probability of `bernoulli`",
    "the values span {low} to {high}: if they are logits, pass `logits.sigmoid()`; if they are "
    "pixels or follow a schedule, scale them to 0 to 1",
)
RATE = Parameter(
    "the rate of `poisson`",
    "if a layer predicts the rate, pass it through `F.softplus` or `exp`; if it is an image, add "
    "the noise before you normalize it",
    code="invalid-distribution-parameter",
    top=math.inf,
)
STD = Parameter(
    "the standard deviation of `normal`",
    "if it is learned, learn its logarithm and pass `log_std.exp()`; if it follows a schedule, "
    "end the schedule at 0",
    code="invalid-distribution-parameter",
    top=math.inf,
)


@dataclass
class Between(EachElement):
    parameter: Parameter

    def offenders(self, values: Tensor) -> Tensor:
        return ~((values >= 0) & (values <= self.parameter.top))

    def holds(self) -> bool:
        low, high = extremes(self.subject)
        return low >= 0 and high <= self.parameter.top

    def fault(self) -> Fault:
        parameter, bounded = self.parameter, self.parameter.top == 1
        offence = self.offence(1 if bounded else None)
        # Six digits would show the float just above 1 as 1.
        value = repr(offence.value) if number(offence.value) == "1" else number(offence.value)
        valid = "0 to 1" if bounded else "0 or more"
        return Fault(
            code=parameter.code,
            message=f"{value} is out of range for {parameter.name} (valid: {valid})",
            hint=self._hint(offence),
            label=offence.label("values", "out of range"),
            details=offence.details,
        )

    def _hint(self, offence: Offence) -> str:
        if math.isnan(offence.high):
            return NAN_HINT
        hint = self.parameter.hint.format(low=number(offence.low), high=number(offence.high))
        excess = max(-offence.low, offence.high - self.parameter.top)
        if excess < 4 * torch.finfo(self.subject.dtype).eps:
            return (
                f"if the excess of {excess:.1g} is only rounding, clamp it away; otherwise, {hint}"
            )
        return hint


@dataclass
class Weights(Rule):
    """Each row is finite, not negative, and not all zero."""

    def _unusable(self) -> Tensor:
        return ~((self.subject >= 0) & (self.subject < math.inf))

    def _empty_rows(self) -> Tensor:
        return self.subject.amax(-1) == 0

    def broken(self) -> Tensor:
        return self._unusable().any() | self._empty_rows().any()

    def holds(self) -> bool:
        low, high = extremes(self.subject)
        return low >= 0 and high < math.inf and (low > 0 or not self._empty_rows().any())

    def harmless(self) -> Tensor:
        return torch.where(self.broken(), 1, self.subject)

    def fault(self) -> Fault:
        unusable = self._unusable()
        if not unusable.any():
            offence = Offence.of(self.subject.sum(-1), self._empty_rows(), None)
            where = f" in row {offence.position[0]}" if offence.position else ""
            return Fault(
                code="invalid-sampling-weights",
                message=f"all {self.subject.shape[-1]} sampling weights{where} are 0, "
                "so there is nothing to draw",
                hint="if a mask or a filter can remove every candidate, skip such rows or keep "
                "one candidate in each",
                label=offence.label("rows", "all zero"),
                details={**offence.details, "shape": list(self.subject.shape)},
            )
        offence = Offence.of(self.subject, unusable, None)
        return Fault(
            code="invalid-sampling-weights",
            message=f"{number(offence.value)} cannot be a sampling weight "
            "(valid: finite, and 0 or more)",
            hint=_weight_hint(offence.value),
            label=offence.label("weights", "invalid"),
            details=offence.details,
        )


def _weight_hint(value: float) -> str:
    if math.isnan(value):
        return NAN_HINT
    if value < 0:
        return "if these are logits or log-probabilities, pass `logits.softmax(-1)`"
    return (
        "if the weights are `logits.exp()`, use `logits.softmax(-1)`, which cannot overflow; "
        "if they are `1 / count`, give 0 to the classes that do not occur"
    )


def _between(values: Tensor, parameter: Parameter) -> Iterator[Rule]:
    if values.dtype in FLOAT_DTYPES and values.numel():
        yield Between(values, parameter, on_host=parameter is STD)


@precondition(aten.binary_cross_entropy.default, aten.binary_cross_entropy.out)
def binary_cross_entropy(
    scores: Tensor, target: Tensor, *_: object, **__: object
) -> Iterator[Rule]:
    if scores.numel() == target.numel() and scores.dtype is target.dtype:
        yield from _between(scores, BCE_INPUT)
        yield from _between(target, BCE_TARGET)


@precondition(aten.binary_cross_entropy_backward.default, echo=True)
def binary_cross_entropy_backward(
    _: Tensor, scores: Tensor, target: Tensor, *__: object
) -> Iterator[Rule]:
    return binary_cross_entropy(scores, target)


@precondition(aten.bernoulli.default, aten.bernoulli.out)
def bernoulli(probabilities: Tensor, **_: object) -> Iterator[Rule]:
    return _between(probabilities, BERNOULLI)


@precondition(aten.bernoulli.Tensor, aten.bernoulli.Tensor_out, aten.bernoulli_.Tensor)
def bernoulli_into(tensor: Tensor, probabilities: Tensor, **_: object) -> Iterator[Rule]:
    if tensor.numel():
        yield from _between(probabilities, BERNOULLI)


@precondition(aten.poisson.default, aten.poisson.out)
def poisson(rates: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    return _between(rates, RATE)


@precondition(
    *(aten.normal.float_Tensor, aten.normal.float_Tensor_out),
    *(aten.normal.Tensor_Tensor, aten.normal.Tensor_Tensor_out),
)
def normal(_mean: object, std: Tensor, **_: object) -> Iterator[Rule]:
    return _between(std, STD)


@precondition(aten.multinomial.default, aten.multinomial.out)
def multinomial(weights: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    if weights.dtype in FLOAT_DTYPES and weights.dim() in (1, 2) and weights.numel():
        yield Weights(weights)
