"""Take each private torch name that torchsan uses away from it in turn, and see what still works.

A healthy program must give its plain results with no finding. A fault that is no longer found
must be owned up to: the closing line has to name a feature that is off. The exit status is 1
after any failure.
"""

import contextlib
import importlib.util
import io
import multiprocessing
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, and each fork would have to.
from sweeping import LEVELS, Result, attempt, parser_for, run, same_bits, seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsan

PACKAGE = Path(importlib.util.find_spec("torchsan").origin).parent
PRIVATE = re.compile(r'(?:(?<=[."])|(?<=import ))_(?!C\b|compat\b)[A-Za-z]\w*')
NAMES = sorted(
    {name for file in PACKAGE.glob("_compat/*.py") for name in PRIVATE.findall(file.read_text())}
)


def training(corrupt=lambda loss: loss):
    seed()
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for ids, labels in DataLoader(TensorDataset(torch.arange(18) % 5, torch.arange(18) % 2), 3):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            scores = model(ids)
        scores[:, :1].mul_(2)
        corrupt(nn.functional.cross_entropy(scores, labels)).backward()
        optimizer.step()
    return model


def healthy():
    model = training().eval()
    with torch.inference_mode(), torch.autocast("cpu"):
        scores = model(torch.arange(3)).masked_fill(torch.tensor([True, False]), -torch.inf)
        chances = scores.softmax(-1).tolist()
    sparse = torch.sparse_coo_tensor([[0, 1]], [1.0, 2.0], (2,), check_invariants=False)
    return model.state_dict(), chances, sparse * 2, torch.vmap(torch.sin)(torch.ones(2))


def overwrite_saved(loss):
    saved = loss.exp()
    return saved.add_(1)


def never_zeroed():
    seed()
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()


def graphs_kept():
    model, losses = nn.Sequential(nn.Linear(4, 256), nn.Tanh()), []
    for _ in range(200):
        losses.append(model(torch.ones(256, 4)).mean())


FAULTS = {
    "index": lambda: torch.zeros(3)[torch.tensor([7])],
    "nonfinite": lambda: training(lambda loss: (loss * 0).sqrt()),
    "precision": lambda: torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9),
    "kernel": lambda: torch.linalg.inv(torch.eye(2).half()),
    "graph": lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
    "shape": lambda: nn.Linear(4, 2)(torch.ones(3, 5)),
    "autograd": lambda: training(overwrite_saved),
    "training": never_zeroed,
    "memory": graphs_kept,
}


def checked(program, level):
    """What `program()` gives or raises under a guard, the findings, and what torchsan prints."""
    guard = torchsan.guard(level)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        outcome = attempt(guard(program))
    return outcome, guard.findings, " ".join(shown.getvalue().split())


def without(name):
    """Runs in a fork that has not loaded the engine, on a copy in which `name` is misspelt."""
    result = Result()
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(PACKAGE, Path(folder, "torchsan"))
        for file in copy.glob("_compat/*.py"):
            file.write_text(re.sub(rf"\b{name}\b", f"{name}_gone", file.read_text()))
        torchsan.__path__[:] = [str(copy)]
        for level in LEVELS:
            outcome, findings, _ = checked(healthy, level)
            if findings or not same_bits(healthy(), outcome):
                result.failures.append(
                    f"at {level}, a healthy program: {findings or outcome!r:.200}"
                )
            found = 0
            for family, program in FAULTS.items():
                _, findings, said = checked(program, level)
                if any(finding.family == family for finding in findings):
                    found += 1
                elif "not checked:" not in said:
                    result.failures.append(f"at {level}, a {family} fault is missed in silence")
            result.counts[f"names without which {level} finds {found} of {len(FAULTS)} faults"] += 1
    return result


def sweep(name, options):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(without, (name,))


def main():
    parser = parser_for(__doc__, "private names such as _get_sequence_nr")
    return int(bool(run(parser, NAMES, sweep).failures))


if __name__ == "__main__":
    sys.exit(main())
