"""Names the parameters behind DDP's "Expected to have finished reduction"."""

import ast
import inspect
import linecache
import re

from torch.nn import Module

from torchsan._compat import distributed
from torchsan._compat.modules import plain_path
from torchsan.checks.distributed.teams import WrapperFailed
from torchsan.core import places
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.findings import Place, Remark
from torchsan.findings.words import counted, first_few

MOST_STORED = 100

_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)")


def explain(monitor: Monitor, event: WrapperFailed) -> None:
    wrapper, text = event.wrapper, str(event.error)
    if "Expected to have finished reduction" not in text or not (found := _INDICES.search(text)):
        return
    reduced = distributed.reduced_parameters(wrapper)
    paths = {parameter: path for path, parameter in wrapper.module.named_parameters()}
    numbers = [number for number in sorted(map(int, found[1].split())) if number < len(reduced)]
    unused = [paths[reduced[number]] for number in numbers]
    if not unused:
        return
    names = [plain_path(path) for path in unused]
    listed = first_few([f"`{name}`" for name in names])
    if wrapper.find_unused_parameters:
        hint = "`forward` returns a result that the loss does not use: add it to the loss, or detach it"
    else:
        hint = (
            "if they are never needed, delete them, or call `requires_grad_(False)` on them before "
            "the model is wrapped. If they are needed in some steps, pass "
            "`find_unused_parameters=True` to `DistributedDataParallel`"
        )
    fault = Fault(
        "unused-parameters",
        f"{listed} got no gradient in the last backward pass, so DDP could not finish averaging",
        hint,
        f"DDP still waits for {len(names)} of its {counted(len(reduced), 'parameter')}",
        {"parameters": names[:MOST_STORED], "count": len(names)},
        remarks=_branch(wrapper.module, unused[0], set(unused)),
    )
    monitor.reporter.report(fault, plain=event.error)


def _branch(model: Module, first: str, unused: set[str]) -> tuple[Remark, ...]:
    """Where `forward` uses the largest part that is wholly unused. This only adds to the hint."""
    parts = first.split(".")
    trained = [path for path, each in model.named_parameters() if each.requires_grad]
    depth = next(
        depth
        for depth in range(1, len(parts) + 1)
        if unused.issuperset(each for each in trained if each.split(".")[:depth] == parts[:depth])
    )
    while depth and places.is_in("torch", _file(model.get_submodule(".".join(parts[: depth - 1])))):
        depth -= 1  # A container, whose owner picks from it.
    if not depth:
        return ()
    forward = inspect.unwrap(type(model.get_submodule(".".join(parts[: depth - 1]))).forward)
    code, name = getattr(forward, "__code__", None), parts[depth - 1]
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename))) if code else None
    except (SyntaxError, ValueError):
        return ()
    if code is None or tree is None:
        return ()
    lines = {line for _, _, line in code.co_lines()}
    uses = [node for node in _uses(tree, name) if node.lineno in lines]
    if not uses:
        return ()
    branches = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.IfExp)
        and node.lineno in lines
        and set(_uses(node, name)).issuperset(uses)
    ]
    line = branches[-1].lineno if branches else uses[0].lineno
    source = linecache.getline(code.co_filename, line).rstrip()
    place = Place(code.co_filename, line, code.co_name, source)
    if branches:
        return (Remark("branch", f"`forward` uses `{name}` only under the condition at", place),)
    return (Remark("use", f"see whether the loss depends on this use of `{name}`, at", place),)


def _file(module: Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_filename if code else ""


def _uses(tree: ast.AST, name: str) -> list[ast.Attribute]:
    return [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr == name]
