"""torch.compile: the places that torchsan patches, and what dynamo knows of each node's source."""

import contextlib
import importlib
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

OUTPUT_GRAPH = "torch._dynamo.output_graph"
OUTPUT_CODE = "torch._inductor.output_code"

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_STEP = re.compile(r"""\.(\w+)|\[['"]?([^\]'"]+)""")
_INLINED = ("tag_activation_checkpoint", "wrap")
_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins", "einops")


def node_maker() -> tuple[Any, str]:
    """Dynamo calls it for each node of a graph and of its subgraphs."""
    return sys.modules[OUTPUT_GRAPH].SubgraphTracer, "create_node"


def backend_call() -> tuple[Any, str]:
    """Takes a graph and its example inputs, and gives the function that dynamo calls for it."""
    return sys.modules[OUTPUT_GRAPH].OutputGraph, "call_user_compiler"


def inductor_call() -> tuple[Any, str]:
    """The same for Inductor alone. Under DDP it gets a graph in several pieces."""
    return torch._TorchCompileInductorWrapper, "__call__"


def joint_passes() -> tuple[Any, str]:
    """Gets the forward and backward pass as one graph of ATen ops. No cache hit calls it."""
    return importlib.import_module("torch._inductor.compile_fx"), "_recursive_joint_graph_passes"


def kernels_call() -> tuple[Any, str]:
    """Runs what Inductor has generated for a forward or a backward pass."""
    return sys.modules[OUTPUT_CODE].CompiledFxGraph, "__call__"


def uses_cuda_graphs(kernels: Any) -> bool:
    return bool(kernels.fx_kwargs.get("cudagraphs"))


def is_to_be_saved(output_graph: Any) -> bool:
    """Whether the result is exported or precompiled, and so may run in another program."""
    bundles = torch._functorch.config.bundled_autograd_cache
    return bool(output_graph.export or output_graph.package is not None or bundles)


def compiles_backward_hooks() -> bool:
    return bool(torch._dynamo.config.compiled_autograd)


def is_compiled_node(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def traced_frames(tracer: Any) -> Iterator[tuple[CodeType, Any]]:
    """The code and the source span of each frame that dynamo is in, innermost first."""
    frame = tracer.output_graph.current_tx
    while frame is not None:
        yield frame.f_code, frame.current_instruction.positions
        frame = getattr(frame, "parent", None)


def as_written(code: CodeType) -> CodeType:
    """Dynamo renames the part of a function that follows a graph break."""
    resumed = _RESUMED.fullmatch(code.co_name)
    return as_written(code.replace(co_name=resumed[1])) if resumed else code


def module_paths(node: fx.Node) -> list[str]:
    """The modules that were being called, outermost first, such as `L['self'].blocks.0`."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def path_root(output_graph: Any, path: str) -> tuple[Any, list[str]]:
    """The variable that a module's path starts at, and the names that lead on from it."""
    name, *steps = ["".join(step) for step in _STEP.findall(path)]
    scope = output_graph.local_scope if path.startswith("L") else output_graph.global_scope
    return scope.get(name), steps


def example(node: fx.Node) -> Any:
    """The fake value of a node, in dynamo's graph or in one of ATen ops."""
    return node.meta.get("val", node.meta.get("example_value"))


def source_name(node: fx.Node) -> str | None:
    """The name of the node in dynamo's graph that an ATen node was made from."""
    name, sources = None, node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return name


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def place_like(node: fx.Node, other: fx.Node) -> None:
    """Put a new node into the same pass as `other`."""
    for key in ("partitioner_tag", "stack_trace"):
        if key in other.meta:
            node.meta[key] = other.meta[key]


def only_calls_its_graph(target: Any) -> bool:
    """Whether a node is a call of its first argument with the others, as a checkpoint is."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _INLINED


def may_run_twice(target: Any) -> bool:
    """False for a collective, and for a function of the program's that dynamo did not look into."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not re.search(r"c10d|symm_mem|fsdp|_dtensor", str(target))
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() != "print"
    module = getattr(target, "__module__", None) or "torch"
    return module.partition(".")[0] in _PURE_MODULES and "distributed" not in module


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_aten(target: Any) -> bool:
    return target is operator.getitem or getattr(target, "namespace", "") in ("aten", "prims")


def trace(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.Graph:
    """A function of fake tensors as ATen ops that Inductor takes."""
    from torch._inductor.pattern_matcher import fwd_only

    with _fake_mode(fakes):
        graph = fwd_only(function, fakes).graph
    if any(node.is_impure() for node in graph.nodes if node.op == "call_function"):
        raise NotImplementedError("Inductor's passes take no op that writes in place")
    return graph


@contextlib.contextmanager
def without_guards(fakes: Sequence[Any]) -> Iterator[None]:
    """What is asked of a dynamic size in here causes no recompile."""
    shapes = _fake_mode(fakes).shape_env
    with shapes.suppress_guards() if shapes else contextlib.nullcontext():
        yield


def _fake_mode(fakes: Sequence[Any]) -> Any:
    return next(each.fake_mode for each in fakes if isinstance(each, Tensor))  # type: ignore[attr-defined]


def with_real_tensors() -> contextlib.AbstractContextManager[object]:
    return torch.utils._python_dispatch._disable_current_modes()


def flatten(value: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of nested arguments, and a function that nests others in the same way."""
    leaves, spec = torch.utils._pytree.tree_flatten(value)
    return leaves, spec.unflatten


def assert_later(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On an accelerator it is a device-side assert, with no sync."""
    torch._assert_async(condition, message)
