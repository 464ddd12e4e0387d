"""The closing line says how the program ended, and nothing is lost or left behind."""

import os
import signal

import pytest
from support import cli, mark, python

PRINTS_NAN = """
import os, sys, threading, torch
print(torch.zeros(1) / 0, flush=True)  # culprit
"""


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("raise KeyError('mine')", 1, "crashed with KeyError"),
        ("sys.exit(3)", 3, "exited with status 3"),
        ("os._exit(4)", 4, "exited with status 4"),
        ("signal.raise_signal(2)", -signal.SIGINT, "was interrupted"),
        ("signal.raise_signal(15)", -signal.SIGTERM, "was killed by SIGTERM"),
    ],
)
def test_a_bad_ending_is_named(run, ending, status, words):
    outcome = run(f"import os, signal, sys\n{ending}")
    assert (outcome.status, outcome.report["ending"]) == (status, f"the program {words}")
    assert outcome.stderr.splitlines()[-1].startswith(
        f"torchsan: the program {words}, and torchsan found no cause for that; checked"
    )


def test_a_command_that_is_killed_is_named(tmp_path):
    outcome = cli(tmp_path, "run", "sh", "-c", "kill -9 $$")
    assert (outcome.status, "killed by SIGKILL" in outcome.stderr) == (137, True)


def test_a_crash_after_a_finding_points_to_it(run):
    last = run(PRINTS_NAN + "raise KeyError").stderr.splitlines()[-1]
    assert "1 error; the program crashed with KeyError, which the findings may explain" in last


@pytest.mark.parametrize(
    "source",
    [
        PRINTS_NAN + "os._exit(0)",
        "import os, torch\ntry:\n torch.ones(1)[torch.tensor([1])]  # culprit\n"
        "finally:\n os._exit(0)",
        "import os, torch\nif not os.fork():\n print(torch.zeros(1) / 0)  # culprit\n os._exit(0)\n"
        "os.wait()",
    ],
)
def test_os_exit_loses_no_error(run, source):
    outcome = run(source)
    assert (outcome.status, mark(outcome.findings[0]["location"])) == (66, "culprit")
    assert outcome.stderr.count("error[") == 1


def test_os_exit_in_a_thread_writes_the_report_and_flushes_nothing(run):
    outcome = run(
        "import os, threading, time\nprint('lost')\n"
        "threading.Thread(target=os._exit, args=(5,)).start()\ntime.sleep(60)",
        env={"PYTHONUNBUFFERED": ""},
    )
    assert (outcome.status, outcome.stdout, outcome.findings) == (5, "", [])


def test_a_guard_shows_its_error_before_os_exit(tmp_path):
    source = "import os, torch, torchsan\nwith torchsan.guard():\n"
    source += " print(torch.zeros(1) / 0)\n os._exit(0)"
    (tmp_path / "program.py").write_text(source)
    assert "error[division-by-zero]" in python(tmp_path, "program.py").stderr


LATE_CHILD = """
import multiprocessing, os, tempfile, time, torch, torchsan
tempfile.tempdir = os.path.abspath("temp")

def work(go):
    go()
    torch.ones(1, dtype=torch.uint8).neg().float()

def orphaned(parent=os.getpid()):
    while os.getppid() == parent:
        time.sleep(0.01)

event = multiprocessing.Event()
with torchsan.guard():
    multiprocessing.Process(target=work, args=(event.wait,)).start()
    if os.fork() == 0:
        work(orphaned)
        os._exit(0)
event.set()
"""


def test_children_that_outlive_the_session_leave_no_folder(tmp_path):
    (tmp_path / "temp").mkdir()
    (tmp_path / "program.py").write_text(LATE_CHILD)
    done = python(tmp_path, "program.py")
    assert (done.returncode, os.listdir(tmp_path / "temp")) == (0, [])
