"""How fast `torchsan explain` starts, and how its time and memory grow with the log.

python benchmarks/explain.py [--megabytes 1000]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EXPLAIN = [sys.executable, "-m", "torchsan", "explain"]
ASSERT = (
    "/src/cuda/Indexing.cu:1308: indexSelectLargeIndex: block: [{0},0,0], thread: [{0},0,0] "
    "Assertion `srcIndex < srcSelectDimSize` failed.\n"
)
STEP = "2025-01-09 10:00:00 INFO step {0} | loss {1:.4f} | grad_norm {1:.2f} | 51234 tokens/s\n"
CRASH = (
    "\nTraceback (most recent call last):\n"
    '  File "train.py", line 80, in <module>\n'
    "    loss = criterion(scores, labels)\n"
    "IndexError: Target 10 is out of bounds.\n"
)
LOGS = {
    "training log": (STEP, 1),
    "assert lines": (ASSERT, 1),
    "one line": (STEP.replace("\n", " "), 0.1),
}
"""The line that a log repeats, and its share of the full size."""


def measure(command):
    """CPU seconds, peak megabytes and output. CPU time is steady on a busy machine."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return usage.ru_utime + usage.ru_stime, megabytes, output


def write_log(path, line, megabytes):
    numbers = random.Random(0)
    block = "".join(line.format(step, numbers.random()) for step in range(10_000))
    with path.open("w") as file:
        for _ in range(round(megabytes * 1e6 / len(block))):
            file.write(block)
        file.write(CRASH)


def start_up(path):
    path.write_text("".join(map(ASSERT.format, range(64))) + CRASH)
    commands = [sys.executable, "-c", "pass"], [*EXPLAIN, path]
    rounds = [[measure(command)[0] for command in commands] for _ in range(15)]
    bare, short = map(statistics.median, zip(*rounds, strict=True))
    print(f"short log: {short * 1e3:.0f} ms, {short / bare:.1f} times `python -c pass`")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the largest logs")
    largest = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode; the first round of `start_up` writes it here.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        path = Path(folder, "train.log")
        start_up(path)
        for name, (line, share) in LOGS.items():
            for megabytes in (largest * share / 4, largest * share):
                write_log(path, line, megabytes)
                seconds, memory, output = measure([*EXPLAIN, path])
                if b"label-out-of-range" not in output:
                    raise SystemExit(f"{name}: the crash at the end of the log was missed")
                rate = f"{megabytes / seconds:.0f} MB/s"
                print(f"{name}, {megabytes:.0f} MB: {seconds:.1f} s, {rate}, peak {memory:.0f} MB")


if __name__ == "__main__":
    main()
