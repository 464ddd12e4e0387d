"""A stranger's install: from a wheel and from a git URL, into a clean environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

from torchsan.families import FAMILIES
from torchsan.findings import catalogue

PROGRAM = "import torch\ntorch.nn.Embedding(5, 2)(torch.tensor([5]))\n"
LOG = "RuntimeError: CUDA error: device-side assert triggered\n"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
TORCH_NEEDS = [
    "torch",
    "torchgen",
    "functorch",
    "torch-*",
    "typing_extensions.py",
    "sympy",
    "mpmath",
]


def call(*command, cwd):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True
    )


def succeed(*command, cwd):
    done = call(*command, cwd=cwd)
    assert done.returncode == 0, done.stderr


def repository(folder):
    """The files that a package is built from, as they are now, in a repository of their own."""
    copy = folder / "repository"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        succeed("git", *command, cwd=copy)
    return copy


def wheel(folder):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", repository(folder), cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{repository(folder).as_uri()}"


def a_fault_of_each_family():
    """The first example in the catalogue that needs no option and no other library."""
    programs = {"graph": "import torch\ntorch.sparse_coo_tensor([[3], [0]], [1.0], (2, 2))"}
    for entry in catalogue.codes().values():
        if not (entry.log or entry.options or "numpy" in entry.faulty):
            programs.setdefault(entry.family, entry.faulty)
    assert len(programs) == len(FAMILIES)
    return programs


@pytest.mark.parametrize(
    ("source", "faults"),
    [
        (wheel, dict),
        pytest.param(wheel, a_fault_of_each_family, marks=pytest.mark.slow),
        pytest.param(git_url, a_fault_of_each_family, marks=pytest.mark.slow),
    ],
)
def test_it_works_without_torch_and_then_with_it(tmp_path, source, faults):
    succeed(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, torchsan = tmp_path / "env/bin/python", tmp_path / "env/bin/torchsan"
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"
    succeed(*install, source(tmp_path), cwd=tmp_path)
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "crash.log").write_text(LOG)

    assert "device-assert" in call(torchsan, "explain", "crash.log", cwd=tmp_path).stdout
    refused = call(torchsan, "run", "train.py", cwd=tmp_path)
    assert (refused.returncode, "PyTorch is not installed" in refused.stderr) == (2, True)

    # Links to this environment's torch stand in for a download of it.
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    for pattern in [*TORCH_NEEDS, "nvidia"]:
        for found in Path(torch.__file__).parents[1].glob(pattern):
            if not (packages / found.name).exists():
                (packages / found.name).symlink_to(found)
    reports = "--report", "page.html", "--report", "report.json"
    checked = call(torchsan, "run", *reports, "train.py", cwd=tmp_path)
    assert checked.returncode == 66, checked.stderr
    assert "index 5 is out of range" in (tmp_path / "page.html").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["unseen"] == []

    for family, program in faults().items():
        (tmp_path / "train.py").write_text(program)
        launcher = TORCHRUN if family == "distributed" else ()
        checked = call(torchsan, "run", *reports[2:], *launcher, "train.py", cwd=tmp_path)
        findings = json.loads((tmp_path / "report.json").read_text())["findings"]
        assert family in [each["family"] for each in findings], checked.stderr
