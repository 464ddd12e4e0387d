"""Peak memory on `lm`, and growth over 2,000 steps of `lm-small`. Each run is a new process. Linux."""

from __future__ import annotations

import contextlib
import resource
import subprocess
import sys
from pathlib import Path

LEVELS = ("plain", "watch", "full")


def resident_mb() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


def measure(level: str, name: str, steps: int) -> None:
    """Prints the peak, and the growth in memory and in Python objects since a tenth of the way."""
    import gc

    import torch
    import workloads

    import torchsan

    torch.set_num_threads(1)
    step = workloads.build(name)
    marks = []
    with contextlib.nullcontext() if level == "plain" else torchsan.guard(level=level):  # type: ignore[arg-type]
        for number in range(1, steps + 1):
            step()
            if number in (steps // 10, steps):
                gc.collect()
                marks.append((resident_mb(), sys.getallocatedblocks()))
    (memory, objects), (last_memory, last_objects) = marks
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(peak, last_memory - memory, last_objects - objects)


def measured(level: str, name: str, steps: int) -> list[float]:
    command = [sys.executable, __file__, level, name, str(steps)]
    return [float(word) for word in subprocess.check_output(command).split()]


def main() -> None:
    peaks = {level: measured(level, "lm", 10)[0] for level in LEVELS}
    for level, peak in peaks.items():
        _, memory, objects = measured(level, "lm-small", 2000)
        print(
            f"{level:6} peak on lm {peak:4.0f} MB ({peak / peaks['plain']:.2f}x); from step 200 to "
            f"2,000 of lm-small {memory:+.1f} MB, {objects:+.0f} Python objects"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
