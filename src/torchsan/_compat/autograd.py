"""The autograd engine: which node is running, and which was made last."""

import functools
import inspect
from types import CodeType
from typing import Any

import torch

from torchsan._compat.tensors import base_of

RUN_BACKWARD = "_engine_run_backward"
"""The function in `torch.autograd` that both `backward` and `grad` go through."""
_APPLY_HAS_FRAME = inspect.ismethod(torch.autograd.Function.apply)
"""From torch 2.14 it is written in C++."""

graph_task_id = torch._C._current_graph_task_id


def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


def in_backward() -> bool:
    return graph_task_id() != -1


def running_node() -> Any:
    return torch._C._current_autograd_node()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def node_behind(tensor: torch.Tensor) -> Any:
    """The node of a tensor, or of a view's base: asking a view may make a new node."""
    return base_of(tensor).grad_fn


def edge(tensor: Any) -> tuple[int, int]:
    """Names a tensor that has a history, within its thread."""
    return tensor.grad_fn._sequence_nr(), tensor.output_nr


def rebases_view(written: torch.Tensor, args: Any) -> bool:
    """Whether autograd, once this in-place op returns, wraps its node in a new one for the base."""
    return (
        torch.is_grad_enabled()
        and written._is_view()
        and (written.is_floating_point() or written.is_complex())
        and any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    )


def is_function_entry(code: CodeType) -> bool:
    """Whether this is the first frame of a call of a custom autograd function."""
    return code.co_qualname == "Function.apply" if _APPLY_HAS_FRAME else _is_function_body(code)


@functools.lru_cache(maxsize=4096)
def _is_function_body(code: CodeType) -> bool:
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    bodies = (inspect.unwrap(each) for kind in kinds for each in (kind.forward, kind.setup_context))
    return any(getattr(each, "__code__", None) == code for each in bodies)


def module_call_code() -> CodeType:
    """The code of the frame whose `self` is a module that is being called."""
    return torch.nn.Module._wrapped_call_impl.__code__


def is_engine_entry(code: CodeType) -> bool:
    return code.co_name == RUN_BACKWARD
