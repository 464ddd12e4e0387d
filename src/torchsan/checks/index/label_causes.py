"""Why a class label is out of range."""

from torchsan.checks.index.causes import (
    Overrun,
    cast_from_nonfinite,
    raw_ids,
    tokenizer_outgrew_model,
)
from torchsan.core.fault import Context


def _is_marker(found: Overrun) -> bool:
    return found.value < 0 or (found.value == 255 and found.bound < 200)


def signed_classes(found: Overrun, _: Context) -> str | None:
    if (found.low, found.high, found.bound) != (-1, 1, 2):
        return None
    return (
        "if the two classes are -1 and 1, number them 0 and 1: `(labels > 0).long()`; "
        "if -1 marks unlabelled data, leave those rows out"
    )


def marker_label(found: Overrun, _: Context) -> str | None:
    if not _is_marker(found):
        return None
    white = "; if it is the white of a mask image, map it to its class" if found.value > 0 else ""
    return (
        f"if {found.value} marks padding or unlabelled data, tell the loss to skip it: "
        f"`ignore_index={found.value}`{white}"
    )


def marker_without_ignore(found: Overrun, _: Context) -> str | None:
    if not _is_marker(found):
        return None
    return (
        f"this op cannot skip a label: if {found.value} marks padding or unlabelled data, select "
        f"the rest first, `keep = labels != {found.value}`; if it is a class, number the classes "
        "from 0"
    )


def single_output(found: Overrun, _: Context) -> str | None:
    if (found.bound, found.needed) != (1, 2):
        return None
    return (
        "if this is a yes-or-no task, give the model 2 outputs, or keep the one and use "
        "`nn.BCEWithLogitsLoss`"
    )


def labels_from_one(found: Overrun, _: Context) -> str | None:
    if found.needed != found.bound + 1 or found.low < 1:
        return None
    return (
        f"if the labels count from 1 to {found.bound}, subtract 1: `labels - 1`; if there are "
        f"{found.bound + 1} classes, make room for that many"
    )


def transformers_head(found: Overrun, context: Context) -> str | None:
    config = getattr(context.model, "config", None)
    if getattr(config, "vocab_size", None) == found.bound:
        return tokenizer_outgrew_model(found, context)
    if getattr(config, "num_labels", None) != found.bound or found.far:
        return None
    return labels_from_one(found, context) or (
        f"if there are more than {found.bound} classes, load the model with "
        f"`num_labels={found.needed}` or more"
    )


def few_classes(found: Overrun, _: Context) -> str:
    return (
        f"the labels reach {found.high}: if there are that many classes, make room for at least "
        f"{found.needed} (the last layer's outputs, `num_classes`); if their numbers have gaps, "
        f"renumber them 0 to {found.bound - 1}"
    )


def ctc_alphabet(found: Overrun, _: Context) -> str:
    if found.value < 0:
        return (
            f"if {found.value} is padding, `target_lengths` must count only the labels before it: "
            f"`(targets != {found.value}).sum(1)`"
        )
    return (
        "the blank takes a class of its own: if the alphabet has grown or starts at 1, give the "
        f"last layer at least {found.needed} outputs"
    )


def multilabel_padding(found: Overrun, _: Context) -> str | None:
    if found.value >= 0:
        return None
    return f"this loss ends a row of labels at -1: if {found.value} is padding, pad with -1 instead"


_TOO_FEW_CLASSES = (single_output, transformers_head, labels_from_one, raw_ids, few_classes)
SKIPPABLE_LABEL = (cast_from_nonfinite, signed_classes, marker_label, *_TOO_FEW_CLASSES)
LABEL = (cast_from_nonfinite, signed_classes, marker_without_ignore, *_TOO_FEW_CLASSES)
MULTILABEL = (cast_from_nonfinite, multilabel_padding, *_TOO_FEW_CLASSES)
CTC_LABEL = (cast_from_nonfinite, ctc_alphabet)
