"""The two promises: programs written against a release keep working, and stored reports open.

Things may be added to these lists. Nothing may be removed from them or changed.
"""

import dataclasses
import inspect
import json

import pytest
from support import ROOT, cli

import torchsan
from torchsan import cli as commands
from torchsan.findings import Report, catalogue
from torchsan.settings import Settings

STORED = ROOT / "tests" / "stored" / "report-schema-1.json"

CODES = {
    "autograd": """
        autograd-refusal graph-freed loss-term-without-effect loss-without-graph
        saved-tensor-overwritten weights-cut-off
    """,
    "distributed": """
        collective-mismatch collective-timeout deadlock duplicate-batches long-wait rank-ended
        rank-failed repeated-shuffle replica-drift unused-parameters
    """,
    "graph": """
        batch-count-mismatch edge-crosses-graphs edge-id-overflow edge-out-of-range
        feature-count-mismatch isolated-nodes-dropped malformed-edges wrong-batch-shift
        stale-graph-cache zero-in-degree
    """,
    "index": """
        assertion-failed device-assert index-out-of-range invalid-distribution-parameter
        invalid-offsets invalid-sampling-weights label-out-of-range negative-count
        probability-out-of-range size-mismatch
    """,
    "kernel": """
        missing-kernel missing-on-target
    """,
    "memory": """
        graph-kept loader-worker-killed out-of-memory view-pins-storage
    """,
    "nonfinite": """
        divergence division-by-zero fully-masked-row impossible-target infinite-arithmetic
        infinite-gradient log-of-zero nan-gradient nan-loss nan-refused nonfinite-input
        nonfinite-result nonfinite-untraced nothing-to-average outside-domain overflow
        uninitialized-memory unrepeatable-fault
    """,
    "precision": """
        constant-overflow dtype-overflow integer-wraparound lossy-cast lost-update
        cancellation shadow-mismatch vanishing-eps vanishing-value
    """,
    "shape": """
        device-mismatch dtype-mismatch shape-mismatch silent-broadcast
    """,
    "training": """
        checkpoint-not-loaded diverging-loss evaluation-in-train-mode future-leak
        gradients-not-zeroed ineffective-mask misplaced-clipping parameter-remade repeated-data
        samples-mixed sentinel-as-index softmax-of-one-value training-in-eval-mode
        untrained-weights update-without-gradients wrong-loss-input zero-learning-rate
    """,
}


def test_names():
    names = ["Finding", "SanitizerError", "check_graph", "guard", "ignore", "preflight"]
    assert sorted(torchsan.__all__) == names
    assert all(callable(getattr(torchsan, name)) for name in names)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (
            "guard",
            "(level=None, fix=None, *, ignore=None, keep_going=None, shadow=None, "
            "target=None, repro=None, rescue=None, full_from=None, strict=None, probe=None)",
        ),
        ("ignore", "(*codes)"),
        ("preflight", "(model, loader)"),
        ("check_graph", "(graph)"),
    ],
)
def test_arguments(name, parameters):
    signature = inspect.signature(getattr(torchsan, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == parameters


def test_the_fields_of_a_finding():
    fields = "code family severity message hint phase op module location stack "
    fields += "origin step rank details label remarks count"
    assert [field.name for field in dataclasses.fields(torchsan.Finding)] == fields.split()


def test_pytest_flags(pytestconfig):
    for name in ("torchsan", "torchsan-strict", "torchsan-report"):
        assert pytestconfig.getoption(f"--{name}", "missing") != "missing"


def test_commands_and_flags():
    flags = {
        name: " ".join(flag for each in command.params for flag in each.opts if flag[0] == "-")
        for name, command in commands.torchsan.commands.items()
    }
    assert flags == {
        "run": "--level --report --fix --repro --target --shadow --keep-going --full-from "
        "--rescue --ignore --strict --probe --pdb -m",
        "explain": "--report",
        "codes": "",
    }


def test_settings():
    stored = {
        "level": "watch",
        "report": ["a.json"],
        "fix": True,
        "repro": "folder",
        "target": "cuda",
        "shadow": True,
        "keep-going": True,
        "full-from": 3,
        "ignore": ["overflow"],
        "pdb": True,
        "rescue": "folder",
        "opening-ops": 0,
        "hang-timeout": 30,
        "strict": True,
        "probe": True,
    }
    loaded = dataclasses.astuple(Settings().updated(stored))
    assert json.loads(json.dumps(loaded)) == list(stored.values())


def test_codes_and_their_families():
    pinned = {code: family for family, names in CODES.items() for code in names.split()}
    assert {name: entry.family for name, entry in catalogue.codes().items()} == pinned


def test_exit_statuses(run, tmp_path):
    assert run("import torch\ntorch.ones(1)[torch.tensor([1])]").status == 66
    assert run("raise SystemExit(7)").status == 7
    assert cli(tmp_path, "run").status == 2
    assert cli(tmp_path, "explain", "-", stdin="anything").status == 0
    assert cli(tmp_path, "explain", "missing.log").status == 2


def test_a_stored_report_opens_whole(tmp_path):
    outcome = cli(tmp_path, "explain", STORED, "--report", "report.json", "--report", "page.html")
    stored = json.loads(STORED.read_text())
    assert outcome.status == 0
    assert all(f"[{finding['code']}]" in outcome.stdout for finding in stored["findings"])
    assert outcome.report == stored
    assert stored["findings"][0]["code"] in (tmp_path / "page.html").read_text()


def test_keys_from_a_later_release_are_passed_over():
    stored = json.loads(STORED.read_text())
    stored["later"] = stored["findings"][0]["later"] = stored["findings"][0]["location"][
        "later"
    ] = 1
    assert Report.from_json(json.dumps(stored)) == Report.from_json(STORED.read_text())


def test_a_stored_report_of_the_other_families_opens_whole():
    text = STORED.with_name("report-schema-1-more-families.json").read_text()
    assert json.loads(Report.from_json(text).to_json()) == json.loads(text)
