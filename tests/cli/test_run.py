"""`torchsan run`, in a process of its own, as users run it."""

import os
import pty
import signal
import subprocess
import sys

import pytest
from support import both_levels, cli, mark

BAD_ID = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(5, 4)

    def forward(self, ids):
        return 2 * self.tokens(ids)


ids = torch.arange(3) + 3
print("before")
Model()(ids)
"""

RENDERED_ID = """\
error[index-out-of-range]: index 5 is out of range for an embedding with 5 rows (valid: 0 to 4)
  --> program.py:11:20
   |
11 |         return 2 * self.tokens(ids)
   |                    ^^^^^^^^^^^^^^^^ 1 of 3 indices is out of range, at [2]
   |
   = module: tokens (Embedding)
   = origin: 5 was made at program.py:14
             ids = torch.arange(3) + 3
"""

BAD_LOSS = """
import torch

weight = torch.tensor([1.0, 0.0], requires_grad=True)
share = weight / weight
loss = share.sum()
loss.backward()
"""

RENDERED_LOSS = """\
error[division-by-zero]: 0 divided by 0 is nan
 --> program.py:4:9
  |
4 | share = weight / weight
  |         ^^^^^^^^^^^^^^^ 1 of 2 values is nan, at [1]
  |
  = operands: dividend = 0 (float32 [2])
              divisor = 0 (float32 [2])
  = path: nan after `sum` at program.py:5
  = damage: nan reaches the loss, at program.py:6
            loss.backward()
  = help: find out why the divisor is 0 (an empty mask, a constant feature, a zero vector); if that
          can rightly happen, divide by `d.masked_fill(d == 0, 1)`, which gives 0 there

torchsan: 1 error; checked 12 ops at level full
"""


def test_an_index_finding_comes_first_with_no_traceback(run):
    outcome = run(BAD_ID, fresh=True)
    assert (outcome.status, outcome.stdout) == (66, "before\n")
    assert outcome.stderr.startswith(RENDERED_ID)
    assert "program.py:16 in <module>, through 2 library frames" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    (finding,) = outcome.findings
    assert outcome.report["schema"] == 1
    assert [frame["line"] for frame in finding["stack"] if not frame["library"]] == [16, 11]
    assert (finding["op"], finding["step"], finding["rank"]) == ("aten.embedding.default", 0, None)


def test_a_nan_finding_whole(run):
    outcome = run(BAD_LOSS)
    assert outcome.stderr == RENDERED_LOSS
    assert outcome.findings[0]["details"]["value"] == "nan"


def test_a_clean_run_ends_with_one_line(run):
    outcome = run("import torch\nprint(torch.ones(2).sum().item())", fresh=True)
    assert (outcome.status, outcome.stdout, outcome.findings) == (0, "2.0\n", [])
    assert outcome.stderr == "torchsan: no findings; checked 3 ops at level full\n"


INTROSPECTION = """
import atexit, pickle, sys, threading, time

class Point: pass

print(sys.argv, __name__, __file__, sys.path[0], __spec__ and __spec__.name, input())
print(type(pickle.loads(pickle.dumps(Point()))), "torch" in sys.modules, sorted(globals()))
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (time.sleep(0.1), print("late thread"))).start()
log = open("log.txt", "w")
log.write("never closed")
"""


@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"]])
def test_the_program_runs_as_under_python(tmp_path, form):
    (tmp_path / "program.py").write_text(INTROSPECTION)
    arguments = [*form, "--level", "x", "-m", "--help"]
    plain = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, input="typed", capture_output=True, text=True
    )
    outcome = cli(tmp_path, "run", *arguments, stdin="typed")
    assert (outcome.status, outcome.stdout) == (0, plain.stdout)
    assert (tmp_path / "log.txt").read_text() == "never closed"


@pytest.mark.parametrize(
    "ending",
    [
        "raise KeyError('mine')",
        "sys.exit(3)",
        "sys.exit('words')",
        "signal.raise_signal(2)",
        "signal.raise_signal(15)",
    ],
)
def test_the_programs_own_ending_passes_through_and_the_report_is_written(run, tmp_path, ending):
    outcome = run(f"import os, signal, sys\nos.chdir('..')\n{ending}")
    plain = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert outcome.status == plain.returncode
    assert [
        line for line in outcome.stderr.splitlines() if not line.startswith("torchsan:")
    ] == plain.stderr.splitlines()
    assert outcome.findings == []


def test_pytorchs_own_error_has_no_frame_of_torchsans(run):
    outcome = run("import torch\ntorch.randint(5, 2, (3,))")
    assert outcome.status == 1
    assert [line.strip()[:4] for line in outcome.stderr.splitlines()].count("File") == 1


def test_keep_going_reports_both_faults_and_finishes(run):
    outcome = run(BAD_LOSS + "(weight - 2).sqrt().sum().backward()\nprint('done')", "--keep-going")
    assert (outcome.status, outcome.stdout) == (66, "done\n")
    assert [finding["code"] for finding in outcome.findings] == [
        "division-by-zero",
        "outside-domain",
    ]


def test_strict_fails_a_run_that_has_a_warning(run):
    source = "import torch\ntorch.eye(2).long() @ torch.eye(2).long()\nprint('the end')"
    strict = run(source, "--target", "cuda", "--strict")
    assert (strict.status, strict.stdout) == (66, "the end\n")
    assert [finding["severity"] for finding in strict.findings] == ["warning"]
    assert run(source, "--target", "cuda").status == 0
    assert run(source, "--target", "cuda", "--strict", "--ignore", "kernel").status == 0


def test_pdb_opens_in_the_users_frame(run):
    outcome = run(BAD_ID, "--pdb", stdin="p ids.tolist(), type(self).__name__\nq\n")
    assert "([3, 4, 5], 'Model')" in outcome.stdout
    assert outcome.status == 66


NAN_IN_A_FUNCTION = """
import torch

def shares(counts):
    total = counts.sum(1, keepdim=True)
    counts = counts / total
    total = None
    return counts

weight = torch.ones(2, requires_grad=True)
loss = (shares(torch.tensor([[1.0, 3.0], [0.0, 0.0]])) * weight).sum()
"""


@pytest.mark.parametrize(
    "ending", ["print(loss.item())", "loss.backward()\ntorch.optim.SGD([weight]).step()"]
)
def test_pdb_opens_where_the_nan_was_produced_with_the_values_of_then(run, ending):
    typed = "p total.tolist(), _operands['self'].tolist()\nup\np weight.shape\nq\n"
    outcome = run(NAN_IN_A_FUNCTION + ending, "--pdb", stdin=typed)
    assert "program.py(5)shares()\n-> counts = counts / total" in outcome.stdout
    assert "([[4.0], [0.0]], [[1.0, 3.0], [0.0, 0.0]])" in outcome.stdout
    assert (outcome.status, "torch.Size([2])" in outcome.stdout) == (66, True)


def test_settings_come_from_pyproject_and_flags_win(run, tmp_path):
    settings = '\ufeff[tool.torchsan]\r\nlevel = "watch"\r\nignore = ["division-by-zero"]\r\n'
    (tmp_path / "pyproject.toml").write_bytes(settings.encode())
    assert run("").report["level"] == "watch"
    outcome = run(BAD_LOSS, "--level", "full")
    assert (outcome.status, outcome.report["level"]) == (0, "full")


def test_preparing_the_data_does_not_use_up_the_opening(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.torchsan]\nopening-ops = 100")
    outcome = run(
        """
        import torch
        samples = [torch.ones(2) for _ in range(200)]
        model = torch.nn.Linear(2, 2)
        model.register_forward_hook(lambda *_: print(torch._C._len_torch_dispatch_stack()))
        with torch.no_grad():
            for sample in samples:
                model(sample)
        """,
        "--level=watch",
    )
    modes = outcome.stdout.split()
    assert (modes[0], modes[-1]) == ("1", "0")


def test_watch_checks_the_opening_of_a_program_in_full_and_then_lets_go(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.torchsan]\nopening-ops = 100")
    outcome = run(
        """
        import torch
        ids = torch.arange(9)  # origin
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        model.register_forward_hook(lambda *_: print(torch._C._len_torch_dispatch_stack()))
        model(torch.ones(2))
        torch.ones(3)[ids]
        """,
        "--level=watch",
    )
    assert (outcome.stdout, mark(outcome.findings[0]["origin"])) == ("0\n", "origin")


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["missing.py"], "", "missing.py"),
        (["-m", "missing"], "", "no module named missing"),
        (["broken.py"], "", "line 1"),
        (["--levle", "full", "fine.py"], "", "--levle"),
        (["--ignore", "overflw", "fine.py"], "", "did you mean `overflow`"),
        (["--report", "nowhere/r.json", "fine.py"], "", "nowhere does not exist"),
        (["--report", "pipe.json", "fine.py"], "", "not an ordinary file"),
        (["--report", "r.txt", "fine.py"], "", "must end in .json"),
        (["--full-from", "3", "fine.py"], "", "needs --level watch"),
        (["--repro", "fine.py", "fine.py"], "", "is a file"),
        (["fine.py"], "[tool.torchsan]\nlevel = 3", "`level` must be"),
        (["fine.py"], "[tool.torchsan]\nlevle = 'full'", "`levle` is not a setting"),
        (["fine.py"], "[tool.torchsan", "cannot read"),
    ],
)
def test_bad_input_is_refused_before_the_run(tmp_path, arguments, settings, words):
    (tmp_path / "fine.py").write_text("print('ran')")
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "pyproject.toml").write_text(settings)
    outcome = cli(tmp_path, "run", *arguments)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert words in outcome.stderr
    assert "Traceback" not in outcome.stderr


@both_levels
def test_rescue_says_when_it_will_save_nothing(tmp_path, level):
    (tmp_path / "fine.py").touch()
    outcome = cli(tmp_path, "run", "--level", level, "--rescue", "saved", "fine.py")
    assert (outcome.status, "saves nothing" in outcome.stderr) == (0, level == "full")


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_only(tmp_path, env, coloured):
    (tmp_path / "program.py").touch()
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    subprocess.run(
        [sys.executable, "-m", "torchsan", "run", "program.py"],
        cwd=tmp_path,
        stderr=terminal,
        env=environment,
    )
    assert (b"\x1b[" in os.read(reader, 1000)) == coloured


@pytest.mark.parametrize(("on_limit", "status"), [("SIG_IGN", 2), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_full_disk_or_a_kill_during_the_write_leaves_the_old_report(
    run, tmp_path, on_limit, status
):
    (tmp_path / "report.json").write_text('{"findings": "old"}')
    outcome = run(
        f"""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.{on_limit})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
        """,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (outcome.status, outcome.findings) == (status, "old")
    assert ("cannot write the report" in outcome.stderr) == (status == 2)


def test_sigterm_ends_a_program_that_is_stuck_in_native_code(run):
    outcome = run(
        """
        import os, threading, torch.distributed
        torch.ones(1, dtype=torch.uint8).neg().float()
        torch.optim.SGD([torch.ones(1)]).step()
        threading.Timer(0.3, os.kill, (os.getpid(), 15)).start()
        torch.distributed.FileStore("store").wait(["never"])
        """
    )
    assert outcome.status == 128 + signal.SIGTERM
    assert [finding["code"] for finding in outcome.findings] == ["integer-wraparound"]


def test_sigterm_to_a_forked_child_leaves_its_parent_alone(run):
    outcome = run(
        """
        import os, signal, time
        if os.fork() == 0:
            signal.raise_signal(signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        time.sleep(1.5)
        """
    )
    assert (outcome.status, outcome.stdout) == (0, "-15\n")


def test_a_forked_child_hands_in_its_finding_even_if_it_is_killed(run):
    outcome = run(
        """
        import os, signal, torch
        if os.fork() == 0:
            try:
                torch.ones(3)[torch.tensor([7])]  # culprit
            finally:
                signal.raise_signal(signal.SIGKILL)
        os.wait()
        """
    )
    assert (outcome.status, mark(outcome.findings[0]["location"])) == (66, "culprit")
    assert outcome.stderr.count("error[") == 1


@pytest.mark.parametrize("ending", ["model(-x).item()", "model(x, 9)"])
def test_watch_runs_a_module_again_as_the_program_ends(run, tmp_path, ending):
    (tmp_path / "pyproject.toml").write_text("[tool.torchsan]\nopening-ops = 0")
    outcome = run(
        f"""
        import torch

        class Model(torch.nn.Module):
            def forward(self, x, shift=0):
                return x.sqrt()[torch.arange(1) + shift]  # culprit

        model, x = Model(), torch.ones(2)
        {ending}
        """,
        "--level=watch",
        fresh=True,  # The order of torch's exit handlers and torchsan's depends on the imports.
    )
    (finding,) = outcome.findings
    assert mark(finding["location"]) == "culprit"
    assert ("= origin:" in outcome.stderr) == (finding["family"] == "index")
