"""`--repro` from end to end: which error gets the script, and what the finding says of it."""

import ast
import dataclasses
import gc
import weakref

import pytest
import torch
from support import error_of, python
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchsan
from torchsan.repro.offer import as_comment


def remark(finding):
    [text] = [each.text for each in finding.remarks if each.title == "repro"]
    return text


@pytest.mark.slow
def test_a_workers_error_gets_it_and_one_that_was_caught_does_not(run, tmp_path):
    outcome = run(
        """
        import torch
        import torch.nn.functional as F

        try:
            torch.ones(3)[torch.tensor([3])]
        except IndexError:
            pass

        def collate(labels):
            return F.one_hot(torch.tensor(labels), 7)

        list(torch.utils.data.DataLoader(range(8), batch_size=4, collate_fn=collate, num_workers=1))
        """,
        *("--repro", "out", "--report", "report.md"),
    )
    caught, error = outcome.findings
    assert "repro" not in caught["details"]
    script = tmp_path / "out" / "repro.py"
    assert error["details"]["repro"] == {
        "path": str(script),
        "source": script.read_text(),
        "files": [],
    }
    assert "out/repro.py shows this without torchsan" in outcome.stderr
    assert "1 value of `x` from your data" in outcome.stderr
    assert "F.one_hot(x, num_classes=7)" in (tmp_path / "report.md").read_text()
    plain = python(tmp_path, script)
    assert "Class values must be smaller than num_classes" in plain.stderr


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("autograd", lambda: torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()),
        ("memory", lambda: torch.zeros(1).expand(2**24, 2**24) + 1),
    ],
)
def test_a_family_without_scripts_is_named_as_the_reason(tmp_path, family, fault):
    with pytest.raises(RuntimeError), torchsan.guard(repro=tmp_path) as run:
        fault()
    assert remark(run.findings[0]).endswith(f"does not cover the family `{family}`")
    assert list(tmp_path.iterdir()) == []


def test_a_nan_from_a_worker_is_shown_at_its_source(tmp_path):
    def train():
        def collate(counts):
            return (torch.tensor(counts) - 2.0).sqrt()

        for batch in torch.utils.data.DataLoader(range(4), 4, collate_fn=collate, num_workers=1):
            nn.Linear(4, 1)(batch).sum().backward()

    finding = error_of(train, repro=tmp_path)
    assert "result = torch.sqrt(x)" in finding.details["repro"]["source"]


@pytest.mark.slow
def test_distilgpt2s_pad_token_fault_takes_a_dozen_lines(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    batch = tokenizer(["Rain.", "The ferry leaves at noon."], padding=True, return_tensors="pt")
    source = error_of(lambda: model(**batch), repro=tmp_path).details["repro"]["source"]
    assert "indices = torch.tensor([[50257]])" in source
    assert len(source.splitlines()) < 30
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 10_000


@pytest.mark.slow
def test_a_folder_that_cannot_be_made_costs_only_the_reproducer(tmp_path):
    (tmp_path / "file").write_text("mine")
    finding = error_of(lambda: torch.tensor([-1]).bincount(), repro=tmp_path / "file" / "out")
    assert finding.code == "negative-count"
    assert remark(finding).endswith("out cannot be written: Not a directory")


def test_an_op_of_the_users_own_cannot_stand_alone(tmp_path):
    library = torch.library.Library("reproducer_test", "DEF")
    library.define("root(Tensor x) -> Tensor")
    library.impl("root", torch.sqrt, "CPU")

    def train():
        (
            torch.ops.reproducer_test.root(-torch.ones(2)) * nn.Parameter(torch.ones(2))
        ).sum().backward()

    finding = error_of(train, repro=tmp_path)
    assert "`reproducer_test.root.default` is not one of PyTorch's own ops" in remark(finding)
    assert list(tmp_path.iterdir()) == []


def test_a_healthy_run_is_the_same_and_leaves_nothing(tmp_path):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(3):
            batch = torch.randn(5, 4)
            model(batch).square().mean().backward()
            optimizer.step()
        return model[0].weight.detach().clone(), weakref.ref(batch.untyped_storage())

    with torchsan.guard(repro=tmp_path / "out") as run:
        weight, storage = train()
    gc.collect()
    assert run.findings == []
    assert torch.equal(weight, train()[0])
    assert storage() is None
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text", ["a\nprint(1)", "a\rprint(1)", "coding: utf-7 +AAo-print(1)", "\0"]
)
def test_users_text_stays_a_comment(text):
    finding = error_of(lambda: torch.tensor([-1]).bincount())
    source = "# the checksum\n" + as_comment(dataclasses.replace(finding, message=text))
    assert ast.parse(source.encode()).body == []
