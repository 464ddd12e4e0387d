"""Runs a model without its heavy float math, and notices when that math is needed after all.

A matrix product, a convolution or an attention is not computed: its result is a placeholder of the
right shape, and so is everything made from one. All else, integer math included, is real.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsan._compat import dispatch
from torchsan._compat.ops import op_info
from torchsan._compat.tensors import tensors_in
from torchsan.core import preconditions
from torchsan.findings import SanitizerError

HEAVY = frozenset(
    [
        "mm",
        "addmm",
        "bmm",
        "baddbmm",
        "addbmm",
        "_trilinear",
        "_cdist_forward",
        "_euclidean_dist",
        "convolution",
        "_convolution",
        "mkldnn_rnn_layer",
        "_cudnn_rnn",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    ]
)
SHAPE_ONLY = frozenset(
    [
        "empty_like",
        "zeros_like",
        "ones_like",
        "full_like",
        "rand_like",
        "randn_like",
        "randint_like",
        "new_empty",
        "new_empty_strided",
        "new_zeros",
        "new_ones",
        "new_full",
        "_unsafe_view",
        "is_same_size",
    ]
)
"""They read no value of their operands."""
READERS = frozenset(
    getattr(Tensor, name)
    for name in [
        "tolist",
        "numpy",
        "data_ptr",
        "__array__",
        "__dlpack__",
        "__repr__",
        "__reduce_ex__",
    ]
)
"""They read a tensor's memory without an op."""
BUILDERS = frozenset((torch.tensor, torch.as_tensor, Tensor.new_tensor))
"""So do these, given a list of tensors."""
MOST_LAYOUTS = 50_000


class ValuesNeeded(BaseException):
    """The program asked for a value that was not computed. Its `except Exception` lets this by."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Skipper(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, before_write: Callable[[Tensor], None], goes_on: Callable[[SanitizerError], bool]
    ) -> None:
        """If `goes_on` says so, a refused op gives a placeholder, to show the later faults too."""
        super().__init__()
        self.skips = True
        """If false, no new placeholders are made from real values."""
        self.skipped = 0
        self._before_write = before_write
        self._goes_on = goes_on
        self._unknown: weakref.WeakSet[Any] = weakref.WeakSet()
        self._layouts: dict[object, Any] = {}

    def is_unknown(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._unknown

    def trust(self, storages: Iterable[Any]) -> None:
        """These hold real values again."""
        self._unknown.difference_update(storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(tensors_in((args, kwargs)))
        blind = any(map(self.is_unknown, operands))
        if not dispatch.is_operator(op) or op.namespace != "aten":
            if blind:
                raise ValuesNeeded
            return op(*args, **kwargs)
        if _is_composite(op):  # Under `inference_mode` these arrive whole.
            with self:
                return op.decompose(*args, **kwargs)
        info = op_info(op)
        if op.is_view or torch.Tag.inplace_view in op.tags or info.name in SHAPE_ONLY:
            return op(*args, **kwargs)
        heavy = self.skips and info.name in HEAVY and operands[0].is_floating_point()
        if (blind or heavy) and self._may_skip(op, args, kwargs):
            result = self._placeholders(op, args, kwargs, operands)
            if result is not NotImplemented:
                return result
            if blind:
                raise ValuesNeeded
        for tensor in _written(op, args, kwargs):
            self._before_write(tensor)
        try:
            return op(*args, **kwargs)
        except SanitizerError as error:
            if not self._goes_on(error):
                raise
            if (result := self._placeholders(op, args, kwargs, operands)) is NotImplemented:
                raise
            return result

    def _may_skip(self, op: Any, args: Any, kwargs: Any) -> bool:
        """An op whose precondition is broken must run, so that it is reported as in any run."""
        precondition = preconditions.table().get(op)
        if precondition is None:
            return True
        with dispatch.without_modes():
            rules = list(precondition.rules(*args, **kwargs))
            if any(self.is_unknown(rule.subject) for rule in rules):
                raise ValuesNeeded
            return all(rule.holds() for rule in rules)

    def _placeholders(self, op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """The op's result without its values; NotImplemented if its shape depends on them."""
        if not all(map(_is_plain, operands)):
            return NotImplemented
        with dispatch.without_modes():
            layouts = self._result_layouts(op, args, kwargs)
            if layouts is NotImplemented:
                return layouts
            if written := _written(op, args, kwargs):
                given = _mapped(written, Tensor, _layout)
                if layouts is not None and list(_as_list(layouts)) != given:
                    return NotImplemented
                result = None if layouts is None else written[0] if len(written) == 1 else written
            else:
                device = kwargs.get("device") or max(operands, key=lambda t: not t.is_cpu).device
                result = _mapped(layouts, Layout, lambda layout: _placeholder(layout, device))
        self._unknown.update(tensor.untyped_storage() for tensor in tensors_in(written or result))
        self.skipped += 1
        return result

    def _result_layouts(self, op: Any, args: Any, kwargs: Any) -> Any:
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._layouts:
            if len(self._layouts) >= MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = _meta_result(op, args, kwargs)
        return self._layouts[key]


class Reads(TorchFunctionMode):
    """Stops the reads of a placeholder that the dispatcher never sees, and the backward pass."""

    def __init__(self, skipper: Skipper) -> None:
        super().__init__()
        self._skipper = skipper

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            return None
        lists = (
            [each for each in args if isinstance(each, list | tuple)] if func in BUILDERS else ()
        )
        if any(map(self._skipper.is_unknown, tensors_in(args if func in READERS else lists))):
            raise ValuesNeeded
        return func(*args, **kwargs or {})


_is_composite = functools.cache(dispatch.is_composite)


def _is_plain(tensor: Tensor) -> bool:
    return dispatch.stored_values(tensor) is tensor


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    info = op_info(op)
    # Batch norm's running statistics are no result of it; skipped, it leaves them as they are.
    if not dispatch.schema(op).is_mutable:
        return []
    bound = info.bind(args, kwargs)
    return list(tensors_in([bound.get(name) for name in info.written]))


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(item, kind, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, kind) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1 and 1.0 are equal, but give results of different dtypes.
    return type(value), value if isinstance(value, int | str | torch.dtype) else str(value)


def _meta_result(op: Any, args: Any, kwargs: Any) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    named = {name: _mapped(value, Tensor, blank) for name, value in kwargs.items()}
    if named.get("device") is not None:
        named["device"] = torch.device("meta")
    try:
        return _mapped(op(*_mapped(args, Tensor, blank), **named), Tensor, _layout)
    except Exception:
        return NotImplemented  # If the call itself is wrong, its real run says so.


def _placeholder(layout: Layout, device: torch.device) -> Tensor:
    tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)
    # Floats stay untouched, and cost no time. Zeros are safe for a foreign kernel to index with.
    return tensor if layout.dtype.is_floating_point else tensor.zero_()
