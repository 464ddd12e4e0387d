"""Finding tensors in arguments, and what they cover of their storage."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchsan._compat.dispatch import PLAIN_CLASSES, stored_values

WITHOUT_TENSORS = frozenset(
    (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout)
)
_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, Mapping)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in an argument or result, through lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value if isinstance(value, _SEQUENCES) else value.values():
            kind = type(item)
            if kind is Tensor:
                yield item
            elif kind not in WITHOUT_TENSORS:
                yield from tensors_in(item)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken of; any other as it is."""
    return tensor if tensor._base is None else tensor._base


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def is_whole(tensor: Tensor) -> bool:
    """Whether it is no view, and fills its storage."""
    return not tensor._is_view() and covers_storage(tensor)


def is_plain(value: Any) -> bool:
    """Whether an argument or result of a running op is a strided tensor that holds its numbers."""
    return (
        type(value) in PLAIN_CLASSES
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)  # A view of a meta tensor has an address.
        and value.data_ptr() != 0  # Autograd's zero tensors have no memory.
    )


def readable_values(tensor: Tensor) -> Tensor | None:
    """As `stored_values`, but None too while FSDP has freed a parameter's memory between uses."""
    values = stored_values(tensor)
    return values if values is not None and values.untyped_storage().nbytes() else None


def unexpanded(tensor: Tensor) -> Tensor:
    """A view without the repeats that `expand` made. Message passing widens its index that way."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]
