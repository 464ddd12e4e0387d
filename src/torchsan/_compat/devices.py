"""An accelerator's streams and graphs."""

import functools
import sys
from collections.abc import Callable

import torch

_GRAPH_TREES = "torch._inductor.cudagraph_trees"


def stream_number(device: torch.device) -> Callable[[], int]:
    """A quick way to tell the device's current stream. No graph is recorded on stream 0."""
    if device.type in ("cpu", "mps"):
        return int
    if raw := getattr(torch._C, f"_{device.type}_getCurrentRawStream", None):
        return functools.partial(raw, device.index)
    return lambda: torch.accelerator.current_stream(device).stream_id + 1


def records_graph(device: torch.device) -> bool:
    """Whether the current stream is captured into a graph, or warms one up in its memory pool."""
    module = getattr(torch, device.type, None)
    is_capturing = getattr(module, "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        return True
    get_manager = getattr(sys.modules.get(_GRAPH_TREES), "get_manager", None)
    if device.type != "cuda" or get_manager is None:
        return False
    manager = get_manager(device.index, create_if_none_exists=False)
    return manager is not None and manager.stream == torch.cuda.current_stream(device)


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        with torch._C._DisableTorchDispatch():
            torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
