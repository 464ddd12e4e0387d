"""`--shadow`, and pretrained models with and without it."""

import contextlib
import copy

import pytest
import torch
from support import findings_of, mark
from torch import nn

import torchsan


class Square(nn.Module):
    def forward(self, x):
        return x * x  # culprit


def test_the_first_op_that_strays_is_reported_with_the_worst_modules():
    model = nn.Sequential(nn.Tanh(), Square(), nn.Sigmoid())
    [finding] = findings_of(lambda: model(torch.full((4,), 1e-4).half()), shadow=True)
    assert (finding.code, finding.module) == ("shadow-mismatch", "1")
    assert mark(finding.location) == "culprit"
    assert finding.details["value"] == pytest.approx(1e-8, rel=0.01)
    worst, *others = finding.details["modules"]
    assert (worst["module"], worst["op"]) == ("1", "mul")
    assert others
    assert all(row["roundings"] < 1 for row in others)


def test_float32_is_compared_with_float64():
    hilbert = 1 / (torch.arange(8.0)[:, None] + torch.arange(8.0) + 1)
    [finding] = findings_of(lambda: torch.linalg.inv(hilbert), shadow=True)
    assert finding.details["dtype"] == "float32"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_is_unchanged(dtype):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 16)
        ).to(dtype)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 4, 8, dtype=dtype))[..., 0].square().mean().backward()
            optimizer.step()
        return [each.tolist() for each in (*model.state_dict().values(), torch.rand(1))]

    with torchsan.guard(shadow=True) as run:
        shadowed = train()
    assert shadowed == train()
    assert not run.findings


PRETRAINED = {
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "encoder.block.2.layer.1.DenseReluDense.wo"),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "transformer.h.2.mlp.c_proj"),
}


@pytest.fixture(scope="module", params=PRETRAINED)
def pretrained(request):
    """The model in float32, a padded batch, and the name of one feed-forward layer."""
    import transformers

    loader, layer = PRETRAINED[request.param]
    model = getattr(transformers, loader).from_pretrained(request.param).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(
        ["The river rose in the night.", "It rained."], padding=True, return_tensors="pt"
    )
    return model, {**batch, "labels": batch["input_ids"]}, layer


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.slow
def test_a_pretrained_model_in_bfloat16_gives_no_finding(pretrained, shadow):
    model, batch, _ = pretrained
    model = copy.deepcopy(model).bfloat16()
    with torch.no_grad():
        with torchsan.guard(shadow=shadow) as run:
            logits = model(**batch).logits
        assert torch.equal(logits, model(**batch).logits)
    assert not run.findings


@pytest.mark.slow
def test_the_layer_that_overflows_float16_is_named(pretrained):
    model, batch, layer = pretrained
    model = copy.deepcopy(model).half()
    weight = model.get_submodule(layer).weight
    with torch.no_grad():
        weight *= 30_000 / weight.abs().max()
        with contextlib.suppress(torchsan.SanitizerError), torchsan.guard() as run:
            model(**batch).loss.item()
    [finding] = run.findings
    assert (finding.code, finding.module) == ("dtype-overflow", layer)
    assert finding.severity != "note"
