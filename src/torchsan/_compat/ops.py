"""What each op does to values, worked out once from its schema and a few tables."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in


def _table(rows: dict[str, str]) -> dict[str, tuple[str, ...]]:
    return {op: tuple(names.split()) for ops, names in rows.items() for op in ops.split()}


MOVERS = _table(
    {
        "clone _to_copy repeat flip roll index index_select gather take masked_select tril triu "
        "sort topk _unique2 unique_dim unique_consecutive _pin_memory reflection_pad1d "
        "reflection_pad2d replication_pad1d replication_pad2d upsample_nearest1d "
        "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d": "self",
        "copy": "src",
        "embedding": "weight",
        "cat stack": "tensors",
        "where": "self other",
        "constant_pad_nd masked_fill index_fill": "self value",
        "index_put _index_put_impl": "self values",
        "index_copy masked_scatter put": "self source",
        "scatter slice_scatter select_scatter": "self src value",
    }
)
"""Ops whose first result holds only values from the named arguments."""

UNWRITTEN = frozenset(
    ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"]
)
"""Their memory holds whatever was there before."""

CASTS = frozenset(("_to_copy", "copy"))
"""The movers that can overflow."""

REPLACERS = frozenset(("where", "masked_fill", "index_put", "index_fill"))
"""The movers that put other values in place of some."""

LAYERS = frozenset(("addmm", "mm", "convolution", "embedding", "mkldnn_rnn_layer", "_cudnn_rnn"))
"""They apply a layer's weights, so every forward pass has one."""
ARRIVALS = frozenset(("lift_fresh", "set"))
"""Where numbers from Python, NumPy or a file first show."""

IDLE = frozenset(
    [
        "_unsafe_view",
        "resize",
        "resize_as",
        "_efficientzerotensor",
        "record_stream",
        "is_pinned",
        "is_same_size",
        "_has_compatible_shallow_copy_type",
        "_nested_tensor_from_mask_left_aligned",
    ]
)

REAL_RESULTS = {
    "_ctc_loss": 1,
    "_cudnn_ctc_loss": 1,
    "mkldnn_rnn_layer": 3,
    "_cudnn_rnn": 3,
    "miopen_rnn": 3,
    "rrelu_with_noise": 1,
    "log_sigmoid_forward": 1,
    "_scaled_dot_product_flash_attention_for_cpu": 1,
    "_scaled_dot_product_flash_attention": 1,
    "_scaled_dot_product_efficient_attention": 1,
    "_scaled_dot_product_cudnn_attention": 1,
}
"""The results after so many are scratch space, with -inf or unwritten memory in it."""
SCRATCH_ARGUMENTS = frozenset(("log_alpha", "workspace", "reserve", "logsumexp", "buffer"))
"""Under these names a backward op gets that space."""

UNDECLARED_WRITES = _table(
    {"native_batch_norm cudnn_batch_norm miopen_batch_norm": "running_mean running_var"}
)
STATISTICS = ("running_mean", "running_var")
"""In training a batch norm only updates these; otherwise it only reads them."""

COMMON_VIEWS = frozenset(("view", "t", "detach", "alias"))
"""Most views are these, inside `linear` and the like. They get the line of the op that follows."""

REAL_INSIDE = frozenset(
    [
        *("mm", "addmm", "bmm", "sum", "embedding", "ones_like", "_log_softmax"),
        *("_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"),
        *("native_layer_norm", "native_layer_norm_backward", "select_backward"),
    ]
)
"""Common ops whose kernels use no complex number, unless their first argument is complex."""

AUTOCAST_INSIDE = _table(
    {
        "_trilinear": "bilinear",
        "linalg_pinv": "pinverse",
        "_scaled_mm _scaled_mm_v2 _sparse_addmm _transformer_encoder_layer_fwd": "",
    }
)
"""Kernels that call ops for which autocast has a rule, and the ops that may have called them."""


@dataclass(frozen=True)
class OpInfo:
    op: Any
    label: str
    """`aten.add_.Tensor`"""
    name: str
    """`add`, for the in-place and foreach forms too."""
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    """The arguments that it writes to."""
    outs: tuple[str, ...]
    """Those of them that it does not read."""
    moved: tuple[str, ...]
    is_idle: bool
    """It makes no values: a view, or bookkeeping."""
    is_foreach: bool
    is_pointwise: bool
    is_random: bool
    is_located_view: bool
    """Its line is noted: gradients are added up at its node, and can overflow there."""
    autocasts_inside: bool
    is_allocation: bool
    is_arrival: bool
    real_results: int | None
    """How many of its results hold values, if not all do."""
    adopts_storage: bool
    """It points its tensor at a storage that may be known already."""

    @property
    def is_builtin(self) -> bool:
        """False for a custom op, which may have any effect."""
        return self.op.namespace == "aten"

    @property
    def takes_only_sizes(self) -> bool:
        """It reads no values of its first argument, as `zeros_like` and `new_full` do."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    def written_tensors(self, bound: dict[str, Any]) -> list[Tensor]:
        names = (n for n in self.written if n not in STATISTICS or bound.get("training", True))
        return [tensor for name in names for tensor in tensors_in(bound.get(name))]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = dict(zip(self.parameters, args))  # noqa: B905  # The keyword would double its time.
        if kwargs:
            bound.update(kwargs)
        return bound

    def single_calls(self, bound: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments of each op that a foreach op runs. Any other op is one call."""
        if not self.is_foreach:
            return [bound]
        lists = {name: value for name, value in bound.items() if isinstance(value, list | tuple)}
        rows = zip(*lists.values(), strict=False)
        return [{**bound, **dict(zip(lists, row, strict=True))} for row in rows]


@functools.cache
def op_info(op: Any) -> OpInfo:
    schema = dispatch.schema(op)
    full_name = schema.name.partition("::")[2]
    name = full_name.removeprefix("_foreach_").removesuffix("_")
    writes = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    written = tuple(each.name for each in writes) + UNDECLARED_WRITES.get(name, ())
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    # A collective's result, and the other ranks' part of FSDP's buffer for it, are not there yet.
    is_elsewhere = (
        name == "all_gather_copy_in"
        or op.namespace in ("profiler", "prim")
        or "c10d" in op.namespace
    )
    return OpInfo(
        op=op,
        label=str(op),
        name=name,
        parameters=tuple(each.name for each in schema.arguments),
        written=written,
        outs=tuple(each.name for each in writes if each.is_out),
        moved=MOVERS.get(name, ()),
        is_idle=name not in ARRIVALS and (is_view or is_elsewhere or name in IDLE),
        is_foreach=full_name.startswith("_foreach_"),
        is_pointwise=torch.Tag.pointwise in op.tags or full_name.startswith("_foreach_"),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_located_view=op.is_view and op.namespace == "aten" and name not in COMMON_VIEWS,
        is_allocation=name in UNWRITTEN,
        is_arrival=name in ARRIVALS,
        real_results=REAL_RESULTS.get(name),
        adopts_storage=name == "set",
        autocasts_inside=name in AUTOCAST_INSIDE or not (op.namespace == "aten" or is_elsewhere),
    )


def without_other_statistics(bound: dict[str, Any], result: Tensor) -> dict[str, Any]:
    """The arguments that `result` was computed from, of an op that has written to some."""
    return {name: each for name, each in bound.items() if name not in STATISTICS or each is result}
