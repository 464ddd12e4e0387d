"""This process's place in a distributed job, and its two lines to the other ranks.

Neither is one of the program's process groups, so the order of its collectives stays as it is, and
a wait can be given up.
"""

import contextlib
import os
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchsan._compat import distributed
from torchsan.core.spool import Rank
from torchsan.findings import Finding, Report

PATIENCE = timedelta(seconds=10)
"""How long a rank waits for the others. They have just reduced their gradients together."""
PATIENCE_PER_RANK = timedelta(milliseconds=50)

Team = tuple[int, ...]
"""The ranks that train one model."""


class Job:
    def __init__(self) -> None:
        self.rank = Rank(dist.get_rank(), dist.get_world_size(), os.getpid())
        # The launcher's store outlives a restart of the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"torchsan/{attempt}", distributed.default_store())
        self._groups: dict[Team, Any] = {}
        self._patience = PATIENCE + PATIENCE_PER_RANK * self.rank.world_size

    def highest(self, team: Team, numbers: Sequence[int]) -> list[int] | None:
        """One all-reduce on the CPU. None, from then on, once a rank has failed to take part."""
        try:
            if team not in self._groups:
                self._groups[team] = self._connect(team)
            if (group := self._groups[team]) is None:
                return None
            values = torch.tensor(numbers, dtype=torch.int32, device="cpu")
            group.allreduce(values, dist.ReduceOp.MAX).wait()
        except RuntimeError:
            self._groups[team] = None  # This hangs up, so the others need not wait.
            return None
        return values.tolist()

    def _connect(self, team: Team) -> Any:
        # A program may make its process group anew on the same store.
        generation = self._store.add(f"connections/{hash(team)}/{self.rank.number}", 1)
        store = dist.PrefixStore(f"team/{hash(team)}/{generation}", self._store)
        place = team.index(self.rank.number)
        return dist.ProcessGroupGloo(store, place, len(team), self._patience)

    def announce(self, finding: Finding, step: int) -> None:
        """Tell the others why this rank may be about to stop."""
        with contextlib.suppress(RuntimeError):  # The store has gone with the rank that held it.
            self._store.set(f"error/{step}", Report((finding,)).to_json())

    def announced(self, step: int, *, wait: bool) -> Finding | None:
        key = f"error/{step}"
        with contextlib.suppress(RuntimeError):
            if wait:
                self._store.wait([key], self._patience)
            if self._store.check([key]):
                return Report.from_json(self._store.get(key).decode()).findings[0]
        return None


_jobs: weakref.WeakKeyDictionary[Any, Job] = weakref.WeakKeyDictionary()
"""By default group. A job must not outlive its group: it would keep the store's port open."""


def this_job() -> Job | None:
    """The running job, or the last one while a model still holds its destroyed group."""
    if dist.is_initialized() and (world := dist.group.WORLD) not in _jobs:
        if dist.get_world_size() == 1 or dist.get_backend() == "fake":
            return None
        _jobs[world] = Job()
    job = next(reversed(list(_jobs.values())), None)
    # A forked DataLoader worker must not speak on its parent's connections.
    return job if job is not None and job.rank.pid == os.getpid() else None
