"""A slice of each sweep in scripts/, and proof that the sweeps can fail."""

import math
import random
import subprocess
import sys

import pytest
import sweep_architectures
import sweep_autograd_faults
import sweep_planted_faults
import sweep_planted_mismatches as mismatches
import sweep_probe
import sweep_pytorch_samples as samples
import torch
from support import ROOT, sampled
from sweeping import same_bits

from torchsan.checks.index.ranges import InRange
from torchsan.core import sites
from torchsan.core.fault import Fault
from torchsan.intercept import mode

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.pristine]

DRAWN = random.Random(0).sample(sorted(samples.SUBJECTS), 30)
CHECKED = ["gather", "index_put", "multinomial", "nn.functional.nll_loss", "nn.Embedding"]
REROUTED = ["fft.hfftn", "linalg.pinv", "nn.functional.bilinear", "tensordot", "prod"]
DETOURS = ["cumprod", "linalg.cond", "linalg.eigvalsh", "nn.MaxPool1d"]


@pytest.mark.parametrize("name", sampled(sorted({*DRAWN, *CHECKED, *REROUTED, *DETOURS}), 6))
def test_pytorchs_samples_are_unharmed(name):
    assert samples.sweep(samples.SUBJECTS[name], most=3).failures == []


@pytest.mark.parametrize(
    "name", sampled(["llama", "t5", "resnet"], 1) + sampled(["GATConv", "PNAConv"], 1)
)
def test_an_architecture_is_unharmed(name):
    assert sweep_architectures.sweep(name).failures == []


@pytest.mark.parametrize("name", sampled(["gpt2", "llama", "bloom", "t5", "resnet"], 1))
def test_the_probe_is_silent_until_a_causal_mask_is_taken_away(name):
    assert sweep_probe.sweep(name).failures == []


@pytest.mark.parametrize("name", ["gpt2", "GATConv"])
def test_planted_faults_are_blamed_on_their_op_and_line(name):
    result = sweep_planted_faults.sweep(name, range(10))
    assert result.failures == []
    assert result.counts[sweep_planted_faults.RIGHT] >= 8


@pytest.mark.slow
def test_what_needs_a_missing_private_name_is_off_and_the_rest_works():
    names = [
        "_ForceDispatchKeyGuard",
        "_call_impl",
        "_destroy",
        "_dispatch_keys",
        "_num_yielded",
        "_raw_saved_",
    ]
    command = [sys.executable, ROOT / "scripts" / "sweep_private_apis.py", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "finds 0 of 9" in done.stdout and "finds 9 of 9" in done.stdout


def test_bits_are_compared():
    assert same_bits([torch.tensor(math.nan), 1], [torch.tensor(math.nan), 1])
    assert not same_bits(torch.tensor(0.0), torch.tensor(-0.0))
    assert not same_bits(torch.zeros(2), torch.zeros(1, 2))
    assert not same_bits(torch.zeros(2), [torch.zeros(2), None])


def failures_of(name):
    return "\n".join(samples.sweep(samples.SUBJECTS[name], most=1).failures)


def test_the_sweep_notices_a_random_number_that_a_check_draws(monkeypatch):
    monkeypatch.setattr(mode, "is_plain", lambda tensor: torch.rand(()) > 1)
    assert "at full, float32 sample 0: differs" in failures_of("exp")


def test_the_sweep_notices_a_bug_in_a_check(monkeypatch):
    monkeypatch.setattr(mode, "is_plain", None)
    assert "a bug in torchsan" in failures_of("exp")


def test_the_sweep_notices_a_false_alarm(monkeypatch):
    monkeypatch.setattr(InRange, "holds", lambda rule: False)
    monkeypatch.setattr(InRange, "fault", lambda rule: Fault("index-out-of-range", "wolf", ""))
    assert "false alarm index-out-of-range: wolf" in failures_of("gather")


def test_the_sweep_notices_a_wrong_line(monkeypatch):
    monkeypatch.setattr(sites.Sites, "in_backward", lambda sites: (sites.live(), None))
    assert sweep_planted_faults.sweep("GATConv", [2]).counts[sweep_planted_faults.WRONG] == 1


@pytest.mark.parametrize("name", sampled(["bert", "llama", "vit"], 1))
def test_planted_mismatches_are_traced_to_their_line(name):
    result = mismatches.sweep(name, faults=4)
    assert result.failures == []
    assert result.counts[mismatches.TRACED] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_planted_writes_and_cuts_are_blamed_on_their_line(name):
    result = sweep_autograd_faults.sweep(name, range(8), ("full", "watch"))
    assert result.failures == []
    assert result.counts[sweep_autograd_faults.RIGHT] >= 12
