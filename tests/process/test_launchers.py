"""`torchsan run COMMAND`, and the processes that a checked program starts."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import cli, mark

BIN = Path(sys.executable).parent
BAD_INDEX = "import torch\ntorch.zeros(3)[torch.tensor([5])]  # culprit\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_only_the_finding(outcome, line, rank):
    assert outcome.status == 66, outcome.stderr
    [finding] = outcome.findings
    assert (mark(finding["location"]), finding["rank"]) == (line, rank)
    assert outcome.stderr.count("error[") == 1
    assert "Traceback" not in outcome.stderr
    assert outcome.stderr.splitlines()[-1].startswith("torchsan: 1 error")


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [(BIN / "torchrun", "forward"), ("-m torch.distributed.run", "backward")],
    ids=["torchrun", "module"],
)
def test_torchrun(job, launcher, fault):
    address = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    line = f"run --level watch {launcher} --nproc-per-node 2 {address} train.py --fault {fault}"
    outcome = cli(job.folder, *line.split(), fresh=True)
    assert_only_the_finding(outcome, fault, 1)
    assert outcome.report["checked"]["rank"] == 2
    assert job.left_running() == []


@pytest.mark.slow
def test_accelerate(job):
    (job.folder / "bad.py").write_text(BAD_INDEX)
    outcome = cli(job.folder, "run", BIN / "accelerate", "launch", "--cpu", "bad.py", fresh=True)
    assert_only_the_finding(outcome, "culprit", None)


@pytest.mark.parametrize("start", ["spawn", "subprocess"])
@pytest.mark.slow
def test_ranks_that_the_script_starts(launch, job, start):
    outcome = launch(f"torchsan run train.py --start {start} --fault backward")
    assert_only_the_finding(outcome, "backward", 1)
    assert job.left_running() == []


def test_a_process_that_is_killed_loses_no_finding(launch, job):
    (job.folder / "killed.py").write_text(
        "import os, torch\n"
        "for n in range(2):\n"
        "    if os.fork() == 0:\n"
        "        w = torch.zeros(1, requires_grad=True)\n"
        "        (w / w if n else w.log()).sum().backward()\n"
        "        torch.optim.SGD([w]).step()\n"
        "        os.kill(os.getpid(), 9)\n"
        "    os.wait()\n"
    )
    outcome = launch("torchsan run --keep-going killed.py")
    assert (outcome.status, len(outcome.alarms)) == (66, 2)


def test_a_finding_shows_while_the_command_runs_and_a_signal_ends_all_of_it(job):
    (job.folder / "bad.py").write_text(BAD_INDEX)
    (job.folder / "job.sh").write_text(f"sleep 600 &\n{sys.executable} bad.py\nwait\n")
    command = [sys.executable, "-m", "torchsan", "run", "sh", "job.sh"]
    with subprocess.Popen(command, cwd=job.folder, stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr.readline().startswith("error[index-out-of-range]")
        started = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGTERM)
        rest = run.stderr.read()  # It ends only once `sleep`, which shares the pipe, has.
    assert (run.returncode, "error[" in rest) == (66, False)
    assert len(started) >= 2
    assert len(json.loads((job.folder / "report.json").read_text())["findings"]) == 1


@pytest.mark.parametrize(("script", "status"), [("cat; exit 3", 3), ("cat; kill -TERM $$", 143)])
def test_a_command_keeps_its_streams_and_its_status(tmp_path, script, status):
    outcome = cli(tmp_path, "run", "sh", "-c", script, stdin="words")
    assert (outcome.status, outcome.stdout) == (status, "words")


def test_a_command_that_starts_no_checked_python_is_not_called_clean(tmp_path):
    outcome = cli(tmp_path, "run", sys.executable, "-c", "pass")
    assert outcome.status == 0
    assert "not checked" in outcome.stderr


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("no-such-command", "there is no script or command no-such-command"),
        ("job.sh", "torchsan run bash job.sh"),
        ("./no-shebang", "cannot run ./no-shebang"),
    ],
)
def test_a_command_that_cannot_run(tmp_path, program, cause):
    (tmp_path / "job.sh").write_text("echo\n")
    (tmp_path / "no-shebang").write_text("echo\n")
    (tmp_path / "no-shebang").chmod(0o755)
    outcome = cli(tmp_path, "run", program)
    assert (outcome.status, cause in outcome.stderr) == (2, True)
