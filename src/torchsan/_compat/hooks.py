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
_HAS_MPS = torch.backends.mps.is_available()


def compiled_call() -> tuple[Any, str]:
    """Called with dynamo's callback at each entry to a compiled region; with None at a disabled one."""
    return sys.modules[DYNAMO], "_callback_from_stance"


def compiled_boundaries() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """A compiled function's wrapper calls the first before it notes the dispatch keys.

    It calls the second before the function, and again as its last act.
    """
    frames = sys.modules[DYNAMO]
    return (frames, "_is_skip_guard_eval_unsafe_stance"), (frames, "_maybe_set_eval_frame")


def compiled_arguments(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The plain function and its arguments, if `frame` is such a wrapper."""
    names = frame.f_locals if frame.f_code.co_name == "compile_wrapper" else None
    return (names["fn"], names["args"], names["kwargs"]) if names else None


def compiled_outcome(frame: FrameType) -> tuple[Any, bool]:
    """The result in that wrapper's frame, and whether the call failed.

    In torch 2.11 the wrapper keeps the result in no variable, so it is None.
    """
    leaving = sys.exc_info()[2]
    return frame.f_locals.get("result"), leaving is not None and leaving.tb_frame is frame


def loss_class() -> type:
    return torch.nn.modules.loss._Loss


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


def loader_settings(iterator: Any) -> tuple[int, int, int | None]:
    """The number of workers, their first seed, and the batch size."""
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return getattr(iterator, "_num_workers", 0), getattr(iterator, "_base_seed", 0), size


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
    """Those of every accelerator that this process has begun to use. A fork has begun none."""
    if torch.cuda.is_initialized():
        return torch.cuda.default_generators if not torch.cuda.is_current_stream_capturing() else ()
    return (torch.mps._get_default_mps_generator(),) if _HAS_MPS else ()


def scaler_scale(scaler: Any) -> torch.Tensor:
    return scaler._scale
