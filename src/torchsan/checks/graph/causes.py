"""Why ids are out of range, where the numbers show it. The first guess that fits is the hint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.findings.words import dtype_name

REMAP = "`unique(return_inverse=True)` gives each distinct id a row"


@dataclass(frozen=True)
class Stray:
    """The first bad id, and all ids of its node type."""

    edges: GraphEvidence
    value: int
    bound: int | None
    ids: Tensor


def _wrapped_round(stray: Stray) -> str | None:
    dtype = stray.edges.source.dtype
    if dtype.is_floating_point or dtype is torch.int64 or stray.value >= -1:
        return None
    meant = stray.value + 2 ** torch.iinfo(dtype).bits
    if stray.bound is not None and meant >= stray.bound and dtype is not torch.int32:
        return None
    return (
        f"if the id was {meant}, it wrapped round, as {dtype_name(dtype)} ends at "
        f"{torch.iinfo(dtype).max}: keep ids as `torch.long`"
    )


def _negative(stray: Stray) -> str | None:
    if stray.value >= 0:
        return None
    return (
        f"if {stray.value} stands for padding or for a node that a lookup did not find, drop those "
        "edges with their features, or add the missing nodes"
    )


def _swapped(stray: Stray) -> str | None:
    edges = stray.edges
    sources, targets = edges.source_count, edges.target_count
    if sources is None or targets is None or sources == targets:
        return None
    if int(edges.source.long().max()) >= targets or int(edges.target.long().max()) >= sources:
        return None
    if edges.library == "sparse":
        return "the indices fit the other way round: if rows and columns are swapped, swap them"
    how = "`edge_index.flip(0)`" if edges.library == "pyg" else "`(targets, sources)`"
    return f"the ids fit the other way round: if sources and targets are swapped, use {how}"


def _start_at_one(stray: Stray) -> str | None:
    if int(stray.ids.min()) < 1 or int(stray.ids.max()) != stray.bound:
        return None
    return f"no id is 0 and the largest is {stray.bound}: if the ids start at 1, subtract 1"


def _far_from_rows(stray: Stray) -> str | None:
    if stray.bound is None or int(stray.ids.max()) < 10 * stray.bound:
        return None
    return (
        f"the ids run from {int(stray.ids.min())} to {int(stray.ids.max())}: if they come from a "
        "file, a database or a larger graph, map each to the row of its node's features"
    )


def _not_relabelled(stray: Stray) -> str | None:
    distinct = len(stray.ids.unique())
    if stray.bound is None or distinct > stray.bound:
        return None
    fact = f"only {distinct} distinct ids occur, up to {int(stray.ids.max())}"
    if stray.edges.library == "sparse":
        return (
            f"{fact}: if the size counts distinct ids, use the largest plus 1, "
            f"or renumber them: {REMAP}"
        )
    how = "`subgraph(..., relabel_nodes=True)`" if stray.edges.library == "pyg" else "`g.subgraph`"
    return f"{fact}: if nodes were dropped, renumber the edges too, as {how} does"


GUESSES: tuple[Callable[[Stray], str | None], ...] = (
    _wrapped_round,
    _negative,
    _start_at_one,
    _swapped,
    _far_from_rows,
    _not_relabelled,
)


def likely_cause(stray: Stray) -> str:
    return next(filter(None, (guess(stray) for guess in GUESSES)), None) or (
        f"the ids need {int(stray.ids.max()) + 1} nodes: if nodes were cut off or filtered out, "
        "drop their edges too; otherwise add the missing nodes"
    )
