"""Finding tensors in arguments, and what they cover of their storage."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in an argument or result, through lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)


def covers_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def unexpanded(tensor: Tensor) -> Tensor:
    """A view without the repeats that `expand` made. Message passing widens its index that way."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]
