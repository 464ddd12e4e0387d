"""A term of the loss that is cut from its graph: it shows in the loss, and changes no gradient."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor

from torchsan._compat import graphs
from torchsan._compat.autograd import sequence_number
from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.kinds import Cut
from torchsan.checks.autograd.round_trips import Read
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import Remark

SUMS = frozenset(("add", "sub", "rsub", "stack"))
_LINEAR = SUMS | {"neg", "sum", "mean", "view", "squeeze", "unsqueeze", "tocopy", "clone"}
_SCALINGS = ("mul", "div")


class Term(NamedTuple):
    node: int
    site: Site
    cuts: tuple[Cut, ...] = ()
    number: float = 0.0
    """If it is a Python number."""


def _is_linear(node: Any) -> bool:
    op = graphs.kind_of(node).lower()
    return op in _LINEAR or (op in _SCALINGS and len(graphs.inputs_of(node)) == 1)


def _top(roots: list[Tensor]) -> list[Any]:
    """The nodes that add the loss up, and those of its terms."""
    nodes = graphs.behind((root for root in roots if root.numel() == 1), _is_linear)
    return [node for node in nodes if graphs.leaf_of(node) is None]


def count_constants(roots: list[Tensor]) -> int:
    sums = (node for node in _top(roots) if graphs.kind_of(node).lower() in SUMS)
    return sum(len(graphs.inputs_of(node)) < len(node.next_functions) for node in sums)


class Terms:
    def __init__(self, monitor: Monitor, cuts: Cuts) -> None:
        self._monitor = monitor
        self._cuts = cuts
        self._terms: list[Term] = []
        self._numbers: dict[tuple[Site, Site], tuple[float, float]] = {}
        """For a sum and a read: the number that was added, and what had been read."""
        self._passed: set[int] = set()
        """The nodes that earlier backward passes have gone through."""
        self.reported: set[object] = set()

    def note(self, call: Call, operands: list[Tensor], node: int) -> None:
        if call.info.name not in SUMS or call.site is None:
            return
        for operand in operands:
            if operand.numel() == 1 and not operand.requires_grad:
                self._terms.append(Term(node, call.site, self._cuts.of(operand)))
        if operands[0].numel() == 1 and isinstance(call.args[-1], float):
            self._terms.append(Term(node, call.site, number=call.args[-1]))

    def judge(
        self, roots: list[Tensor], in_graph: set[int], trained: int, targets: list[tuple[int, Site]]
    ) -> None:
        """`targets` are the cuts whose values the loss aims at, with the nodes that take them."""
        sums = {term.node for term in self._terms}
        # A divergence from a fixed target has that target's entropy as a constant.
        aimed_at = {site for node, site in targets if node not in sums}
        top = {sequence_number(node) for node in _top(roots)}
        for term in self._terms:
            if term.node not in top:
                continue
            for cut in term.cuts or self._read_as(term, in_graph):
                # `a + (b - a).detach()` and a baseline are made from the loss itself, on purpose.
                is_new = cut.step == self._monitor.session.step
                if not (is_new and cut.weights & trained and cut.near.isdisjoint(top)):
                    continue
                # A term that has had a backward pass of its own is added only for the total.
                is_done = cut.near and cut.near <= self._passed
                is_librarys = cut.site.is_in_package and term.site.is_in_package
                if not (cut.site in aimed_at or is_done or is_librarys):
                    self._report(term, cut)
                    break
        self._passed |= in_graph
        self._terms = [term for term in self._terms if term.node not in in_graph]

    def _read_as(self, term: Term, in_graph: set[int]) -> tuple[Cut, ...]:
        """A number is known to come from a read if both change from step to step, in proportion."""
        by_site: dict[Site, list[Read]] = defaultdict(list)
        for read in self._cuts.trips.reads if term.number else ():
            if read.node not in in_graph:
                by_site[read.site].append(read)
        for site, reads in reversed(by_site.items()):
            total = sum(read.value or 0.0 for read in reads)
            number, before = self._numbers.get((term.site, site), (term.number, total))
            self._numbers[term.site, site] = term.number, total
            # What became of an array is not known, and its total counts as 0.
            is_known = reads[0].value is None or total != 0
            if (
                is_known
                and number != term.number
                and math.isclose(number * total, term.number * before)
            ):
                return reads[0].cuts
        return ()

    def _report(self, term: Term, cut: Cut) -> None:
        if cut.site.line in self.reported:
            return
        self.reported.add(cut.site.line)
        fault = Fault(
            "loss-term-without-effect",
            f"{cut.words} cuts a term of the loss from the autograd graph, so the term changes the "
            "loss's value and no gradient",
            cut.hint,
            severity="warning",
            remarks=(Remark("added", "to the loss at", term.site.location),),
        )
        self._monitor.reporter.send(cut.blamed_for(fault))

    def forget(self) -> None:
        self._terms.clear()
        self._numbers.clear()
        self._passed.clear()
