"""Fixtures that run `programs/train.py` as a job of several ranks."""

import json
import shutil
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
