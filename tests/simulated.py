"""A simulated accelerator: the torch device `sim`, whose kernels are the CPU's.

As on a GPU, its tensors do not mix with the host's, backward runs in another thread, a copy to the
host may arrive late, a bad index kills it, and a forked process cannot use it. It counts launches,
allocations and syncs. A process that has called `install` has this accelerator until it ends.
"""

import contextlib
import functools
import os
import re
import types
from collections import Counter
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "sim"
ASSERTED = "device-side assert triggered"
ASSERTS = re.compile(r"(?i)out of (range|bound)|invalid index|between 0 and 1|probability tensor")
"""What the CPU raises where a GPU's kernel asserts."""
ON_METADATA = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
SYNCS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount")
TAKES_HOST_TENSORS = ("index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward")

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class State:
    def __init__(self):
        self.pid = os.getpid()
        self.counts = Counter()
        """Of launches, allocations and syncs."""
        self.in_flight = []
        self.is_dead = False
        self.is_capturing = False
        self.has_float64 = True


state = State()


def reset():
    state.__init__()


@contextlib.contextmanager
def capture():
    """As `torch.cuda.graph`, for what may happen inside: a sync is an error."""
    state.is_capturing = True
    try:
        yield
    finally:
        state.is_capturing = False


def synchronize(device=None):
    _use("syncs")
    if state.is_capturing:
        raise RuntimeError("operation not permitted when stream is capturing")
    while state.in_flight:
        target, values = state.in_flight.pop(0)
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            target.data.copy_(values)


def _use(what):
    if os.getpid() != state.pid:
        raise RuntimeError("Cannot re-initialize the accelerator in a forked subprocess")
    if state.is_dead:
        raise RuntimeError(ASSERTED)
    state.counts[what] += 1


def _set(tensor, storage, offset, shape, strides):
    op = aten.set_.source_Storage_storage_offset
    return op.redispatch(_CPU, tensor, storage, offset, shape, strides)


def _on_host(tensor):
    """A CPU tensor in the same memory."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = getattr(storage, "memory", None)
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if memory is None:
        return host.view(tensor.shape)
    host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _on_device(host, tensor=None):
    """A tensor on the device that takes over the memory of `host`."""
    if host.dtype is torch.float64 and not state.has_float64:
        raise TypeError("Cannot convert a tensor to float64, as the device does not support it")
    memory = host.untyped_storage()
    if memory.nbytes():
        _use("allocations")
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.memory = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _set(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _kernel(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name not in TAKES_HOST_TENSORS and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but `{name}` got cpu")
    if name in SYNCS:
        synchronize()
    if not name.startswith(("empty", "resize", "_local_scalar")):
        _use("launches")
    hosts = {id(each): _on_host(each) for each in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda each: hosts[id(each)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    try:
        # A number that C++ had wrapped in a tensor arrives as a number again.
        pairs = zip(op._schema.arguments, args, strict=False)
        has_number = any(str(p.type) == "Tensor" and isinstance(a, Number) for p, a in pairs)
        result = (op.overloadpacket if has_number else op)(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not ASSERTS.search(str(error)) or "Dimension" in str(error):
            raise
        state.is_dead = True
        raise RuntimeError(ASSERTED) from None
    for tensor in tensors:
        host = hosts[id(tensor)]
        now = host.data_ptr(), host.shape, host.stride()
        if now != (tensor.data_ptr(), tensor.shape, tensor.stride()):  # It was resized.
            _on_device(host, tensor)
    own = {id(hosts[id(each)]): each for each in tensors}
    return tree_map_only(
        torch.Tensor, lambda each: own[id(each)] if id(each) in own else _on_device(each), result
    )


def _copy(target, source, non_blocking=False):
    if target.is_cpu and non_blocking:
        _use("launches")
        state.in_flight.append((target, _on_host(source).clone()))
        return target.fill_(torch.nan if target.is_floating_point() else 99)
    if target.is_cpu:
        synchronize()
    else:
        _use("launches")
    _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(source, *, non_blocking=False, pin_memory=None, **options):
    """PyTorch's own would ask for pinned memory, which a device in Python cannot give."""
    return _copy_any(aten.empty_like(source, **options), source, non_blocking)


def _copy_any(target, source, non_blocking=False):
    return target if target.is_meta else _copy(target, source, non_blocking)


def _set_storage(tensor, storage):
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.element_size()], [1])


def _load(storage, location):
    if location.startswith(NAME):
        return _on_device(
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        ).untyped_storage()
    return None


@functools.cache
def install():
    """Call it before the first backward pass, and before a guard overrides any kernel."""
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda new, device=None: torch.set_rng_state(new),
        synchronize=synchronize,
        is_current_stream_capturing=lambda: state.is_capturing,
        _is_in_bad_fork=lambda: os.getpid() != state.pid,
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    own = {"copy_": _copy_any, "_to_copy": _to_copy, "set_.source_Storage": _set_storage}
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, label = full_name.partition("::")
        name, _, overload = label.partition(".")
        if space != "aten" or not (label in own or has(full_name, "CPU") or name == "convolution"):
            continue
        if has(full_name, "CompositeImplicitAutograd"):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if label in own:
            kernel = own[label]
        elif name in ON_METADATA or name in ("set_", "is_set_to"):
            kernel = functools.partial(op.redispatch, _CPU)
        else:
            kernel = functools.partial(_kernel, op)
        library.impl(op, kernel, "PrivateUse1")
    backward = aten.convolution_backward.default
    library.impl(backward, functools.partial(_kernel, backward), "PrivateUse1")
    torch.serialization.register_package(0, lambda storage: None, _load)
    reset()
    return library
