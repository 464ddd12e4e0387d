"""From an integer that is out of range to its likely cause, and the edit that mends it.

A cause gives a hint if the numbers and the context show it, else None. Each kind of op has a list
of causes, the most telling first; its last one always answers.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchsan.checks.fault import Context

# What a NaN or an infinity becomes as an int32 or an int64, by processor.
CAST_FROM_NONFINITE = frozenset({-(2**31), 2**31 - 1, -(2**63), 2**63 - 1})
NONFINITE_CAST_HINT = (
    "this is what NaN or Inf becomes when cast to an integer: if the data has missing values, "
    "drop or fill them before the cast; if the float was computed, look for a division by zero"
)
POSITION_NAME = re.compile(r"(?<![a-z])(wpe|pe|pos(ition(al|s)?|emb[a-z]*|enc[a-z]*)?)(?![a-z])")
TOKEN_TYPE_NAME = re.compile(r"token_type|segment")


@dataclass(frozen=True)
class Overrun:
    value: int
    bound: int
    low: int
    high: int
    shape: tuple[int, ...]
    """With `dim`, the tensor that is indexed."""
    dim: int

    @property
    def far(self) -> bool:
        """Too far out for a table that is merely too small."""
        return self.high > 10 * self.bound + 100


Cause = Callable[[Overrun, Context], str | None]


def likely_cause(causes: Sequence[Cause], overrun: Overrun, context: Context) -> str:
    return next(hint for cause in causes if (hint := cause(overrun, context)))


def _made_by(context: Context, *ops: str) -> bool:
    return context.origin_op is not None and context.origin_op.split(".")[1] in ops


def _names(context: Context) -> str:
    """The module's own name and its class, in lower case with `_` between the words."""
    own = (context.path or "").rpartition(".")[2]
    kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(context.module).__name__)
    return f"{own} {kind}".lower()


def _is_transformers(context: Context) -> bool:
    return context.model is not None and any(
        hasattr(module, "resize_token_embeddings") for module in context.model.modules()
    )


def cast_from_nonfinite(found: Overrun, _: Context) -> str | None:
    return NONFINITE_CAST_HINT if found.value in CAST_FROM_NONFINITE else None


def nothing_to_index(found: Overrun, _: Context) -> str | None:
    if found.bound:
        return None
    return "if this tensor can be empty (no boxes, no matches), handle that case before indexing it"


def ignore_label_as_index(found: Overrun, _: Context) -> str | None:
    if found.value != -100:
        return None
    return (
        "-100 marks the labels that a loss skips, and is no index: if these are labels, put the "
        "padding id in its place, `labels.masked_fill(labels == -100, pad_id)`, and leave those "
        "positions out of the result"
    )


def minus_one_as_index(found: Overrun, _: Context) -> str | None:
    if found.value != -1:
        return None
    return (
        'this op does not count from the end: if -1 stands for padding or "not found", leave those '
        "entries out or give them a slot of their own; if it means the last, "
        f"write {found.bound - 1}"
    )


def negative_index(found: Overrun, _: Context) -> str | None:
    if found.value >= 0:
        return None
    return (
        f"if these are differences or shifted values, add the offset that makes the least of them "
        f"({found.low} here) 0; if they are cyclic, such as hours, take them `% {found.bound}`"
    )


def position_table(found: Overrun, context: Context) -> str | None:
    if not POSITION_NAME.search(_names(context)):
        return None
    # BART and OPT skip `offset` rows; RoBERTa counts on from its padding row.
    padding = getattr(context.module, "padding_idx", None)
    skipped = getattr(context.module, "offset", 0 if padding is None else padding + 1)
    skipped = skipped if isinstance(skipped, int) else 0
    limit, length = found.bound - skipped, found.high + 1 - skipped
    mend = (
        f"truncate or split it, `tokenizer(text, truncation=True, max_length={limit})`; "
        "generated tokens count too"
        if _is_transformers(context)
        else f"split or truncate it to {limit}, or give the table at least {found.high + 1} rows"
    )
    return (
        f"if this is the position table, a sequence of {length} is longer than the {limit} "
        f"positions that it holds: {mend}"
    )


def counting_past_the_end(found: Overrun, context: Context) -> str | None:
    if not _made_by(context, "arange"):
        return None
    return (
        f"`arange` counts up to {found.high} here: if these are positions, the sequence is longer "
        f"than the position table or cache, so shorten it to {found.bound} or make room for "
        f"{found.high + 1}; otherwise take the end of the range from the tensor that it indexes"
    )


def token_types(found: Overrun, context: Context) -> str | None:
    if not TOKEN_TYPE_NAME.search(_names(context)):
        return None
    return (
        f"if these are token types, the model knows {found.bound} and the input has "
        f"{found.high + 1}: use the model's own tokenizer, or leave `token_type_ids` out"
    )


def tokenizer_outgrew_model(found: Overrun, context: Context) -> str | None:
    if not _is_transformers(context):
        return None
    return (
        "if you added tokens to the tokenizer, resize the embedding to at least "
        f"{found.high + 1} rows: `model.resize_token_embeddings(len(tokenizer))`; "
        "otherwise load the tokenizer and the model from the same checkpoint"
    )


def raw_ids(found: Overrun, _: Context) -> str | None:
    if not found.far:
        return None
    return (
        f"if these are raw ids (they reach {found.high}), number them from 0 once for the whole "
        "data set: `known, ids = torch.unique(raw, return_inverse=True)`"
    )


def small_embedding(found: Overrun, _: Context) -> str:
    width = found.shape[-1] if found.shape else "..."
    grow = (
        "if a token or id was added after the embedding was sized, give it at least "
        f"{found.high + 1} rows: `nn.Embedding({found.high + 1}, {width})`"
    )
    from_one = found.high == found.bound and found.low > 0
    return f"{grow}; if the ids count from 1, subtract 1" if from_one else grow


def bin_past_the_last_edge(found: Overrun, context: Context) -> str | None:
    if found.high != found.bound or not _made_by(context, "bucketize", "searchsorted"):
        return None
    return (
        f"{found.bound} edges make {found.bound + 1} bins, as values past the last edge get one of "
        "their own: add that bin, or pass the inner edges only, `edges[1:-1]`"
    )


def one_past_the_end(found: Overrun, _: Context) -> str | None:
    if found.high != found.bound:
        return None
    from_one = "if these count from 1 or are lengths, subtract 1; " if found.low > 0 else ""
    return (
        f"{found.bound} is one past the end: {from_one}if the top of a range is included (a value "
        f"equal to the maximum, a `clamp` to it), that takes {found.bound + 1} slots"
    )


def other_dimension(found: Overrun, _: Context) -> str | None:
    fits = [dim for dim, size in enumerate(found.shape) if found.high < size <= 2 * found.high]
    if not fits:
        return None
    return (
        f"the indices reach {found.high}, which fits dimension {fits[0]} (size "
        f"{found.shape[fits[0]]}): if that one was meant, change `dim` or swap the indices; "
        f"otherwise compute them from the size of dimension {found.dim}, {found.bound}"
    )


def other_tensor(found: Overrun, _: Context) -> str:
    return (
        f"the indices reach {found.high}: if they were computed for a larger tensor (a full batch, "
        f"the data before a filter, another image size), compute them from this size, {found.bound}"
    )


def unpooled_too_small(found: Overrun, _: Context) -> str:
    return (
        "if pooling rounded an odd size down, tell the unpooling the size from before it: "
        f"`unpool(x, indices, output_size=before.shape)`; the indices need {found.high + 1} places"
    )


def unsorting_sorter(found: Overrun, _: Context) -> str:
    return f"take the sorter from these {found.bound} values: `sorter=sequence.argsort(dim=-1)`"


def marker_label(found: Overrun, _: Context) -> str | None:
    if found.value >= 0 and (found.value != 255 or found.bound > 200):
        return None
    mask = "; if it is the white of a mask image, map it to its class" if found.value > 0 else ""
    return (
        f"if {found.value} marks padding or unlabelled data, tell the loss to skip it: "
        f"`ignore_index={found.value}`{mask}"
        + ("; if the classes are -1 and 1, map them to 0 and 1" if _signed(found) else "")
    )


def _signed(found: Overrun) -> bool:
    return (found.low, found.bound) == (-1, 2)


def marker_without_ignore(found: Overrun, _: Context) -> str | None:
    if found.value >= 0 and (found.value != 255 or found.bound > 200):
        return None
    return (
        f"this op cannot skip a label: if {found.value} marks padding or unlabelled data, select "
        f"the rest first, `keep = labels != {found.value}`; if it is a class, number the classes "
        "from 0"
    )


def single_output(found: Overrun, _: Context) -> str | None:
    if (found.bound, found.high) != (1, 1):
        return None
    return (
        "if this is a yes-or-no task, give the model 2 outputs, or keep the one and use "
        "`nn.BCEWithLogitsLoss`"
    )


def labels_from_one(found: Overrun, _: Context) -> str | None:
    if found.high != found.bound or found.low < 1:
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
        f"`num_labels={found.high + 1}` or more"
    )


def few_classes(found: Overrun, _: Context) -> str:
    return (
        f"the labels reach {found.high}: if there are that many classes, make room for at least "
        f"{found.high + 1} (the last layer's outputs, `num_classes`); if their numbers have gaps, "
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
        f"last layer at least {found.high + 1} outputs"
    )


def multilabel_padding(found: Overrun, _: Context) -> str | None:
    if found.value >= 0:
        return None
    return f"this loss ends a row of labels at -1: if {found.value} is padding, pad with -1 instead"


_BELOW_ZERO = (
    cast_from_nonfinite,
    nothing_to_index,
    ignore_label_as_index,
    minus_one_as_index,
    negative_index,
)
_TOO_FEW_CLASSES = (single_output, transformers_head, labels_from_one, raw_ids, few_classes)

EMBEDDING = (
    *_BELOW_ZERO,
    position_table,
    token_types,
    counting_past_the_end,
    tokenizer_outgrew_model,
    bin_past_the_last_edge,
    raw_ids,
    small_embedding,
)
INDEX = (
    *_BELOW_ZERO,
    position_table,
    counting_past_the_end,
    bin_past_the_last_edge,
    one_past_the_end,
    other_dimension,
    raw_ids,
    other_tensor,
)
UNPOOL = (*_BELOW_ZERO, unpooled_too_small)
SORTER = (unsorting_sorter,)
SKIPPABLE_LABEL = (cast_from_nonfinite, marker_label, *_TOO_FEW_CLASSES)
LABEL = (cast_from_nonfinite, marker_without_ignore, *_TOO_FEW_CLASSES)
MULTILABEL = (cast_from_nonfinite, multilabel_padding, *_TOO_FEW_CLASSES)
CTC_LABEL = (cast_from_nonfinite, ctc_alphabet)
