"""`TORCHSAN=LEVEL`, with no launcher. These need torchsan installed, for its `.pth` file."""

import bz2
import gzip
import os
import subprocess
import sys

import pytest
from support import mark


def start(folder, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "TORCHSAN": "watch", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def python(folder, source, **environment):
    (folder / "program.py").write_text(source)
    process = start(folder, "program.py", **environment)
    stdout, stderr = process.communicate(timeout=300)
    return process.returncode, stdout, stderr


@pytest.mark.parametrize(
    "ending", ["fault()", "try: fault()\nexcept IndexError: sys.exit(1)"], ids=["raised", "exit"]
)
def test_an_error_gives_status_66_and_loses_no_open_file(job, ending):
    # Python 3.13 itself loses an open gzip file, with a traceback.
    packer = gzip if sys.version_info < (3, 12) else bz2
    source = (
        f"import atexit, {packer.__name__} as packer, sys, torch\n"
        "plain, packed = open('log.txt', 'w'), packer.open('log.packed', 'wt')\n"
        "plain.write('kept'), packed.write('kept'), atexit.register(print, 'goodbye')\n"
        "def fault(): torch.zeros(3)[torch.tensor([5])]  # culprit\n"
    )
    status, stdout, stderr = python(job.folder, source + ending)
    assert (status, stdout) == (66, "goodbye\n")
    assert (stderr.count("error["), "Traceback" in stderr) == (1, False)
    assert mark(job.report()["findings"][0]["location"]) == "culprit"
    assert (job.folder / "log.txt").read_text() == "kept"
    assert packer.decompress((job.folder / "log.packed").read_bytes()) == b"kept"


def test_a_crash_of_the_programs_own_stays_as_it_is(tmp_path):
    status, _, stderr = python(tmp_path, "import torch\ntorch.ones(1)\n1 / 0\n", TORCHSAN="full")
    assert status == 1
    assert "ZeroDivisionError" in stderr
    assert stderr.endswith("found no cause for that; checked 1 op at level full\n")


def test_a_process_that_never_imports_torch_loads_and_prints_nothing(tmp_path):
    source = (
        "import sys\n"
        "print([name for name in sys.modules if name.startswith(('torch', 'rich', 'typing'))])\n"
        "import importlib.util\n"
        "assert importlib.util.find_spec('torch')\n"
    )
    assert python(tmp_path, source) == (
        0,
        "['torchsan', 'torchsan.process', 'torchsan.process.autostart']\n",
        "",
    )


def test_a_wrong_level_is_refused(tmp_path):
    status, stdout, stderr = python(tmp_path, "import torch\nprint('ran')\n", TORCHSAN="1")
    assert (status, stdout) == (2, "")
    assert stderr == "torchsan: TORCHSAN must be full or watch, or unset for no checks, not '1'\n"


@pytest.mark.slow
def test_ranks_under_a_scheduler_stop_together_and_share_one_report(job):
    (job.folder / "report.json").write_text("from an earlier run")
    ranks = [start(job.folder, "train.py", "--fault", "forward", RANK=rank) for rank in "01"]
    peer, culprit = (rank.communicate(timeout=300)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [66, 66]
    assert culprit.count("error[") == 1
    assert "rank 0 stops, as rank 1 found" in peer
    assert "Traceback" not in peer
    [finding] = job.report()["findings"]
    assert (mark(finding["location"]), finding["rank"], finding["count"]) == ("forward", 1, 1)
    assert job.report()["checked"]["rank"] == 2
    assert finding["code"] in (job.folder / "report.md").read_text()
    assert list(job.folder.glob(".report*")) == []


def test_ranks_that_fail_before_they_meet_share_one_report(job):
    (job.folder / "early.py").write_text(
        "import os, pathlib, time, torch\n"
        "pathlib.Path(os.environ['RANK']).touch()\n"
        "while not (os.path.exists('0') and os.path.exists('1')): time.sleep(0.05)\n"
        "if os.environ['RANK'] == '0': torch.zeros(3)[torch.tensor([5])]  # first\n"
        "torch.zeros(3)[torch.tensor([7])]  # second\n"
    )
    for rank in [start(job.folder, "early.py", RANK=rank, WORLD_SIZE="2") for rank in "01"]:
        rank.communicate(timeout=300)
    assert {mark(each["location"]) for each in job.report()["findings"]} == {"first", "second"}
