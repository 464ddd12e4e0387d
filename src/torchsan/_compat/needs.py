"""The private names of torch, by what they are needed for.

A feature asks for its groups before it patches anything. So on a torch that lacks a name it is off
from the start, and does not fail in the middle of the program. An attribute that only instances have
cannot be asked for, so it is read where a failure is contained.
"""

import pkgutil

Needs = tuple[str, ...]


def _of(owner: str, names: str) -> Needs:
    return tuple(f"{owner}.{name}" for name in names.split())


_ADD = "torch:ops.aten.add.Tensor"
_MODULE = "torch.nn:Module"
RAW_SAVED = "_raw_saved_"
"""Starts the name of each attribute by which a node gives a tensor that it has saved."""

CORE = (
    *_of("torch:_C", "_DisableTorchDispatch _len_torch_dispatch_stack _set_grad_enabled"),
    *_of("torch:_C", "_current_graph_task_id _current_autograd_node _dispatch_keys _is_tracing"),
    "torch:_C._has_storage",
    *_of("torch:_C._functorch", "is_functorch_wrapped_tensor is_legacy_batchedtensor"),
    *_of("torch:Tensor", "_base _is_zerotensor _values _version"),
    "torch:_is_functional_tensor",
    "torch.utils._python_dispatch:TorchDispatchMode",
    f"{_ADD}._schema",
    f"{_MODULE}._wrapped_call_impl",
)
"""Every feature needs these."""

_KERNEL_TABLE = _of(
    "torch:_C",
    "_dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device",
)
OVERRIDES = (
    *_KERNEL_TABLE,
    "torch.library:get_kernel",
    "torch.library:Library._destroy",
    "torch.library:_impls",
    f"{_ADD}._dispatch_cache",
    "torch:Tensor._indices",
)
MODE = (
    *_KERNEL_TABLE,
    *_of("torch:_C", "_push_on_torch_dispatch_stack _pop_torch_dispatch_stack _parse_dispatch_key"),
    *_of(
        "torch:_C", "_SetExcludeDispatchKeyGuard _ForceDispatchKeyGuard _RestorePythonTLSSnapshot"
    ),
    *_of("torch:_C", "_dispatch_tls_local_include_set _dispatch_tls_local_exclude_set"),
    *_of("torch:_C", "_dispatch_tls_is_dispatch_key_excluded _dispatch_keyset_full_after"),
    *_of("torch:_C", "_dispatch_tls_set_dispatch_key_excluded _get_dispatch_stack_at"),
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.autograd:_get_sequence_nr",
    "torch.autograd.graph:Node._sequence_nr",
    "torch.autograd:Variable._execution_engine",
    "torch:Tensor._is_view",
    "torch:_ops.OpOverload",
    *_of(_ADD, "_op _op_dk"),
)
STEPS = ("torch.autograd:_engine_run_backward", "torch:_foreach_norm")
PROFILER = _of(
    "torch:autograd", "profiler._set_is_profiler_enabled _enable_record_function _profiler_enabled"
)
GRAPHS = (
    *_of("torch:_C._autograd.SavedTensor", "data unpack_hook"),
    f"torch:_C._functions.MulBackward0.{RAW_SAVED}self",
    "torch:_C._dispatch_tls_is_dispatch_key_excluded",
    "torch.autograd.graph:Node._sequence_nr",
    "torch.autograd:_get_sequence_nr",
    "torch:Tensor._base",
)
WORKERS = (
    "torch:_utils.ExceptionWrapper",
    "multiprocessing.reduction:ForkingPickler._extra_reducers",
)
WATCH = (
    *_of(_MODULE, "_compiled_call_impl _call_impl"),
    *_of("torch:_C", "_is_tracing _are_functorch_transforms_active"),
    *_of("torch:_C", "_EnableTorchFunction _SetExcludeDispatchKeyGuard"),
    "torch:_foreach_copy_",
    "torch:Tensor._base",
    "torch.nn.modules.loss:_Loss",
)
TRAINING = (
    "torch.optim:Optimizer._patch_step_function",
    "torch.optim.lr_scheduler:_enable_get_lr_call",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher",
    "torch.nn.modules.batchnorm:_BatchNorm",
    "torch.nn.modules.dropout:_DropoutNd",
    "torch.autograd:_get_sequence_nr",
    *_of("torch.autograd.graph:Node", "_sequence_nr _input_metadata"),
    "torch:_C._EnableTorchFunction",
)
RANKS = (
    *_of("torch.distributed:distributed_c10d", "_update_default_pg _get_default_store"),
    "torch.distributed:distributed_c10d._new_process_group_helper",
    "torch.nn.parallel:DistributedDataParallel._pre_forward",
    *_of("torch.distributed", "ProcessGroup.unbox Work.unbox PrefixStore.underlying_store"),
    "torch:_C._dispatch_keyset_full_after",
    "torch.library:Library._destroy",
)


def require(needs: Needs) -> None:
    """Raise AttributeError, with its name, for the first that this torch lacks."""
    for name in needs:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            raise AttributeError(f"{name.replace(':', '.')} is missing") from None
