"""The core knows no op and no family, so a family can be added or deleted alone."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, findings_of, mark, python, sampled

from torchsan import families
from torchsan.findings import catalogue

SOURCE = ROOT / "src" / "torchsan"
NAMES = [package.rpartition(".")[2] for package in families.FAMILIES]
PLAIN_WORDS = {"stack", "values", "training"}
"""Plain words, and the name of an op's argument."""


def strings_and_names(file):
    """What the code says, without its docstrings."""
    tree = ast.parse(file.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from () if id(node) in docstrings else [node.value]
        elif isinstance(node, ast.ImportFrom | ast.Attribute):
            yield ast.unparse(node)


def test_the_core_names_no_op_and_no_family():
    ops = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    forbidden = (ops | set(NAMES) | set(catalogue.codes())) - PLAIN_WORDS
    assert {"embedding", "nonfinite", "log-of-zero"} <= forbidden
    named = [
        (file.name, text)
        for file in (SOURCE / "core").glob("*.py")
        for text in strings_and_names(file)
        if text in forbidden or re.search(r"\baten\b|torchsan\.checks", text)
    ]
    assert named == []


def test_a_family_from_outside_the_package(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setitem(families.FAMILIES, "unused_sorts", "the check of sorts")

    def program():
        scores = torch.rand(5)
        scores.sort()  # culprit
        return scores.sort().values + 1

    [finding] = findings_of(program)
    assert (finding.code, finding.family) == ("unused-sort", "unused_sorts")
    assert (mark(finding.location), finding.details["count"]) == ("culprit", 5)
    assert findings_of(program, ignore="unused-sort") == []


ALONE = {
    "distributed": (
        "collective-mismatch",
        "import torch.distributed as dist\n"
        "def rank(number):\n"
        "    store = dist.FileStore('store')\n"
        "    dist.init_process_group('gloo', store=store, rank=number, world_size=2)\n"
        "    dist.broadcast(torch.ones(1), number)\n"
        "import os; os.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n"
        "torch.multiprocessing.start_processes(rank, nprocs=2, start_method='fork')",
    ),
    "index": ("index-out-of-range", "torch.ones(2)[torch.tensor([2])]"),
    "nonfinite": ("division-by-zero", "print(torch.zeros(2) / 0)"),
    "kernel": ("missing-kernel", "torch.ones(2).long().mean()"),
    "precision": ("integer-wraparound", "print(torch.tensor([200]).byte() * 2)"),
    "graph": ("edge-out-of-range", "torch.sparse_coo_tensor([[3], [0]], [1.0], (2, 2))"),
}


@pytest.mark.parametrize("name", sampled(ALONE, 2))
def test_a_family_works_with_the_others_deleted(name, tmp_path):
    others = [each for each in NAMES if each != name]
    copy = shutil.copytree(SOURCE, tmp_path / "torchsan")
    for other in others:
        shutil.rmtree(copy / "checks" / other)
    listing = copy / "families.py"
    listing.write_text(
        re.sub(rf'.*"torchsan.checks.({"|".join(others)})":.*', "", listing.read_text())
    )
    code, line = ALONE[name]
    (tmp_path / "program.py").write_text(f"import torch\n{line}\n")
    command = "-m", "torchsan", "run", "--report", "report.json", "program.py"
    done = python(tmp_path, *command, fresh=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert ([each["code"] for each in report["findings"]], report["unseen"]) == ([code], []), done
    listed = python(tmp_path, "-m", "torchsan", "codes").stdout
    assert re.findall(r"^\w+$", listed, re.MULTILINE) == [name]
