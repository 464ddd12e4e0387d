"""torch.compile stays on, and a fault inside a compiled region is found all the same."""

import pytest
import torch
from support import error_of, mark
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

import torchsan


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.head = nn.Sequential(nn.Linear(4, 1))

    def forward(self, ids):
        x = self.table(ids)  # index
        return self.head(x * (8.5 - ids).sqrt()[:, None]).sum()  # nan


def train(model, forward, ids):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(torch.tensor(ids), batch_size=2):
        optimizer.zero_grad()
        loss = forward(batch)
        loss.backward()
        optimizer.step()
        loss.item()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("level", ["watch", "full"])
@pytest.mark.parametrize("target", ["module", "function"])
@pytest.mark.parametrize("guard_first", [False, True])
def test_one_graph_is_compiled_once_inside_or_outside_a_guard(level, target, guard_first):
    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    forward = model if target == "module" else lambda ids: model(ids) * 2
    compiled = torch.compile(forward, backend=counter, fullgraph=True)
    for guarded in (guard_first, not guard_first, guard_first):
        if guarded:
            with torchsan.guard(level=level):
                train(model, compiled, [0, 1, 2, 3])
        else:
            train(model, compiled, [0, 1, 2, 3])
    assert counter.frame_count == 1


def test_graph_breaks_are_the_same_as_without_torchsan():
    def graphs(guard):
        torch.compiler.reset()
        model, counter = Model(), CompileCounterWithBackend("eager")
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend=counter)
        def step(ids):
            optimizer.zero_grad()
            loss = model(ids)
            loss.backward()
            optimizer.step()
            return loss.item()

        with guard:
            for _ in range(3):
                step(torch.tensor([1, 2]))
        return counter.frame_count, counter.op_count

    assert graphs(torchsan.guard(level="watch")) == graphs(torch.enable_grad())


def test_inductor_faults_are_found_by_running_again():
    model = Model()
    compiled = torch.compile(model, fullgraph=True)
    finding = error_of(lambda: train(model, compiled, [0, 1, 2, 3, 4, 9, 0, 1]), level="watch")
    assert (finding.code, mark(finding.location), finding.step) == ("outside-domain", "nan", 2)
    finding = error_of(lambda: train(model, compiled, [0, 1, 2, 12]), level="watch")
    assert (finding.details["value"], finding.module, mark(finding.location)) == (
        12,
        "table",
        "index",
    )


def test_a_nan_in_a_compiled_function_is_found_by_the_rerun():
    model = Model()
    compiled = torch.compile(lambda ids: model(ids) * 2, backend="aot_eager", fullgraph=True)
    finding = error_of(lambda: train(model, compiled, [0, 1, 2, 3, 4, 9, 0, 1]), level="watch")
    if torch.__version__ < "2.12":
        # Its wrapper does not show the result, so the line is found only if the fault comes again.
        assert (finding.step, finding.location) == (2, None)
        finding = error_of(lambda: train(model, compiled, [0, 1, 2, 3, 4, 9, 9, 1]), level="watch")
    assert mark(finding.location) == "nan"


def test_a_nan_in_a_whole_compiled_step_is_withheld_and_found():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.compile(backend="aot_eager")
    def step(ids):
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()

    def program():
        for ids in DataLoader(torch.tensor([0, 1, 2, 3, 4, 9, 0, 1]), batch_size=2):
            step(ids)

    assert mark(error_of(program, level="watch").location) == "nan"
    assert model.head[0].weight.abs().max() < 10
