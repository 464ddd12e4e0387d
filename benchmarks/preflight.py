"""Time `torchsan.preflight` of distilgpt2 beside an evaluation pass, with two faults planted.

python benchmarks/preflight.py
"""

import argparse
import itertools
import sys
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import torchsan

TOKENS = 128


def make_samples(count, config):
    """Random texts, of which one is too long and one has a label that is no token."""
    ids = list(torch.randint(config.vocab_size, (count, TOKENS)))
    too_long, mislabelled = count * 3 // 5 + 3, count * 9 // 10 + 5
    ids[too_long] = torch.randint(config.vocab_size, (config.n_positions + 76,))
    samples = [(each, each.clone()) for each in ids]
    samples[mislabelled][1][40] = config.vocab_size
    return samples, {"index-out-of-range": [too_long], "label-out-of-range": [mislabelled]}


def collate(samples):
    ids, labels = zip(*samples, strict=True)
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def clocks():
    """Wall and CPU seconds. Only the second holds still on a busy machine."""
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


@torch.no_grad()
def seconds_to_evaluate(model, loader, part):
    """For the whole loader, from its first `part` batches after one to warm up."""
    batches = iter(loader)
    model(**next(batches))
    start = clocks()
    for batch in itertools.islice(batches, part):
        model(**batch).loss.item()
    return (clocks() - start) / part * len(loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--timed-batches", type=int, default=5, help="of the evaluation pass")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    samples, planted = make_samples(options.samples, model.config)
    loader = DataLoader(samples, batch_size=options.batch_size, collate_fn=collate)

    evaluation = seconds_to_evaluate(model, loader, options.timed_batches)
    start = clocks()
    findings = torchsan.preflight(model, loader)
    preflight = clocks() - start

    found = {
        finding.code: [n for place in finding.details["batches"] for n in place["samples"]]
        for finding in findings
    }
    print(f"{len(samples):,} samples of {TOKENS} tokens, {torch.get_num_threads()} CPU thread(s)")
    for clock, slow, fast in zip(("wall", "CPU"), evaluation, preflight, strict=True):
        print(f"{clock:4} evaluation {slow:6.0f} s, preflight {fast:5.1f} s: {slow / fast:.0f}x")
    print(f"planted {planted}\nfound   {found}")
    if found != planted or len(findings) != len(planted):
        sys.exit("preflight did not find exactly what was planted")


if __name__ == "__main__":
    main()
