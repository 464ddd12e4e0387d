"""One real kernel serves all of these tests, which also shows that it lives on."""

import re
import textwrap
from dataclasses import dataclass

import pytest
from jupyter_client.manager import KernelManager

from torchsan.cli.run import run
from torchsan.integrations.ipython import _OPTIONS

NAN_LOSS = "w = torch.zeros(1, requires_grad=True)\n(w / w).sum().backward()\n"
NAN_LOSS += "torch.optim.SGD([w]).step()\n"


@dataclass
class Cell:
    status: str = ""
    number: int = 0
    error: str = ""
    stderr: str = ""
    result: str = ""


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def execute(source):
        cell = Cell()

        def collect(message):
            content = message["content"]
            cell.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content.get("traceback", ())))
            cell.stderr += content["text"] if content.get("name") == "stderr" else ""
            cell.result += content.get("data", {}).get("text/plain", "")

        source = textwrap.dedent(source).lstrip("\n")
        reply = client.execute_interactive(
            source, output_hook=collect, timeout=120, stop_on_error=False
        )["content"]
        cell.status, cell.number = reply["status"], reply["execution_count"]
        return cell

    assert execute("%load_ext torchsan\nimport torch").status == "ok"
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_finding_stands_in_its_cell_with_an_origin_in_an_earlier_one(execute):
    earlier = execute("ids = torch.tensor([1, 7])")
    for _ in range(2):
        cell = execute("table = torch.nn.Embedding(5, 2)\ntable(ids)")
        assert cell.status == "error"
        assert cell.error.startswith("error[index-out-of-range]: index 7")
        assert f"--> Cell In[{cell.number}]:2" in cell.error
        assert "2 | table(ids)" in cell.error
        assert f"7 was made at Cell In[{earlier.number}]:1" in cell.error
        assert cell.stderr == ""


def test_a_size_has_its_origin_in_the_cell_that_built_the_layer(execute):
    earlier = execute("head = torch.nn.Linear(5, 2)")
    assert f"5 was set at Cell In[{earlier.number}]:1" in execute("head(torch.ones(3))").error


def test_a_healthy_cell_gives_its_result_and_nothing_else(execute):
    cell = execute("torch.ones(2).sum()")
    assert (cell.status, cell.result, cell.stderr) == ("ok", "tensor(2.)", "")


def test_a_nan_that_is_only_shown_is_reported_under_its_cell(execute):
    cell = execute("torch.tensor([-1.0]).sqrt()")
    assert cell.result == "tensor([nan])"
    assert "1 | torch.tensor([-1.0]).sqrt()" in cell.stderr


def test_the_magic_sets_options_for_one_cell(execute):
    lenient = execute(f"%%torchsan --keep-going\n{NAN_LOSS}'reached'")
    assert (lenient.status, lenient.result) == ("ok", "'reached'")
    assert "3 | (w / w).sum().backward()" in lenient.stderr
    assert execute(NAN_LOSS).status == "error"
    assert "3 | (w / w)" in execute(f"%%torchsan\n{NAN_LOSS}").error


def test_strict_fails_a_cell_that_has_a_warning(execute):
    source = "(torch.eye(2).long() @ torch.eye(2).long()).sum()"
    assert execute(f"%%torchsan --target cuda\n{source}").status == "ok"
    cell = execute(f"%%torchsan --target cuda --strict\n{source}")
    assert (cell.status, cell.result) == ("error", "tensor(2)")
    assert cell.error.startswith("warning[missing-on-target]")


def test_the_magic_takes_every_option_of_run_that_a_cell_can_use():
    of_run, of_cell = ({each.name for each in command.params} for command in (run, _OPTIONS))
    assert of_run - of_cell == {"report", "pdb", "is_module", "program", "args"}


@pytest.mark.parametrize("options", ["--level fast", "--fast", "--ignore fast"])
def test_a_wrong_option_is_named_and_the_cell_does_not_run(execute, options):
    cell = execute(f"%%torchsan {options}\n'reached'")
    assert (cell.status, cell.result) == ("error", "")
    assert "fast" in cell.stderr


def test_a_cell_inside_another_magic_is_checked_once(execute):
    cell = execute(f"%%capture --no-stderr\n{NAN_LOSS}")
    assert (cell.error + cell.stderr).count("error[") == 1


def test_unloading_switches_it_off(execute):
    execute("%unload_ext torchsan")
    plain = execute(NAN_LOSS)
    execute("%load_ext torchsan")
    assert (plain.status, plain.stderr) == ("ok", "")
    assert execute(NAN_LOSS).status == "error"


def test_a_write_in_an_earlier_cell_than_the_backward_pass(execute):
    execute("saved = torch.ones(2, requires_grad=True).exp()\nsaved += 1")
    error = execute("saved.sum().backward()").error
    assert "saved-tensor-overwritten" in error
    assert "| saved += 1" in error


def test_a_leak_in_a_cell(execute):
    cell = execute("""
        layer, scores = torch.nn.Linear(1, 1024), []
        for _ in range(40):
            scores.append(layer(torch.ones(256, 1)).relu().sum())
        del scores
    """)
    assert "graph-kept" in cell.stderr
    assert "`scores` keeps" in " ".join(cell.stderr.split())
