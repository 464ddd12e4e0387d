"""The pass that freed a graph, and the tensor that carried that graph into the next step."""

from typing import Any

from torch import Tensor

from torchsan._compat import graphs
from torchsan._compat.autograd import sequence_number
from torchsan.checks.autograd.passes import Maker, Pass, Passes
from torchsan.checks.autograd.verdict import Verdict, failed_at
from torchsan.core.fault import Fault
from torchsan.core.reporter import Draft
from torchsan.findings import Remark
from torchsan.logs.wordings import read_error

Edge = tuple[Any, Any]
"""A node of the first pass's graph, and the later node that takes its result, or None."""


def explain(passes: Passes, roots: list[Tensor]) -> Verdict:
    *earlier, this = passes.latest
    starts = [root.grad_fn for root in roots if root.grad_fn is not None]
    nodes = [node for node in graphs.walk(starts) if graphs.leaf_of(node) is None]
    freed = {
        node for node in nodes if read_error("freed-graph", graphs.refusal_of(node)) is not None
    }
    first, shared = _first_pass(earlier, this, freed)
    border = first.next_node if first else passes.first_node
    old = {node for node in nodes if sequence_number(node) < border}
    edge = _newest_edge(starts, nodes, old, freed)
    if edge is not None and edge[1] is not None:
        new_lines = {
            m.site.line for node in nodes if node not in old and (m := passes.maker_of(node))
        }
        maker = passes.maker_of(edge[0])
        is_loop = first is None or first.site is this.site
        recurs = maker is not None and maker.site.line in new_lines
        if is_loop and (first is None or first.step != this.step or recurs):
            return _carried(passes, edge, first, this, recurs)
    if first is None:
        fault = Fault(
            "graph-freed",
            "this backward pass goes through a graph that an earlier one has freed",
            "run the forward pass again before each `backward`",
        )
        return Verdict(Draft(fault, this.site, phase="backward"), False)
    edge = _newest_edge(starts, nodes, shared or old, freed)
    return _shared(passes.maker_of(edge[0]) if edge else None, first, this)


def _first_pass(earlier: list[Pass], this: Pass, freed: set[Any]) -> tuple[Pass | None, set[Any]]:
    """With the nodes that it went through, if its loss is still alive."""
    possible = []
    for each in reversed(earlier):
        if each.keeps_graph or not any(sequence_number(node) < each.next_node for node in freed):
            continue
        roots = [ref() for ref in each.roots]
        if any(root is None for root in roots):
            possible.append(each)
            continue
        nodes = set(graphs.behind(root for root in roots if root is not None))
        if nodes & freed:
            return each, nodes
    return max(possible, key=lambda each: each.site is this.site, default=None), set()


def _newest_edge(
    starts: list[Any], nodes: list[Any], old: set[Any], freed: set[Any]
) -> Edge | None:
    """Where the failing graph enters old nodes that lead to a freed one."""
    edges: list[Edge] = [(node, None) for node in starts if node in old]
    for user in nodes:
        if user not in old:
            edges += [
                (n, user) for n in graphs.inputs_of(user) if n in old and graphs.leaf_of(n) is None
            ]
    edges.sort(key=lambda edge: sequence_number(edge[0]), reverse=True)
    return next((edge for edge in edges if not freed.isdisjoint(graphs.walk(edge[:1]))), None)


def _carried(passes: Passes, edge: Edge, first: Pass | None, this: Pass, recurs: bool) -> Verdict:
    maker, user = passes.maker_of(edge[0]), passes.maker_of(edge[1])
    if maker and user and not maker.is_exact:
        callers = [(place.file, place.line) for place in user.site.stack]
        if user.is_exact and maker.site.line in callers:
            maker = None  # The model keeps it, and the line that uses it says more than its call.
    state = (
        "if it is a state or a running total, cut it off after each step: `h = h.detach()`; "
        "if it is kept in a list, empty that after each step"
    )
    once = (
        "if it is a fixed target, compute it under `torch.no_grad()`; "
        "if it is computed once from weights that should train, move that into the loop"
    )
    remarks = []
    if maker and user and user.site.line != maker.site.line:
        remarks.append(Remark("used again", "at", user.site.location))
    if first is None or first.site.line != this.site.line:
        remarks.append(failed_at(this.site))
    blamed = maker or user
    fault = Fault(
        "graph-freed",
        "a tensor carries the graph of an earlier step into this one, and that step's backward "
        "pass has freed it",
        "; ".join([state, once] if recurs or maker is None else [once, state]),
        label="this makes the tensor" if maker else "this uses the tensor" if user else "",
        remarks=tuple(remarks),
    )
    draft = Draft(fault, blamed.site if blamed else this.site, phase="forward")
    draft = draft.with_origin("its graph was freed by", first and first.site)
    return Verdict(draft, bool(maker and maker.is_exact))


def _shared(maker: Maker | None, first: Pass, this: Pass) -> Verdict:
    hint = "add the losses and call `backward` once, or pass `retain_graph=True` here"
    if first.step != this.step:
        hint = (
            "if this loss should not train the layers that made the shared tensor, give it "
            "`tensor.detach()`; otherwise compute that tensor again after the optimizer step"
        )
    fault = Fault(
        "graph-freed",
        "this backward pass frees a graph that a later one goes through too",
        hint,
        remarks=(failed_at(this.site),),
    )
    draft = Draft(fault, first.site, phase="backward")
    return Verdict(draft.with_origin("both go through the tensor from", maker and maker.site), True)
