"""Why an index or a token id is out of range."""

import re

from torchsan.checks.index.causes import (
    Overrun,
    cast_from_nonfinite,
    is_transformers,
    raw_ids,
    tokenizer_outgrew_model,
)
from torchsan.core.fault import Context

POSITION_NAME = re.compile(r"(?<![a-z])(wpe|pe|pos(ition(al|s)?|emb[a-z]*|enc[a-z]*)?)(?![a-z])")
TOKEN_TYPE_NAME = re.compile(r"token_type|segment")


def _made_by(context: Context, *ops: str) -> bool:
    return context.origin_op is not None and context.origin_op.split(".")[1] in ops


def _names(context: Context) -> str:
    """The module's own name and its class, in lower case with `_` between the words."""
    own = (context.path or "").rpartition(".")[2]
    kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(context.module).__name__)
    return f"{own} {kind}".lower()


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


def minus_one_as_id(found: Overrun, _: Context) -> str | None:
    if found.value != -1:
        return None
    return (
        'if -1 stands for padding or "not found", as in pandas\' category codes, give it a row of '
        f"its own: `ids + 1`, with an embedding of {found.bound + 1} rows"
    )


def signed_bytes(found: Overrun, _: Context) -> str | None:
    if not (found.bound >= 256 and -128 <= found.low < -1 and found.high < 128):
        return None
    return "if these are bytes, int8 has wrapped those above 127: read them as `torch.uint8`"


def negative_index(found: Overrun, _: Context) -> str | None:
    if found.value >= 0:
        return None
    return (
        f"if these are differences or shifted values, add the offset that makes the least of them "
        f"({found.low} here) 0; if they are cyclic, such as hours, take them `% {found.bound}`"
    )


def position_table(found: Overrun, context: Context) -> str | None:
    # BERT and its kin first read a buffer of the table's length, outside the table's module.
    config = getattr(context.model, "config", None)
    beside_table = hasattr(context.module, "position_embeddings") and (
        getattr(config, "max_position_embeddings", None) == found.bound
    )
    if not beside_table and not POSITION_NAME.search(_names(context)):
        return None
    # BART and OPT skip `offset` rows; RoBERTa counts on from its padding row.
    padding = getattr(context.module, "padding_idx", None)
    skipped = getattr(context.module, "offset", 0 if padding is None else padding + 1)
    skipped = skipped if isinstance(skipped, int) else 0
    limit, length = found.bound - skipped, found.needed - skipped
    fix = (
        f"truncate or split it, `tokenizer(text, truncation=True, max_length={limit})`; "
        "generated tokens count too"
        if is_transformers(context)
        else f"split or truncate it to {limit}, or give the table at least {found.needed} rows"
    )
    return (
        f"if this is the position table, a sequence of {length} is longer than the {limit} "
        f"positions that it holds: {fix}"
    )


def counting_past_the_end(found: Overrun, context: Context) -> str | None:
    if not found.counts_up and not _made_by(context, "arange"):
        return None
    return (
        f"the indices count up to {found.high}: if these are positions, the sequence is longer "
        f"than the position table or cache, so shorten it to {found.bound} or make room for "
        f"{found.needed}; otherwise take the end of the range from the tensor that it indexes"
    )


def token_types(found: Overrun, context: Context) -> str | None:
    if not TOKEN_TYPE_NAME.search(_names(context)):
        return None
    return (
        f"if these are token types, the model knows {found.bound} and the input has "
        f"{found.high + 1}: use the model's own tokenizer, or leave `token_type_ids` out"
    )


def small_embedding(found: Overrun, _: Context) -> str:
    width = found.shape[-1] if found.shape else "..."
    grow = (
        "if a token or id was added after the embedding was sized, give it at least "
        f"{found.needed} rows: `nn.Embedding({found.needed}, {width})`"
    )
    from_one = found.needed == found.bound + 1 and found.low > 0
    return f"{grow}; if the ids count from 1, subtract 1" if from_one else grow


def bin_past_the_last_edge(found: Overrun, context: Context) -> str | None:
    if found.high != found.bound or not _made_by(context, "bucketize", "searchsorted"):
        return None
    return (
        f"{found.bound} edges make {found.bound + 1} bins, as values past the last edge get one of "
        "their own: add that bin, or pass the inner edges only, `edges[1:-1]`; if the edges are a "
        "running sum that rounding left short of its total, search in `edges[:-1]`"
    )


def one_past_the_end(found: Overrun, context: Context) -> str | None:
    if found.high != found.bound:
        return None
    if _made_by(context, "randint", "random_", "randint_like"):
        return f"`randint` leaves out its upper end, so that should be {found.bound} here"
    from_one = "if these count from 1 or are lengths, subtract 1; " if found.low > 0 else ""
    return (
        f"{found.bound} is one past the end: {from_one}if a value at the very top of its range "
        f'gives it, that belongs in slot {found.bound - 1}; if it marks "none", leave those '
        f"entries out; otherwise make room for {found.needed}"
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


_NO_INDEX_AT_ALL = (cast_from_nonfinite, nothing_to_index, ignore_label_as_index)
_BELOW_ZERO = (*_NO_INDEX_AT_ALL, minus_one_as_index, negative_index)

EMBEDDING = (
    *_NO_INDEX_AT_ALL,
    minus_one_as_id,
    signed_bytes,
    negative_index,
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
