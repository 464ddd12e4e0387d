"""Fixtures that run `programs/train.py`, or a few lines, as a job of several ranks."""

import json
import shutil
import textwrap
from pathlib import Path

import psutil
import pytest
from support import Outcome, python

PROGRAMS = Path(__file__).with_name("programs")


class Job:
    """A folder with `train.py` in it, and what its ranks left there."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copy(PROGRAMS / "train.py", folder)
        # With no opening at level full, `watch` has to replay.
        settings = '[tool.torchsan]\nopening-ops = 0\nreport = ["report.json", "report.md"]\n'
        (folder / "pyproject.toml").write_text(settings)

    def write(self, source, **settings):
        """Put `program.py` beside `launch.py`, which runs it."""
        shutil.copy(PROGRAMS / "launch.py", self.folder)
        (self.folder / "program.py").write_text(source)
        with (self.folder / "pyproject.toml").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in settings.items())

    def ranks(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("rank*.json"))]

    def report(self):
        file = self.folder / "report.json"
        return json.loads(file.read_text()) if file.exists() else None

    def left_running(self):
        pids = [rank["pid"] for rank in self.ranks() if psutil.pid_exists(rank["pid"])]
        return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def launch(job):
    """Run a command line of `torchsan` or of a script, in the job's folder."""

    def launch(line):
        (job.folder / "store").unlink(missing_ok=True)
        done = python(job.folder, *(f"-m {line}" if line.startswith("torchsan ") else line).split())
        return Outcome(done.returncode, done.stdout, done.stderr, job.report())

    return launch


PRELUDE = """\
import os, signal, time
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
"""


@pytest.fixture
def ranks(job, launch):
    """Run source text, after `PRELUDE`, as each rank of a job. No rank may be left over."""

    def ranks(source, count=2, options="", prelude=PRELUDE, **settings):
        job.write(prelude + textwrap.dedent(source), **settings)
        outcome = launch(f"torchsan run {options} launch.py program.py {count}")
        assert job.left_running() == []
        return outcome

    return ranks
