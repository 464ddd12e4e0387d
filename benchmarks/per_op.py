"""What torchsan adds to each op and each step on an accelerator's path: `make bench`.

Host time is taken on tiny CPU tensors that are made to go that way, so kernels cost next to nothing.
Launches, allocations and syncs are counted on the tests' simulated device.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import workloads
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchsan
from torchsan.core.oplog import OpLog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

Step = Callable[[], None]


class Empty(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class Counting(Empty):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return super().__torch_dispatch__(op, types, args, kwargs)


@contextlib.contextmanager
def guarded(level: str) -> Iterator[None]:
    with contextlib.redirect_stderr(io.StringIO()), torchsan.guard(level=level):
        yield


def pointwise(device: str) -> Step:
    """The worst case: each op has a result to check. The program reads one number at the end."""
    x = torch.ones(8, device=device)

    def step() -> None:
        y = x
        for _ in range(250):
            y = (y * x).tanh()
        y.sum().item()

    return step


def layers(device: str) -> Step:
    """Forward and backward through 24 tiny layers, with the views that these make."""
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(24)]
    model, x = nn.Sequential(*blocks).to(device), torch.ones(2, 4, 8, device=device)

    def step() -> None:
        model.zero_grad()
        loss = model(x).sum()
        loss.backward()
        loss.item()

    return step


def ops_in(step: Step) -> int:
    with Counting() as mode:
        step()
    return mode.ops


def host_times(step: Step, turns: int) -> list[float]:
    """Microseconds for each op, plain, under an empty mode and at `full`; and the last two's ratio."""

    def timed(setting: contextlib.AbstractContextManager[object]) -> float:
        times = []
        with setting:
            for _ in range(7):
                began = time.thread_time()
                step()
                times.append(time.thread_time() - began)
        return min(times[2:]) * 1e6 / ops

    ops, rows = ops_in(step), []
    OpLog.defer_on_cpu = True
    for _ in range(turns):
        plain, empty, full = map(timed, (contextlib.nullcontext(), Empty(), guarded("full")))
        rows.append((plain, empty, full, full / empty))
    OpLog.defer_on_cpu = False
    return list(map(statistics.median, zip(*rows, strict=True)))


def counts(step: Step) -> Counter[str]:
    step()
    step()
    simulated.reset()
    step()
    return simulated.state.counts.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    simulated.install()
    print(f"{'host time an op':18}{'plain':>10}{'empty mode':>12}{'full':>12}{'full / empty':>14}")
    for build in (pointwise, layers):
        plain, empty, full, ratio = host_times(build("cpu"), options.turns)
        print(f"{build.__name__:18}{plain:7.1f} µs{empty:9.1f} µs{full:9.1f} µs{ratio:13.2f}x")
    kinds = ("launches", "allocations", "syncs")
    print(f"\n{'added in a step':18}{'ops':>10}" + "".join(f"{kind:>13}" for kind in kinds))
    steps = {build.__name__: build(simulated.NAME) for build in (pointwise, layers)}
    steps |= {name: workloads.build(name, simulated.NAME) for name in ("mlp", "lm-small")}
    for name, step in steps.items():
        plain, ops = counts(step), ops_in(step)
        for level in ("full", "watch"):
            with guarded(level):
                added = counts(step)
            figures = "".join(f"{added[kind] - plain[kind]:13}" for kind in kinds)
            print(f"{name:12}{level:6}{ops:10}{figures}")


if __name__ == "__main__":
    main()
