"""The dispatcher: modes, schemas and kernels."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchsan._compat import needs

__all__ = ["TorchDispatchMode"]

F = TypeVar("F", bound=Callable[..., Any])

COMPOSITE = "CompositeImplicitAutograd"
PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_SNAPSHOT = torch._C.DispatchKey.PythonTLSSnapshot

without_modes = torch._C._DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunction
item = torch._C.TensorBase.item
"""Without the patch that `watch` puts on `Tensor.item`."""
tolist = torch._C.TensorBase.tolist
has_storage = torch._C._has_storage
mode_count = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
"""False inside an op, where the tracer records nothing."""
set_grad_enabled = torch._C._set_grad_enabled


def in_transform() -> bool:
    """Whether `torch.func` or `jit.trace` is at work, whose tensors stand for others."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


@contextlib.contextmanager
def with_modes() -> Iterator[None]:
    """Undo `without_modes` and `without_torch_function`, to run code of the program's."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(_SNAPSHOT, False),
        torch._C._EnableTorchFunction(),
    ):
        yield


class BottomMode(TorchDispatchMode):
    """A mode that sits under the program's own, so that they never see its work."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile falls back to eager without a word.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `uncompiled` does the same without a wrapper around every op.

    def is_on(self) -> bool:
        return bool(mode_count()) and self in _stack()

    def switch(self, on: bool) -> None:
        """Put the mode on this thread's stack, or take it off, wherever it is."""
        if not mode_count():
            if on:
                torch._C._push_on_torch_dispatch_stack(self)
            return
        if not on and mode_count() == 1 and torch._C._get_dispatch_stack_at(0) is self:
            torch._C._pop_torch_dispatch_stack(None)
            return
        depth = sum(not mode.is_infra_mode() for mode in _stack())
        others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(depth)]
        for mode in [self] * on + [mode for mode in reversed(others) if mode is not self]:
            torch._C._push_on_torch_dispatch_stack(mode)

    def decompose(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a composite op's own kernel with this mode on, so that its parts are seen."""
        keys = (torch._C._dispatch_keys(each) for each in args if isinstance(each, Tensor))
        key = _kernel_key(op, *(each.raw_repr() for each in keys))
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            # Without the snapshot key, torch 2.11 fails an internal assert at the first part.
            with torch._C._SetExcludeDispatchKeyGuard(_SNAPSHOT, False):
                return op._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@functools.lru_cache(maxsize=4096)
def _kernel_key(op: Any, *key_sets: int) -> Any:
    """A composite op may have a kernel of its own for nested or sparse tensors, or for a device."""
    c: Any = torch._C
    keys = c.DispatchKeySet.from_raw_repr(functools.reduce(operator.or_, key_sets, 0))
    below = keys & c._dispatch_keyset_full_after(c.DispatchKey.BackendSelect)
    own = [below.highestPriorityTypeId()] if key_sets else []
    if own and "Nested" in own[0].name:
        own.append(c.DispatchKey.CompositeImplicitAutogradNestedTensor)
    found = (key for key in own if c._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    return next(found, c.DispatchKey.CompositeImplicitAutograd)


def _stack() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def uncompiled(function: F, *, callees: bool = True) -> F:
    """Keep torch.compile from compiling `function` when it is called beside a compiled region."""
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_operator(op: Any) -> bool:
    """False for a higher-order op, such as `flex_attention` or `cond`."""
    return isinstance(op, torch._ops.OpOverload)


def schema(op: Any) -> Any:
    return op._schema


def keyword_only(op: Any) -> set[str]:
    return {each.name for each in schema(op).arguments if each.kwarg_only}


def raw_call(op: Any) -> Callable[..., Any]:
    return op._op


def composite_kernel(op: Any) -> Callable[..., Any]:
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def is_composite(op: Any) -> bool:
    """Whether the op has no kernel of its own, and only calls other ops."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and has(name, COMPOSITE)
        and not any(has(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))
    )


def is_wrapped(tensor: Tensor) -> bool:
    """Whether the tensor stands for others: a subclass, or a wrapper made by `torch.func`."""
    return (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
    )


def is_tracing_class(kind: type) -> bool:
    """Whether tensors of this class hold no values of the program's."""
    return kind.__module__.startswith("torch._subclasses")


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's part on this rank; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_values(tensor: Tensor) -> Tensor | None:
    """The strided tensor that holds `tensor`'s numbers, if they can be read."""
    is_own_class = type(tensor) in PLAIN_CLASSES
    if is_own_class and torch._C._dispatch_keys(tensor).raw_repr() in _plain_key_sets:
        return tensor
    values = _stored_values(local_shard(tensor))
    if values is tensor and is_own_class:
        _plain_key_sets.add(torch._C._dispatch_keys(tensor).raw_repr())
    return values


_plain_key_sets: set[int] = set()


def _stored_values(tensor: Tensor) -> Tensor | None:
    if tensor.is_meta or tensor.is_quantized or is_wrapped(tensor) or tensor._is_zerotensor():
        return None
    if tensor.is_sparse:
        return tensor._values()
    if tensor.is_nested or tensor.is_sparse_csr or tensor.layout != torch.strided:
        return None if tensor.is_mkldnn else tensor.values()
    return tensor


def version(tensor: Tensor) -> int | None:
    """A number that changes with each write to the tensor. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def norms(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype))


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


def backend_keys() -> list[str]:
    """The dispatch keys of the CPU and of the accelerator that this torch was built for."""
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [torch._C._dispatch_key_for_device(device) for device in devices]


def _call_python_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With a mode on the stack, PyTorch would look the kernel up by name, and find the override."""
    if not mode_count():
        return kernel(*args, **kwargs)
    with torch.utils._python_dispatch._disable_current_modes():
        return kernel(*args, **kwargs)


@contextlib.contextmanager
def kernel_overrides() -> Iterator[Callable[[Any, str, Callable[..., Any]], None]]:
    """Gives `override(op, key, wrap)`, which sets the kernel to `wrap(original)`, until the end.

    Both take the dispatch key set first, then the op's arguments.
    """
    needs.require(needs.OVERRIDES)
    library, changed = torch.library.Library("aten", "IMPL"), []

    def override(op: Any, key: str, wrap: Callable[..., Any]) -> None:
        try:
            original = torch.library.get_kernel(op, "CPU" if key == COMPOSITE else key)
        except RuntimeError:
            return  # This backend has no such kernel.
        kernel = original.call_boxed
        if ".py:" in repr(original) and not key.startswith((COMPOSITE, "Autograd")):
            kernel = functools.partial(_call_python_kernel, kernel)
        changed.append(op)
        listed = len(torch.library._impls)
        with warnings.catch_warnings(action="ignore"):
            library.impl(op, wrap(kernel), key, with_keyset=True, allow_override=True)
        # While the op is on this list, torch 2.11 refuses a kernel of the program's own for it.
        entry = library._op_impls.pop()
        if len(torch.library._impls) > listed:
            torch.library._impls.discard(entry)

    try:
        yield override
    finally:
        library._destroy()
        # Tracing remembers at which key an op has its kernel. One that is gone gives no gradient.
        for op in changed:
            op._dispatch_cache.clear()
