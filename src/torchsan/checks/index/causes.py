"""From an integer that is out of range to its likely cause, and the edit that fixes it.

A cause gives a hint if the numbers and the context show it, else None. Each kind of op has a list
of causes, the most telling first; its last one always answers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torchsan._compat.modules import modules_of
from torchsan.core.fault import Context

# What a NaN or an infinity becomes as an int32 or an int64, by processor.
CAST_FROM_NONFINITE = frozenset({-(2**31), 2**31 - 1, -(2**63), 2**63 - 1})
NONFINITE_CAST_HINT = (
    "this is what NaN or Inf becomes when cast to an integer: if the data has missing values, "
    "drop or fill them before the cast; if the float was computed, look for a division by zero"
)


@dataclass(frozen=True)
class Overrun:
    value: int
    bound: int
    low: int
    high: int
    shape: tuple[int, ...] = ()
    """With `dim`, the tensor that is indexed."""
    dim: int = 0
    counts_up: bool = False
    """Whether the values run 0, 1, 2 and so on, as positions do."""
    highest: int | None = None
    """In the tensor that the values are a slice of, whose other slices are likely to follow."""

    @property
    def needed(self) -> int:
        """A size that is enough for every value seen."""
        is_plausible = self.highest is not None and self.highest <= 10 * self.bound + 100
        return max(self.high, self.highest or 0 if is_plausible else 0) + 1

    @property
    def far(self) -> bool:
        """Too far out for a table that is merely too small."""
        return self.high > 10 * self.bound + 100


Cause = Callable[[Overrun, Context], str | None]


def likely_cause(causes: Sequence[Cause], overrun: Overrun, context: Context) -> str:
    def hint_for(found: Overrun) -> str:
        return next(hint for cause in causes if (hint := cause(found, context)))

    hint = hint_for(overrun)
    if hint == hint_for(replace(overrun, highest=None)):
        return hint
    return (
        f"{hint}. That size is for the whole tensor that these values are a slice of, which "
        f"reaches {overrun.highest}; this slice reaches {overrun.high}"
    )


def is_transformers(context: Context) -> bool:
    return context.model is not None and any(
        hasattr(module, "resize_token_embeddings") for module in modules_of(context.model)
    )


def cast_from_nonfinite(found: Overrun, _: Context) -> str | None:
    return NONFINITE_CAST_HINT if found.value in CAST_FROM_NONFINITE else None


def tokenizer_outgrew_model(found: Overrun, context: Context) -> str | None:
    if not is_transformers(context):
        return None
    return (
        "if you added tokens to the tokenizer, resize the embedding to at least "
        f"{found.needed} rows: `model.resize_token_embeddings(len(tokenizer))`; "
        "otherwise load the tokenizer and the model from the same checkpoint"
    )


def raw_ids(found: Overrun, _: Context) -> str | None:
    if not found.far:
        return None
    return (
        f"if these are raw ids (they reach {found.high}), number them from 0 once for the whole "
        "data set: `known, ids = torch.unique(raw, return_inverse=True)`"
    )
