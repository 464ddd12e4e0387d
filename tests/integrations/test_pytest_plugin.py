import re
import subprocess
import sys

import pytest

SUITE = """
import unittest
import pytest
import torch
from torch import nn

@pytest.fixture
def ids():
    return torch.tensor([1, 7])  # origin

def lookup(ids):
    return nn.Embedding(5, 2)(ids)  # culprit

def nan_loss():
    weight = torch.zeros(1, requires_grad=True)
    (weight / weight).sum().backward()

def is_checked():
    return "torchsan" in torch.save.__code__.co_filename.rpartition("site-packages")[2]

@pytest.mark.parametrize("n", range(3))
def test_bad_index(ids, n):
    lookup(ids)

def test_healthy():
    lookup(torch.tensor([4]))

def test_nan():
    nan_loss()

def test_nan_that_is_only_read():
    torch.tensor([-1.0]).sqrt().tolist()

def test_expected_error(ids):
    with pytest.raises(IndexError):
        lookup(ids)

@pytest.mark.torchsan(False)
def test_opted_out():
    assert not is_checked()
    nan_loss()

@pytest.mark.torchsan
def test_opted_in():
    nan_loss()

@pytest.mark.torchsan(keep_going=True)
def test_keeps_going():
    nan_loss()

@pytest.mark.torchsan(ignore="no-such-code")
def test_bad_marker():
    pass

class Legacy(unittest.TestCase):
    def test_method(self):
        torch.zeros(1, requires_grad=True).log().sum().backward()

def test_fixture(torchsan_run):
    with pytest.raises(IndexError):
        lookup(torch.tensor([5]))
    assert [finding.details["value"] for finding in torchsan_run.findings] == [5]
"""
ALWAYS_FAIL = {"test_bad_index", "test_opted_in", "test_keeps_going", "test_bad_marker"}


def run_pytest(folder, source, *options):
    (folder / "test_suite.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "-p", "no:hypothesispytest", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def failed(done):
    return set(re.findall(r"^(?:FAILED|ERROR) test_suite.py::(\w+)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_finding_fails_its_own_test_and_is_summed_up_once(tmp_path, workers):
    done = run_pytest(tmp_path, SUITE, "-n", workers, "--torchsan", "test_suite.py")
    assert failed(done) == ALWAYS_FAIL | {"Legacy", "test_nan", "test_nan_that_is_only_read"}
    summary = done.stdout.partition("= torchsan =")[2].partition("short test summary")[0]
    assert summary.count("error[index-out-of-range]") == 1
    assert "test_bad_index[0] and 2 more" in summary
    assert "Legacy::test_method" in summary
    assert "core/monitor.py" not in done.stdout
    assert "# culprit" in summary
    assert "# origin" in summary
    assert "no-such-code" in done.stdout


def test_without_the_flag_only_tests_that_ask_are_checked(tmp_path):
    done = run_pytest(tmp_path, SUITE)
    assert failed(done) == ALWAYS_FAIL
    assert "index-out-of-range" not in done.stdout


def test_the_flag_takes_a_level(tmp_path):
    source = """
from torchsan.core.session import current
def test_level():
    assert current().settings.level == "watch"
"""
    assert run_pytest(tmp_path, source, "--torchsan=watch").returncode == 0
    wrong = run_pytest(tmp_path, source, "--torchsan=fast")
    assert wrong.returncode == pytest.ExitCode.USAGE_ERROR
    assert "'fast'" in wrong.stderr


@pytest.mark.slow
def test_strict_fails_the_tests_that_have_a_warning(tmp_path):
    source = """
import pytest, torch
@pytest.mark.torchsan(target="cuda")
def test_warned():
    torch.eye(2).long() @ torch.eye(2).long()
@pytest.mark.torchsan(target="cuda", keep_going=True)
def test_keeps_going():
    test_warned()
@pytest.mark.torchsan(target="cuda", strict=False)
def test_lenient():
    test_warned()
"""
    done = run_pytest(tmp_path, source, "--torchsan-strict")
    assert failed(done) == {"test_warned", "test_keeps_going"}


def test_it_loads_nothing_when_off(tmp_path):
    source = """
import sys
def test_modules():
    loaded = {name for name in sys.modules if name.startswith("torch")}
    assert loaded == {"torchsan", "torchsan.integrations", "torchsan.integrations.pytest_plugin"}
"""
    done = run_pytest(tmp_path, source)
    assert done.returncode == 0, done.stdout
    assert "torchsan" not in done.stdout
