"""Pretrained distilgpt2, with the two faults that its users meet most, and healthy."""

import copy

import pytest
import torch
from support import error_of, findings_of, mark
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = ["The ferry leaves at noon.", "Rain is coming.", "She kept the letter for years."]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME)


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def test_a_pad_token_without_a_resize(model, tokenizer):
    tokenizer.add_special_tokens({"pad_token": "<pad>"})

    def program():
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")  # origin
        model(**batch)  # culprit

    finding = error_of(program)
    assert finding.code == "index-out-of-range"
    assert (finding.details["value"], finding.details["bound"]) == (50257, 50257)
    assert finding.module == "transformer.wte"
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")
    assert "model.resize_token_embeddings(len(tokenizer))" in finding.hint


def test_a_text_longer_than_the_position_table(model):
    finding = error_of(lambda: model(torch.arange(1100)[None]))
    assert (finding.details["value"], finding.details["bound"]) == (1024, 1024)
    assert finding.module == "transformer.wpe"
    assert "position table, a sequence of 1100 is longer" in finding.hint
    assert "max_length=1024" in finding.hint


@pytest.mark.slow
def test_fine_tuning_and_sampling_are_silent_and_bit_exact(model, tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    prompt = tokenizer("The ferry", return_tensors="pt")
    results = []

    def program():
        torch.manual_seed(0)
        tuned = copy.deepcopy(model).train()
        # The token table is half of the weights, and of the time.
        tuned.transformer.wte.requires_grad_(False)
        optimizer = torch.optim.SGD(tuned.parameters(), lr=1e-3)
        losses = []
        for _ in range(20):
            loss = tuned(**batch, labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        text = tuned.eval().generate(
            **prompt, do_sample=True, top_p=0.9, max_new_tokens=8, pad_token_id=50256
        )
        results.append([torch.stack(losses), text, torch.get_rng_state(), *tuned.parameters()])

    program()
    assert findings_of(program) == []
    assert all(torch.equal(plain, guarded) for plain, guarded in zip(*results, strict=True))
    assert results[0][0][-1] < results[0][0][0]
