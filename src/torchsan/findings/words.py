"""Numbers and names as messages spell them."""

import itertools
from collections.abc import Iterable, Sequence

MOST_RUNS = 3
_CASTS = {
    "float16": "half",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
    "int64": "long",
    "bool": "bool",
}


def number(value: float | complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(names: Sequence[str], most: int = 4) -> str:
    """`a, b and 7 more`"""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def offenders(count: int, total: int, things: str, state: str, first: Sequence[int]) -> str:
    """`3 of 64 labels are out of range, the first at [5]`; nothing for a single value."""
    if total == 1:
        return ""
    verb, at = ("is", "at") if count == 1 else ("are", "the first at")
    return f"{count:,} of {total:,} {things} {verb} {state}, {at} {list(first)}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def cast_call(dtype: object) -> str:
    """The method call that converts a tensor: `float()` or `to(torch.int8)`."""
    method = _CASTS.get(dtype_name(dtype))
    return f"{method}()" if method else f"to({dtype})"


def size(count: float) -> str:
    """A number of bytes, in the units of PyTorch's own messages."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def ranks_named(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2, 5`, and never more than a short phrase."""
    numbers = sorted(set(ranks))
    by_offset = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in by_offset]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[MOST_RUNS:]))
    listed = ", ".join(parts[:MOST_RUNS]) + (f" and {rest:,} more" if rest else "")
    return f"rank{'s' * (len(numbers) != 1)} {listed}"
