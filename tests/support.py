"""Ways to run torchsan as its users do."""

import json
import linecache
import os
import random
import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import fork_server
import pytest

import torchsan

ROOT = Path(__file__).parents[1]
IMPORTS_TORCH = re.compile(rb"^\s*(from|import) (\w+, )*torch\b", re.MULTILINE)
PRELOADED = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
READ_AT_START = ("PYTHON", "PYTORCH", "TORCH", "_TORCHSAN", "OMP", "MKL", "CUDA", "LC_", "LANG")
"""A fork would not notice these variables."""
both_levels = pytest.mark.parametrize("level", ["full", "watch"])


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding["severity"] != "note"]


def python(folder, *arguments, stdin="", env=None, fresh=False):
    """Run `python ARGUMENTS` in `folder`: in a fork that has torch loaded, if a script imports it.

    Ask for `fresh` to test how a process starts, or what it imports and when.
    """
    arguments = list(map(str, arguments))
    scripts = [Path(folder, each) for each in arguments if each.endswith(".py")]
    uses_torch = any(each.is_file() and IMPORTS_TORCH.search(each.read_bytes()) for each in scripts)
    if uses_torch and not fresh and not any(name.startswith(READ_AT_START) for name in env or ()):
        return fork_server.python(*arguments, cwd=folder, preload=PRELOADED, stdin=stdin, env=env)
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )


def cli(folder, *arguments, **how):
    """Run `torchsan ARGUMENTS` in `folder`, and read `report.json` if that writes one."""
    done = python(folder, "-m", "torchsan", *arguments, **how)
    file = Path(folder, "report.json")
    report = json.loads(file.read_text()) if file.exists() else None
    return Outcome(done.returncode, done.stdout, done.stderr, report)


def run_program(folder, source, *options, arguments=(), **how):
    Path(folder, "program.py").write_text(textwrap.dedent(source).lstrip("\n"))
    return cli(folder, "run", "--report", "report.json", *options, "program.py", *arguments, **how)


def sampled(cases, count):
    """Parameters for a sweep: `make test` runs a seeded sample, and `make test-slow` the rest."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    quick = random.Random(0).sample(range(len(cases)), count)
    return [
        pytest.param(*case, marks=() if number in quick else pytest.mark.slow)
        for number, case in enumerate(cases)
    ]


def settings_from(options):
    """The keywords of `guard` for a code's `options`."""
    words = shlex.split(options)
    values = [*words[1:], "--"]
    return {
        word[2:].replace("-", "_"): True if value.startswith("--") else value
        for word, value in zip(words, values, strict=False)
        if word.startswith("--")
    }


def error_of(program, **settings):
    """The finding that stops `program()` under a guard."""
    with pytest.raises(torchsan.SanitizerError) as caught, torchsan.guard(**settings):
        program()
    return caught.value.finding


def findings_of(program, **settings):
    """The findings of a `program()` that runs to its end under a guard."""
    with torchsan.guard(**settings) as run:
        program()
    return list(run.findings)


def mark(place):
    """The comment at the end of a blamed line, such as `culprit` or `origin`."""
    line = place["source"] if isinstance(place, dict) else linecache.getline(place.file, place.line)
    return line.partition("# ")[2].strip()


def trained(parameters, loss, steps=1, lr=0.1):
    """Take some SGD steps on `loss()`."""
    import torch

    optimizer = torch.optim.SGD(parameters, lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
