"""Ways to run torchsan as its users do."""

import json
import linecache
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

import torchsan

ROOT = Path(__file__).parents[1]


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


def cli(folder, *arguments, stdin="", env=None):
    """Run `torchsan ARGUMENTS` in `folder`, and read `report.json` if that writes one."""
    done = subprocess.run(
        [sys.executable, "-m", "torchsan", *map(str, arguments)],
        cwd=folder,
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )
    file = Path(folder, "report.json")
    report = json.loads(file.read_text()) if file.exists() else None
    return Outcome(done.returncode, done.stdout, done.stderr, report)


def run_program(folder, source, *options, arguments=(), **how):
    Path(folder, "program.py").write_text(textwrap.dedent(source).lstrip("\n"))
    return cli(folder, "run", "--report", "report.json", *options, "program.py", *arguments, **how)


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
