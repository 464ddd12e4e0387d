"""Private places that torchsan patches: each is an owner and an attribute name."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

import torch

DYNAMO = "torch._dynamo.eval_frame"


def compiled_call() -> tuple[Any, str]:
    """Called with dynamo's callback at each entry to a compiled region; with None at a disabled one."""
    return sys.modules[DYNAMO], "_callback_from_stance"


def in_compiled_function() -> bool:
    """Whether a function under torch.compile is running, at one of its graph breaks."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))


def is_step(frame: FrameType) -> bool:
    """Whether this is the wrapper that runs an optimizer's hooks and its `step`."""
    return "profile_name" in frame.f_code.co_varnames


def scripted_calls() -> list[tuple[Any, str]]:
    return [(torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")]


def trace_check() -> tuple[Any, str]:
    """Traces a function a second time, and compares the graphs and their constants."""
    return sys.modules["torch.jit._trace"], "_check_trace"


def exception_wrapper() -> Any:
    """The class in which a DataLoader worker or DataParallel thread hands an error on."""
    return torch._utils.ExceptionWrapper


def process_reducers() -> dict[type, Any]:
    """How each class is pickled on its way to another process."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def loader_iterator() -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def loader_state(iterator: Any) -> tuple[object, int]:
    """The dataset, and how many batches have been handed out in this epoch."""
    return iterator._dataset, iterator._num_yielded


@contextlib.contextmanager
def around_modules(call: Callable[..., Any]) -> Iterator[None]:
    """Send module calls to `call(module, ...)`, by the slot that `Module.compile` fills.

    Dynamo goes straight to `forward`, so it neither traces this nor guards on it.
    """
    original, torch.nn.Module._compiled_call_impl = torch.nn.Module._compiled_call_impl, call
    try:
        yield
    finally:
        torch.nn.Module._compiled_call_impl = original


PLAIN_CALL = "_call_impl"
"""The method that runs a module's hooks and its `forward`."""


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """A scripted module's table is no dict, so this gives a copy of it."""
    table = module._buffers
    return table if isinstance(table, dict) else dict(table.items())


def device_generators() -> tuple[torch.Generator, ...]:
    """The generator of the current CUDA device, once the program has begun to use it."""
    generators = torch.cuda.default_generators
    return (generators[torch.cuda.current_device()],) if generators else ()


def scaler_scale(scaler: Any) -> torch.Tensor:
    return scaler._scale
