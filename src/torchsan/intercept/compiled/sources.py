"""The call stack and the modules that each node of dynamo's graph came from."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from torch import fx
from torch.nn import Module

from torchsan._compat import compiler, modules
from torchsan.core.sites import Site

_Frames = tuple[tuple[CodeType, Any], ...]
_traced: weakref.WeakKeyDictionary[fx.Node, _Frames] = weakref.WeakKeyDictionary()


def noting(create_node: Callable[..., fx.Node]) -> Callable[..., fx.Node]:
    def noted(tracer: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(tracer, *args, **kwargs)
        with contextlib.suppress(AttributeError, IndexError):
            _traced[node] = tuple(compiler.traced_frames(tracer))
        return node

    return noted


class _Path(NamedTuple):
    """One graph serves all modules of a class, so the path may start at another of them."""

    root_class: type
    steps: list[str]
    as_traced: weakref.ref[Module] | None

    def module(self, called: Module | None) -> Module | None:
        if type(called) is self.root_class:
            return _follow(called, self.steps)
        return self.as_traced() if self.as_traced else None


def _follow(value: Any, steps: Iterable[str]) -> Any:
    try:
        for step in steps:
            key: Any = int(step) if step.isdigit() else step
            value = value[key] if isinstance(value, dict | list | tuple) else getattr(value, step)
    except (AttributeError, LookupError, TypeError):
        return None
    return value


class Sources:
    """Keeps no module and no tensor alive."""

    def __init__(self, output_graph: Any, nodes: Iterable[fx.Node]) -> None:
        self._paths: dict[str, _Path] = {}
        for path in {path for node in nodes for path in compiler.module_paths(node)}:
            root, steps = compiler.path_root(output_graph, path)
            while steps and not isinstance(root, Module):
                root = _follow(root, [steps.pop(0)])
            module = _follow(root, steps)
            traced = weakref.ref(module) if isinstance(module, Module) else None
            self._paths[path] = _Path(type(root), steps, traced)

    @staticmethod
    def copy(node: fx.Node, copy: fx.Node) -> None:
        """Keep only the source of a node with its copy, and none of the compiler's data."""
        copy.meta = {"frames": _traced.get(node, ()), "paths": compiler.module_paths(node)}

    def site(self, copy: fx.Node, caller: Site) -> Site:
        """Where the node's op would have run without torch.compile."""
        frames = [_instruction(*frame) for frame in copy.meta["frames"]]
        called = next(map(modules.uncompiled, caller.modules), None)
        found = (self._paths[path].module(called) for path in reversed(copy.meta["paths"]))
        return caller.inside(frames, [module for module in found if isinstance(module, Module)])


def _instruction(code: CodeType, span: Any) -> tuple[CodeType, int]:
    """Dynamo moves instructions, so the offset is found from the span in the source."""
    spans = enumerate(code.co_positions())
    offset = next((2 * number for number, each in spans if each == tuple(span or ())), 0)
    return compiler.as_written(code), offset
