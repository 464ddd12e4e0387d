"""The ways in which PyTorch says that it has no kernel for a call."""

import re
from dataclasses import dataclass
from typing import Literal

import torch

from torchsan.logs import wordings

Kind = Literal["dtype", "indices", "mixture", "backend", "numpy"]
"""What the kernel is missing for: the values' dtype, that of indices or labels, a pair of dtypes,
a whole device or layout, or the way out to NumPy."""

_KINDS: dict[str, Kind] = {
    "numpy-dtype": "numpy",
    "dtype-mixture": "mixture",
    "label-dtype": "indices",
    "index-dtype": "indices",
    "device-kernel": "backend",
    "dtype-kernel": "dtype",
    "mps-dtype": "dtype",
}
"""By the entry of `wordings.toml`, in the order in which they are tried."""
_LABEL_KERNEL = re.compile(r"nll_loss\w*_index")
_CLASSES = (RuntimeError, TypeError, IndexError, ValueError)
_LONGEST = 400
"""The message of a missing backend goes on to list every registered kernel."""


@dataclass(frozen=True)
class Refusal:
    """What a message says. Few of them name all of this."""

    kind: Kind
    op: str | None = None
    backend: str | None = None
    dtype: torch.dtype | None = None
    other: torch.dtype | None = None


def read(error: BaseException, op: str = "") -> Refusal | None:
    """The missing kernel that `error` tells of, or None for any other error.

    `op` raised it. Some words mean a missing kernel only from certain ops.
    """
    if not isinstance(error, _CLASSES):
        return None
    text = f"{op} {type(error).__name__}: {str(error)[:_LONGEST]}"
    for entry, kind in _KINDS.items():
        if (found := wordings.read_error(entry, text)) is not None:
            named = {name: str(value) for name, value in found.items()}
            dtype, other = _dtype(named.get("dtype")), _dtype(named.get("other_dtype"))
            if _LABEL_KERNEL.fullmatch(named.get("op", "")):
                kind = "indices"
            return Refusal(kind, named.get("op"), named.get("backend"), dtype, other)
    return None


def _dtype(name: str | None) -> torch.dtype | None:
    found = vars(torch).get(name or "")
    return found if isinstance(found, torch.dtype) else None
