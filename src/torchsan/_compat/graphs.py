"""Reading an autograd graph: its nodes, and the tensors that they have saved."""

import contextlib
import dis
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchsan._compat.needs import RAW_SAVED

LAYERS = ("Addmm", "Mm", "Convolution")
"""The kinds of node that apply a layer's weights."""
_VIEW_KEY = torch._C.DispatchKey.ADInplaceOrView


class Saved(NamedTuple):
    name: str
    """`self`, `weight`, `result` and so on; `tensors` in a custom function."""
    tensor: Tensor


def inputs_of(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `grad` the node fills."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def kind_of(node: Any) -> str:
    """`Softmax` for `SoftmaxBackward0`. Empty for a custom function, whose name proves nothing."""
    return (
        "" if isinstance(node, BackwardCFunction) else type(node).__name__.partition("Backward")[0]
    )


def op_of(node: Any) -> str:
    """For a message: `native_layer_norm` for `NativeLayerNormBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def walk(starts: Iterable[Any], passes: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """These nodes and all before them, once each. It goes on only from those that `passes`."""
    seen, waiting = set(), [node for node in starts if node is not None]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if passes is None or passes(node):
                waiting += inputs_of(node)


def behind(roots: Iterable[Tensor], passes: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The same from the roots of a backward pass."""
    return walk((root.grad_fn for root in roots), passes)


def leaves_of(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (leaf for leaf in map(leaf_of, nodes) if leaf is not None)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(RAW_SAVED) for name in dir(kind) if name.startswith(RAW_SAVED))


def _raw(node: Any, name: str) -> list[Any]:
    raw = getattr(node, RAW_SAVED + name)
    return list(raw) if isinstance(raw, tuple) else [raw]


def saved_by(node: Any) -> Iterator[Saved]:
    """The tensors that the node still holds. No hook is run."""
    for name in _slots(type(node)):  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError):  # A list that was freed cannot be asked for.
            for raw in _raw(node, name):
                if isinstance(data := raw.data, Tensor):
                    yield Saved(name, data)


def refusal_of(node: Any) -> str:
    """PyTorch's error for the first saved tensor that it would not hand out, or the empty text."""
    for name in _slots(type(node)):  # type: ignore[arg-type]
        try:
            # A hook, as that of a checkpoint, would compute the tensor again.
            if all(raw.unpack_hook is None for raw in _raw(node, name)):
                getattr(
                    node, "saved_tensors" if hasattr(node, "saved_tensors") else f"_saved_{name}"
                )
        except RuntimeError as error:
            return str(error)
    return ""


def spelling_of_detach(is_own: Callable[[str], bool]) -> str | None:
    """In a dispatch mode: `detach`, `data`, or None where autograd saves a result by that op."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_VIEW_KEY):
        return "detach"
    frame = sys._getframe(1)
    while frame.f_back is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return "data" if frame.f_code.co_code[frame.f_lasti] == dis.opmap["LOAD_ATTR"] else None
