"""What a DDP step of two gloo ranks costs at `watch`, in the CPU time of rank 0 and its threads."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time

import rounds
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import workloads

import torchsan

RANKS = 2
GROUPS = []
"""PyTorch can deadlock if DDP frees a gloo group whose threads are still tidying up."""


def measure(rank: int, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)

    def turn(level: str | None) -> float:
        """Each has a job of its own, as a guard follows only the groups that are made under it."""
        guard = torchsan.guard(level) if level else contextlib.nullcontext()
        with contextlib.redirect_stderr(io.StringIO()), guard:
            store = f"file://{folder}/{len(GROUPS)}"
            dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
            GROUPS.append(dist.group.WORLD)
            step = workloads.build(options.name, ddp=True)
            for _ in range(options.skip):
                step()
            began = time.process_time()
            for _ in range(options.steps):
                step()
            spent = time.process_time() - began
            dist.barrier()
            dist.destroy_process_group()
        return spent / options.steps

    plain, [watch] = rounds.compare(options.turns, lambda: turn(None), lambda: turn("watch"))
    if rank == 0:
        print(f"{options.name}: plain {plain * 1000:.1f} ms, watch {watch:.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="lm", choices=workloads.NAMES)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--skip", type=int, default=2, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (folder, options), RANKS)


if __name__ == "__main__":
    main()
