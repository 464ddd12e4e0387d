"""What a training step costs under each level, beside `detect_anomaly`: `make bench`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import time
import warnings
from collections.abc import Callable

import rounds
import torch
import workloads

import torchsan

SETTINGS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "plain": contextlib.nullcontext,
    "watch": functools.partial(torchsan.guard, level="watch"),
    "full": functools.partial(torchsan.guard, level="full"),
    "detect_anomaly": torch.autograd.detect_anomaly,
}
TURN_SECONDS = 0.2


def clock(device: str) -> float:
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def step_time(step: Callable[[], None], steps: int, device: str) -> float:
    step()
    began = clock(device)
    for _ in range(steps):
        step()
    return (clock(device) - began) / steps


def measure(name: str, device: str, turns: int) -> tuple[float, list[float]]:
    step = guarded = workloads.build(name, device)
    if name.endswith("compiled"):
        # Only a graph that is compiled under a guard has the checks.
        guarded = workloads.build(name, device, dynamic=False)
    steps = max(1, int(TURN_SECONDS / step_time(step, 2, device)))

    def turn(setting: str) -> float:
        # A guard around compiled code says each time what it could not see.
        with contextlib.redirect_stderr(io.StringIO()), SETTINGS[setting]():
            return step_time(guarded if setting in ("watch", "full") else step, steps, device)

    return rounds.compare(turns, *(functools.partial(turn, setting) for setting in SETTINGS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(workloads.NAMES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{'':12}{'plain':>10}{'watch':>8}{'full':>8}{'detect_anomaly':>16}")
    for name in options.names or workloads.NAMES[:-1]:
        plain, (watch, full, anomaly) = measure(name, options.device, options.turns)
        ratios = f"{watch:7.2f}x{full:7.2f}x{anomaly:15.2f}x"
        print(f"{name:12}{plain * 1000:7.1f} ms{ratios}", flush=True)


if __name__ == "__main__":
    main()
