"""A marker such as -100 that is used as an index, and wraps around to a real row."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch, graphs
from torchsan.checks.training.graphs import Graphs, Node, numbered
from torchsan.checks.training.run import Run
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import Severity

MARKERS = (-99, -100, -999, -1000, -9999)
"""-1 is too often meant."""
LOOKS = 8


class Sentinels:
    def __init__(self, run: Run, walks: Graphs) -> None:
        self._run = run
        self._walks = walks
        self._looks: Counter[Site] = Counter()
        self._picks: dict[int, tuple[Tensor, Draft]] = {}
        """By the number of its node: where a result holds wrapped values."""
        run.monitor.rules.after(("index", "index_put"), self._indexed)
        walks.readers.append(self._read)

    def _indexed(self, call: Call) -> None:
        table, indices = call.args[:2]
        site, dim = call.site, 0
        if site is None or not self._run.looks or self._looks[site] >= LOOKS:
            return
        self._looks[site] += 1
        if table.layout is not torch.strided or table.is_nested or autograd.in_backward():
            return
        for place, index in enumerate(indices):
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            is_plain = index is not None and not is_mask and dispatch.stored_values(index) is index
            if is_plain and table.shape[dim] >= -MARKERS[0] and index.numel() > 1:
                negative = index[index < 0].unique()
                if len(negative) == 1 and (value := int(negative)) in MARKERS:
                    self._wraps(call, site, place, dim, value)
            dim += index.dim() if is_mask else 1

    def _wraps(self, call: Call, site: Site, place: int, dim: int, value: int) -> None:
        run, (table, indices) = self._run, call.args[:2]
        marked, size = indices[place] == value, table.shape[dim]
        made_at = run.monitor.origins.site_of(indices[place], value)

        def draft(effect: str, severity: Severity) -> Draft:
            return run.draft(
                "sentinel-as-index",
                f"index {value} wraps around to {size + value} in a dimension of size {size}, for "
                f"{int(marked.sum())} of {marked.numel()} indices{effect}",
                f"if {value} marks entries to ignore, leave them out first, with "
                f"`keep = labels != {value}`, and average over those that are kept",
                site,
                (f"{value} was made at", made_at),
                severity,
                call.op,
                value=value,
                bound=size,
                count=int(marked.sum()),
            )

        if call.info.name == "index" and table.requires_grad and torch.is_grad_enabled():
            # The same lookup in a table of two rows, False and True, shows where the values went.
            rows = torch.tensor([False, True], device=table.device)
            shape = [*table.shape[:dim], 2, *table.shape[dim + 1 :]]
            rows = rows.view([2] + [1] * (table.dim() - dim - 1)).expand(shape)
            wrapped = call.op(rows, [*indices[:place], marked.long(), *indices[place + 1 :]])
            found = draft(", and the model is trained on those entries", "warning")
            self._picks[autograd.next_sequence_number() - 1] = wrapped, found
            self._walks.want(1)
        else:
            # With no gradient to ask, there is no telling whether they are masked out later.
            run.send(draft("", "note"))

    def _read(self, nodes: list[Node]) -> None:
        picks, self._picks = self._picks, {}
        by_number = numbered(nodes) if picks else {}
        for number, pick in picks.items():
            if (node := by_number.get(number)) is not None and graphs.kind_of(node) == "Index":
                node.register_prehook(functools.partial(self._gradient_arrives, *pick))

    def _gradient_arrives(self, wrapped: Tensor, draft: Draft, gradients: Any) -> None:
        if self._run.monitor.session.is_open:
            with self._run.monitor.checking():
                if gradients[0] is not None and gradients[0][wrapped].any():
                    self._run.send(draft)
