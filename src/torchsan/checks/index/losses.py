"""Class labels: the targets of losses, and `one_hot`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsan.checks.index import label_causes
from torchsan.checks.index.causes import Overrun, likely_cause
from torchsan.checks.index.offence import INDEX_DTYPES, EachElement, overloads
from torchsan.checks.index.ranges import InRange, Padded, Use
from torchsan.checks.index.sizes import NotNegative
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition

aten = torch.ops.aten

LOSS = Use(
    "a loss over {size}",
    label_causes.SKIPPABLE_LABEL,
    unit=("class", "classes"),
    noun=("label", "labels"),
    code="label-out-of-range",
)
MARGIN = replace(LOSS, causes=label_causes.LABEL)
MULTILABEL = replace(LOSS, causes=label_causes.MULTILABEL)
ONE_HOT = replace(MARGIN, target="`one_hot` with {size}")
CTC = replace(
    LOSS, target="a CTC loss over {size}", causes=label_causes.CTC_LABEL, cpu_raises=False
)


@dataclass
class Labels(InRange):
    ignored: int = -100

    def read(self, values: Tensor) -> Tensor:
        return values != self.ignored

    def used(self, values: Tensor) -> Tensor:
        return values * self.read(values)

    def limits(self) -> tuple[int, int, int | None] | None:
        is_simple = self.subject.dtype is torch.int64 and self.bound
        return (self.least, self.bound - 1, self.ignored) if is_simple else None

    def valid(self) -> str:
        return f"{super().valid()}, or {self.ignored} to be ignored"


@dataclass
class LabelLists(InRange):
    """Each row is a list of labels that ends at its first -1."""

    def read(self, values: Tensor) -> Tensor:
        ends = values == -1
        # Only the CPU kernel looks at what follows the end.
        return ~ends if values.is_cpu else ends.cumsum(-1) == 0

    def valid(self) -> str:
        return f"{super().valid()}, or -1 to end a row"


@dataclass
class OpenLabels(NotNegative):
    """The labels of a `one_hot` that takes its number of classes from them."""

    def fault(self) -> Fault:
        offence = self.offence()
        overrun = Overrun(offence.value, offence.high + 1, offence.low, offence.high)
        return Fault(
            code=ONE_HOT.code,
            message=f"label {offence.value} is out of range for `one_hot` (valid: 0 or more)",
            hint=lambda context: likely_cause(ONE_HOT.causes, overrun, context),
            label=offence.label("labels", "negative"),
            details=offence.details,
        )


@dataclass
class CtcLengths(EachElement):
    bound: int
    name: str
    unit: str
    hint: str

    def offenders(self, values: Tensor) -> Tensor:
        return (values < 0) | (values > self.bound)

    def fault(self) -> Fault:
        offence = self.offence(self.bound)
        return Fault(
            code="size-mismatch",
            message=f"`{self.name}` holds {offence.value}, but the CTC loss was given "
            f"{self.bound} {self.unit} (valid: 0 to {self.bound})",
            hint=self.hint,
            label=offence.label("lengths", "out of range"),
            details=offence.details,
        )


INPUT_LENGTHS = (
    "input_lengths",
    "time steps",
    "if the model shortens its input (a stride, pooling), shorten the lengths in the same way; "
    "if the batch comes first in `log_probs`, transpose it to (time, batch, classes)",
)
TARGET_LENGTHS = (
    "target_lengths",
    "columns of targets",
    "if the targets were truncated, count their lengths after that",
)


@precondition(
    *(aten.nll_loss_forward.default, aten.nll_loss_forward.output),
    *(aten.nll_loss2d_forward.default, aten.nll_loss2d_forward.output),
)
def class_labels(
    scores: Tensor, target: Tensor, _weight: object, _reduction: int, ignored: int, **_: object
) -> Iterable[Rule]:
    shape = scores.shape
    if target.dtype not in (torch.int64, torch.uint8) or not target.numel() or not shape:
        return ()
    dim = 0 if len(shape) == 1 else 1
    if target.numel() * shape[dim] != scores.numel():
        return ()
    return (Labels(target, shape[dim], LOSS, shape, dim, ignored),)


@precondition(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, echo=True)
def class_labels_backward(
    _: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: object,
    reduction: int,
    ignored: int,
    *__: object,
) -> Iterable[Rule]:
    return class_labels(scores, target, weight, reduction, ignored)


@precondition(aten.one_hot.default)
def one_hot(labels: Tensor, classes: int = -1) -> Iterator[Rule]:
    if labels.dtype is torch.int64 and labels.numel() and classes >= -1:
        yield OpenLabels(labels) if classes == -1 else InRange(labels, classes, ONE_HOT)


@precondition(aten.multi_margin_loss.default, aten.multi_margin_loss.out)
def margin_labels(scores: Tensor, target: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    classes = scores.shape[-1] if scores.dim() else 1
    if target.dtype is torch.int64 and 0 < target.numel() * classes == scores.numel():
        yield InRange(target, classes, MARGIN)


@precondition(aten.multi_margin_loss_backward.default, echo=True)
def margin_labels_backward(
    _: Tensor, scores: Tensor, target: Tensor, *__: object
) -> Iterator[Rule]:
    return margin_labels(scores, target)


@precondition(
    aten.multilabel_margin_loss_forward.default, aten.multilabel_margin_loss_forward.output
)
def label_lists(scores: Tensor, target: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    if target.dtype is torch.int64 and target.numel() and target.shape == scores.shape:
        yield LabelLists(target, scores.shape[-1] if scores.dim() else 1, MULTILABEL)


@precondition(aten.multilabel_margin_loss_backward.default, echo=True)
def label_lists_backward(_: Tensor, scores: Tensor, target: Tensor, *__: object) -> Iterator[Rule]:
    return label_lists(scores, target)


Lengths = Tensor | Sequence[int]


@precondition(
    aten._ctc_loss.default, aten._ctc_loss.out, aten._ctc_loss.Tensor, aten._ctc_loss.Tensor_out
)
def ctc(
    scores: Tensor, targets: Tensor, inputs: Lengths, lengths: Lengths, *_: object, **__: object
) -> Iterator[Rule]:
    if scores.dim() != 3 or targets.dim() not in (1, 2) or targets.dtype not in INDEX_DTYPES:
        return
    steps, batch, classes = scores.shape
    padded = targets.dim() == 2
    if not scores.numel() or (padded and len(targets) != batch):
        return
    # The kernel reads the lengths on the host too.
    inputs, lengths = (torch.as_tensor(each, device="cpu") for each in (inputs, lengths))
    if any(each.numel() != batch or each.is_floating_point() for each in (inputs, lengths)):
        return
    yield CtcLengths(inputs, steps, *INPUT_LENGTHS, on_host=True)
    if padded:
        yield CtcLengths(lengths, targets.shape[1], *TARGET_LENGTHS, on_host=True)
    if targets.numel() and padded:
        yield Padded(targets, classes, CTC, lengths=lengths.reshape(-1))
    elif targets.numel():
        yield InRange(targets, classes, CTC)


@precondition(*overloads("_cudnn_ctc_loss", "miopen_ctc_loss"))
def library_ctc(scores: Tensor, targets: Tensor, *_: object, **__: object) -> Iterator[Rule]:
    """PyTorch sends only joined targets and lengths that it has checked to cuDNN or MIOpen."""
    if scores.dim() == 3 and targets.dtype in INDEX_DTYPES and targets.numel():
        yield InRange(targets, scores.shape[-1], CTC)


@precondition(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor, echo=True)
def ctc_backward(
    _: Tensor, scores: Tensor, targets: Tensor, inputs: Lengths, lengths: Lengths, *__: object
) -> Iterator[Rule]:
    return ctc(scores, targets, inputs, lengths)
