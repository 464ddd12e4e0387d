"""Find the three faults of `translation.py` one after the other, and fix each as its hint says."""

import subprocess
import sys
from pathlib import Path

from rich.console import Console

PROGRAM = "examples/translation.py"
FINDING = 66

# What to say, the command, and the exit status that it must have.
ACTS = [
    (
        "Without torchsan, the loss silently turns NaN, and validation crashes on an unknown index.",
        ["python", PROGRAM],
        1,
    ),
    (
        "torchsan stops the same script before the NaN reaches the weights.",
        ["torchsan", "run", PROGRAM],
        FINDING,
    ),
    (
        "One sentence has no words, so it is all padding. Drop it, as the hint says.",
        ["torchsan", "run", PROGRAM, "--drop-empty"],
        FINDING,
    ),
    (
        "One validation sentence is longer than the position table, so truncate it.",
        ["torchsan", "run", PROGRAM, "--drop-empty", "--truncate"],
        0,
    ),
    (
        "It runs now, but dropout is on in validation, so that loss is noisy. Call `model.eval()`.",
        ["torchsan", "run", PROGRAM, "--drop-empty", "--truncate", "--eval"],
        0,
    ),
]
LAUNCHERS = {"python": [sys.executable], "torchsan": [sys.executable, "-m", "torchsan"]}


def main():
    console = Console(highlight=False, markup=False, soft_wrap=True)
    for number, (words, command, expected) in enumerate(ACTS, 1):
        console.print(f"\n{number}. {words}", style="bold")
        console.print("$", *command, style="cyan")
        tool, *arguments = command
        done = subprocess.run([*LAUNCHERS[tool], *arguments], cwd=Path(__file__).parents[1])
        if done.returncode != expected:
            sys.exit(f"expected exit status {expected}, but got {done.returncode}")


if __name__ == "__main__":
    main()
