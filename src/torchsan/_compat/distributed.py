"""Process groups, and the wrappers that keep a model's copies in step."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.multiprocessing import ProcessContext
from torch.nn.parallel import DistributedDataParallel

from torchsan._compat import dispatch

Issuer = Literal["program", "gradients", "ddp", "fsdp"]
"""`gradients` is DDP's reduction in the backward pass, and `ddp` anything else that DDP sends."""

COLLECTIVES = ("c10d", "_c10d_functional")
"""The namespaces of the ops that move tensors between ranks."""


def default_group_change() -> tuple[Any, str]:
    """Called with the default group as it is made, and with None as it is destroyed."""
    return distributed_c10d, "_update_default_pg"


def group_making() -> tuple[Any, str]:
    """Called on every rank for each new group. On gloo it returns once all members have come."""
    return distributed_c10d, "_new_process_group_helper"


def made_group(args: tuple[Any, ...]) -> tuple[int, list[int]] | None:
    """From that call: the group's number and ranks, unless only its members need make it."""
    match args:
        case (_, _, [_, *_] as ranks, _, _, str(name), *_) if name.isdecimal() and len(name) < 9:
            return int(name), list(ranks)
    return None


def default_store() -> Any:
    return distributed_c10d._get_default_store()


def ddp_call() -> tuple[Any, str]:
    """Called before each forward pass."""
    return DistributedDataParallel, "_pre_forward"


def allows_uneven_inputs(model: DistributedDataParallel) -> bool:
    """Whether it has been given to a `Join`."""
    return model._join_config.enable


def has_comm_hook(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def reduced_parameters(model: DistributedDataParallel) -> list[torch.Tensor]:
    """The parameters whose gradients DDP reduces, in the order by which its errors number them."""
    return list(
        dict.fromkeys(
            parameter
            for path, module in model.module.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and f"{path}.{name}" not in model.parameters_to_ignore
        )
    )


class Operation(NamedTuple):
    """How to read the arguments of one `c10d` op. The numbers are their places."""

    name: str
    shown: int | None = None
    """The tensors whose shape the program would recognise."""
    sized: int | None = None
    """The tensors whose size must be the same on every rank."""
    peer: int | None = None
    """The root, or the other end. A `send` or `recv` has its tag next."""


OPERATIONS = {
    "allreduce_": Operation("all_reduce", 0, 0),
    "allreduce_coalesced_": Operation("all_reduce", 0, 0),
    "broadcast_": Operation("broadcast", 0, 0, 2),
    "reduce_": Operation("reduce", 0, 0, 3),
    "allgather_": Operation("all_gather", 1, 0),
    "_allgather_base_": Operation("all_gather", 1, 0),
    "allgather_coalesced_": Operation("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": Operation("all_gather", 1, 0),
    "reduce_scatter_": Operation("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": Operation("reduce_scatter", 1, 1),
    "reduce_scatter_tensor_coalesced_": Operation("reduce_scatter", 1, 1),
    "gather_": Operation("gather", 1, 1, 3),
    "scatter_": Operation("scatter", 0, 0, 3),
    "alltoall_": Operation("all_to_all", 1),
    "alltoall_base_": Operation("all_to_all", 1),
    "barrier": Operation("barrier"),
    "send": Operation("send", 0, 0, 2),
    "recv_": Operation("recv", 0, 0, 2),
    "recv_any_source_": Operation("recv", 0, 0),
}
"""`monitored_barrier` is left out: it has its own timeout, and a program may wait for that."""

Launch = Callable[[], Any]
Around = Callable[[Operation, dist.ProcessGroup, tuple[Any, ...], Launch], Any]


@contextlib.contextmanager
def around_collectives(around: Around) -> Iterator[None]:
    """Send each collective through `around`, from every thread and for every backend.

    The key lies under the dispatch modes and above the backends. Unlike a call of the backend's
    kernel, a redispatch lets go of the GIL, and a collective may block.
    """
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name, operation in OPERATIONS.items():
            op = getattr(torch.ops.c10d, name).default
            library.impl(op, _kernel(op, operation, around), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def _kernel(op: Any, operation: Operation, around: Around) -> Callable[..., Any]:
    keys = torch._C.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)
    place = [argument.name for argument in op._schema.arguments].index("process_group")

    @dispatch.uncompiled
    def kernel(key_set: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(op.redispatch, key_set & below, *args, **kwargs)
        if key_set.has(keys.Meta):
            return launch()
        return around(operation, dist.ProcessGroup.unbox(args[place]), args, launch)

    return kernel


def work_of(result: Any) -> Any:
    """The handle in what a `c10d` op returns."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


_PASSING_ON = (
    "distributed_c10d.py",
    "c10d_logger.py",
    "/torch/distributed/utils.py",
    "torch/_ops.py",
)
_ISSUERS: dict[str, Issuer] = {
    "/torch/autograd/graph.py": "gradients",
    "/torch/distributed/algorithms/ddp_comm_hooks/": "gradients",
    "/torch/nn/parallel/distributed.py": "ddp",
    "/torch/distributed/algorithms/join.py": "ddp",
    "/torch/distributed/fsdp/": "fsdp",
}


def issuer(files: Iterable[str]) -> Issuer:
    """Who made a collective, by the files of its stack, innermost first."""
    paths = (file.replace("\\", "/") for file in files)
    caller = next((path for path in paths if not path.endswith(_PASSING_ON)), "")
    return next((name for part, name in _ISSUERS.items() if part in caller), "program")


def waits_for_call(file: str) -> bool:
    """Whether a thread that stands still in this file waits for the collective it has just made."""
    return file == distributed_c10d.__file__


def waits_for_ddp(file: str) -> bool:
    """Whether one that is idle in this file is in DDP's C++ code."""
    return file in (torch.autograd.graph.__file__, torch.nn.parallel.distributed.__file__)


def exit_codes(error: BaseException | None) -> dict[int, int | None]:
    """Of the ranks, by pid, if this is the exception with which torchrun or `mp.spawn` gives up."""
    if isinstance(failures := getattr(error, "failures", None), dict):
        return {getattr(f, "pid", 0): getattr(f, "exitcode", None) for f in failures.values()}
    # That of `mp.spawn` names one rank, which need not be the first to have ended.
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    joins = (frame for frame, _ in frames if frame.f_code is ProcessContext.join.__code__)
    return {each.pid: each.exitcode for frame in joins for each in frame.f_locals["self"].processes}


def fsdp1() -> Any:
    return sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel


def ranks_of(wrapper: Any) -> list[int]:
    """Of DDP or FSDP1. A hybrid FSDP1 shards in one group and replicates in another."""
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    if (across := vars(wrapper).get("_inter_node_pg")) is None:
        return ranks
    offsets = [rank - dist.get_rank() for rank in dist.get_process_group_ranks(across)]
    return sorted({rank + offset for rank in ranks for offset in offsets})
