"""Sparse tensors."""

from torch import Tensor


def coordinate_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()
