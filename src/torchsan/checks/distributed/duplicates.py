"""Data-parallel ranks that train on the same batches."""

import math
from collections import defaultdict

from torchsan.checks.distributed.samples import Group, Sample, Update
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor

ENOUGH = 3
"""Different batches in a row. One input for every step, such as a whole graph, proves nothing."""


class Duplicates:
    def __init__(self, monitor: Monitor, rank: int) -> None:
        self._monitor = monitor
        self._rank = rank
        self._shared: defaultdict[tuple[int, int], set[tuple[float, ...]]] = defaultdict(set)
        self._is_reported = False

    def compare(self, update: Update, theirs: Sample, group: Group) -> None:
        mine = update.sample
        # Ranks that each hold a part of the model read the same batches too.
        averages = mine.gradients == theirs.gradients and mine.weights == theirs.weights
        if self._is_reported or not mine.data or not (group.is_data_parallel or averages):
            return
        if mine.data != theirs.data or not all(map(math.isfinite, mine.data)):
            return self._shared.clear()
        shared = self._shared[mine.layout, group.peer]
        shared.add(tuple(mine.data))
        if len(shared) < ENOUGH:
            return None
        self._is_reported = True
        fault = Fault(
            "duplicate-batches",
            f"rank {self._rank} and rank {group.peer} train on the same batches, so the second "
            "adds nothing to the gradient",
            "give each rank its own part of the data: pass a `DistributedSampler` to the loader, "
            "or split an iterable dataset by rank. If batches are drawn at random, add the rank to "
            "the seed once the model is built",
            f"the same data in {ENOUGH} compared steps in a row",
            {"peer": group.peer},
            "warning",
        )
        site = update.data_site or update.site
        return self._monitor.reporter.report(fault, site, phase="input", step=update.step)
