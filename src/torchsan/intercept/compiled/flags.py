"""Builds the preconditions into Inductor's graph, as plain ATen ops.

The graph gets one more result, the flag, and each kernel gets its rule's harmless values. The flag
starts as a constant in dynamo's graph, so these graphs have keys of their own in PyTorch's caches.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchsan._compat import compiler
from torchsan._compat.tensors import tensors_in, unexpanded
from torchsan.core import preconditions
from torchsan.core.preconditions import IndexRule, Rule

aten = torch.ops.aten


class Flag(NamedTuple):
    """The numbers in the flag, for the first rule that is broken."""

    node: int
    """In dynamo's graph, counted from 1. It is 0 if all rules hold, and less if there are none."""
    low: int
    high: int
    bound: int
    """Of an `IndexRule`, whose subject spans `low` to `high`; else -1."""


@functools.cache
def _unset() -> int:
    """It changes with the rules' source, so that no cache gives a graph with older ones."""
    packages = {each.rules.__module__.rpartition(".")[0] for each in preconditions.table().values()}
    names = [name for name in sorted(sys.modules) if name.rpartition(".")[0] in packages]
    source = "".join(inspect.getsource(sys.modules[name]) for name in (__name__, *names))
    return -1 - zlib.crc32(source.encode())


def add_flag(module: fx.GraphModule) -> bool:
    """Give dynamo's graph the flag as its last result. A graph of floats alone needs none."""
    graph = module.graph
    tensors = [each for node in graph.nodes for each in tensors_in(compiler.example(node))]
    output = graph.output_node()
    results = output.args[0]
    if not isinstance(results, list | tuple) or all(each.is_floating_point() for each in tensors):
        return False
    devices = [each.device for each in tensors if not each.is_meta]
    device = max(devices, key=lambda each: each.type != "cpu")
    with graph.inserting_before(output):
        options: dict[str, Any] = {"dtype": torch.int64, "device": device}
        flag = graph.call_function(torch.full, ((len(Flag._fields),), _unset()), options)
    output.args = ((*results, flag),)
    module.recompile()
    return True


def add_checks(module: fx.GraphModule, names: Sequence[str]) -> None:
    """Check the ops of a joint graph that has a flag. `names` are those of dynamo's nodes."""
    graph = module.graph
    constants = graph.find_nodes(op="call_function", target=aten.full.default)
    flag = next((node for node in constants if node.args[1] is not None and _is_flag(node)), None)
    if flag is None:
        return
    numbers = {name: number for number, name in enumerate(names, 1)}
    device = compiler.example(flag).device
    checks: list[tuple[fx.Node, fx.Node]] = []
    for node in list(graph.nodes):
        if node.target in preconditions.table() and (checks or not compiler.is_backward(node)):
            number = numbers.get(compiler.source_name(node) or "", len(names) + 1)
            # A rule that needs real values, or a size that depends on them, cannot be traced.
            with contextlib.suppress(Exception):
                checks += _check(node, number, device)
    if checks:
        flag.update_arg(1, 0)
        readers, first = list(flag.users), flag
        with graph.inserting_before(graph.output_node()):
            for broken, facts in reversed(checks):
                first = graph.call_function(aten.where.self, (broken, facts, first))
                first.meta["val"] = torch.empty_like(compiler.example(flag))
                compiler.place_like(first, flag)
        for reader in readers:
            reader.replace_input_with(flag, first)
        graph.eliminate_dead_code()
    module.recompile()


def _is_flag(node: fx.Node) -> bool:
    return isinstance(node.args[1], int) and node.args[1] == _unset()


def _check(node: fx.Node, number: int, device: torch.device) -> list[tuple[fx.Node, fx.Node]]:
    """Give the op harmless arguments. For each rule: whether it is broken, and its flag if so."""
    leaves, nest = compiler.flatten((node.args, dict(node.kwargs)))
    inputs = node.all_input_nodes
    places: list[int] = []

    def checked(*fakes: Any) -> list[Tensor]:
        values = [
            fakes[inputs.index(leaf)] if isinstance(leaf, fx.Node) else leaf for leaf in leaves
        ]
        args, kwargs = nest(values)
        results: list[Tensor] = []
        for rule in preconditions.table()[node.target].rules(*args, **kwargs):
            # In `x[x]` the subject is the second, and in `x[i, i]` each has a rule of its own.
            uses = [at for at, each in enumerate(values) if each is rule.subject]
            free = [at for at in uses[uses[:1] == [0] and len(uses) > 1 :] if at not in places]
            if not free or rule.subject.device != device or _always_holds(rule, leaves[free[0]]):
                continue
            # A rule that leaves its subject as it is only warns. The kernel's override does that.
            if (harmless := rule.harmless()) is not None and harmless is not rule.subject:
                places.append(free[0])
                results += [harmless, rule.broken(), _facts(rule, number)]
        return results

    fakes = [compiler.example(each) for each in inputs]
    with compiler.without_guards(fakes):
        traced = compiler.trace(checked, fakes)
    copies: Any = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(traced, copies)
    for copy in set(copies.values()) - set(inputs):
        compiler.place_like(copy, node)
    for at, harmless in zip(places, results[::3], strict=True):
        subject, leaves[at] = leaves[at], harmless
        if not compiler.is_backward(node):
            # The backward pass writes at these indices with no check of its own.
            for user in list(subject.users):
                if compiler.is_backward(user) and not user.is_impure():
                    user.replace_input_with(subject, harmless)
    node.args, node.kwargs = nest(leaves)
    return (
        [] if compiler.is_backward(node) else list(zip(results[1::3], results[2::3], strict=True))
    )


def _facts(rule: Rule, number: int) -> Tensor:
    place = torch.arange(len(Flag._fields), device=rule.subject.device)
    if not isinstance(rule, IndexRule):
        return torch.where(place == 0, number, -1)
    values = unexpanded(rule.subject).long()
    ends = torch.where(place == 1, values.amin(), values.amax())
    return ends.masked_fill(place == 0, number).masked_fill(place == 3, rule.bound)


def _always_holds(rule: Rule, subject: fx.Node) -> bool:
    """Inductor turns constant indices, as in `roll`, into plain loops. A check would prevent that."""
    if not isinstance(rule, IndexRule) or not isinstance(rule.bound, int):
        return False
    sources, waiting = {subject}, [subject]
    while waiting:
        node = waiting.pop()
        if not compiler.is_aten(node.target) or compiler.is_random(node.target):
            return False
        waiting += set(node.all_input_nodes) - sources
        sources.update(node.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    with compiler.with_real_tensors():
        for node in sorted(sources):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            target: Callable[..., Any] = node.target  # type: ignore[assignment]
            values[node] = target(*args, **kwargs)
        return dataclasses.replace(rule, subject=values[subject]).holds()
