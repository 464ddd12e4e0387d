"""Leaks, the growth that is none, and the census's own footprint."""

import sys
import weakref
from collections import deque

import pytest
import torch
from support import both_levels, findings_of, mark, sampled, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchsan.checks.memory import census
from torchsan.checks.memory.usage import Usage

TURNS = 33
MIB = 1 << 20


class Net(nn.Module):
    """Each call saves 1 MiB for its backward pass."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(1, 1024)

    def forward(self, x):
        return self.wide(x).relu()  # inside


def batch():
    return torch.ones(256, 1)


def found(program, level):
    return [each for each in findings_of(program, level=level) if each.family == "memory"]


def summed_metric():
    net, metrics = Net(), {"spread": 0}

    def loss():
        metrics["spread"] += net(batch()).mean()  # culprit
        return net.wide.bias.sum()

    trained(net.parameters(), loss, TURNS)


def evaluation_with_grad():
    net, scores = Net().eval(), []
    for _ in range(TURNS):
        score = net(batch()).sum()  # culprit
        scores.append({"score": score})


def hook_with_a_closure():
    def watched(net):
        norms = []
        net.wide.register_forward_hook(lambda *call: norms.append(call[2].norm()))  # culprit
        return net

    net = watched(Net())
    trained(net.parameters(), lambda: net(batch()).mean(), TURNS)


def updated_by_hand():
    weight, trace = torch.ones(1, 1024, requires_grad=True), 0
    for _ in range(TURNS):
        trace = trace + (batch() * weight).relu().mean()  # culprit
        trace.backward(retain_graph=True)


@both_levels
@pytest.mark.parametrize(
    ("program", "holder"),
    sampled(
        [
            (updated_by_hand, "trace"),
            (evaluation_with_grad, "scores[...]['score']"),
            (hook_with_a_closure, "norms[...]"),
            (summed_metric, "metrics['spread']"),
        ],
        1,
    ),
)
def test_a_kept_graph(program, holder, level):
    [finding] = found(program, level)
    assert (finding.code, mark(finding.location)) == ("graph-kept", "culprit")
    assert finding.details["holder"] == holder
    assert finding.details["bytes_per_step"] == pytest.approx(MIB, rel=0.1)


@both_levels
@pytest.mark.parametrize(
    "kept", [lambda row: row, lambda row: row.numpy()], ids=["tensor", "array"]
)
@pytest.mark.slow
def test_a_view_that_pins_its_storage(kept, level):
    @torch.no_grad()
    def program():
        net, rows = Net(), {}
        for number in range(TURNS):
            rows[number] = kept(net(batch())[0])

    [finding] = found(program, level)
    assert (finding.code, mark(finding.location)) == ("view-pins-storage", "inside")


def replay_buffer():
    net, replay = Net(), []

    def loss():
        replay.append((output := net(batch())).detach())
        return output.mean()

    trained(net.parameters(), loss, TURNS)


def episode():
    net = Net()
    trained(net.parameters(), lambda: sum([net(batch()).mean() for _ in range(TURNS)]), steps=2)


def episode_with_a_side_result():
    net, shown = Net(), []

    def turn():
        output = net(batch())
        shown.append(output.amax())
        return output.mean()

    trained(net.parameters(), lambda: sum([turn() for _ in range(TURNS)]))


def episode_beside_a_critic_that_learns_at_each_step():
    actor, critic = Net(), nn.Linear(1, 1)

    def turn():
        trained(critic.parameters(), lambda: critic(batch()).mean())
        return actor(batch()).mean()

    trained(actor.parameters(), lambda: sum([turn() for _ in range(2 * TURNS + 30)]))


def unrolled_inner_loop():
    weight = fast = torch.ones(1, 1024, requires_grad=True)
    for _ in range(TURNS):
        (slope,) = torch.autograd.grad((batch() * fast).tanh().mean(), fast, create_graph=True)
        fast = fast - slope
    torch.autograd.grad(fast.sum(), weight)


def rows_that_cover_their_tensor():
    net, rows = Net().requires_grad_(False), []
    for _ in range(TURNS):
        rows.extend(net(batch()).split(16))


def outputs_after_their_backward():
    net, outputs = Net(), deque()

    def loss():
        outputs.append(net(batch()))
        return outputs[-1].mean()

    trained(net.parameters(), loss, TURNS)


def large_inputs_between_updates():
    """`watch` keeps these until the update."""
    layer = nn.Linear(1024, 1)
    for _ in range(TURNS):
        layer(torch.ones(256 * 9, 1024)[:8]).sum().backward()


@both_levels
@pytest.mark.parametrize(
    "program",
    sampled(
        [
            replay_buffer,
            episode,
            episode_with_a_side_result,
            episode_beside_a_critic_that_learns_at_each_step,
            unrolled_inner_loop,
            rows_that_cover_their_tensor,
            outputs_after_their_backward,
            large_inputs_between_updates,
        ],
        2,
    ),
)
@pytest.mark.slow
def test_growth_that_is_no_leak(program, level):
    assert found(program, level) == []


@pytest.mark.filterwarnings("ignore")
def test_a_census_takes_every_kind_of_tensor():
    dense = torch.ones(2, 2, requires_grad=True)
    kinds = [  # noqa: F841
        (dense * 2).to_sparse(),
        (dense * 2).to_sparse_csr(),
        torch.nested.as_nested_tensor([dense * 2, dense[:1]]),
        torch.nested.as_nested_tensor([dense * 2, dense[:1]], layout=torch.jagged),
        torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
        torch.ones(2).to_mkldnn(),
        torch.ones(2, device="meta"),
        nn.LazyLinear(2),
        checkpoint(torch.exp, dense, use_reentrant=False),
    ]
    with torch._C.DisableTorchFunction():
        usage = Usage(census.holders([sys._getframe()]))
        [holder] = (each for each in usage.holders if each.name == "kinds[...]")
        assert (len(holder.tensors), usage.pinned(holder)) == (8, [])
        assert usage.graph(holder.tensors).numbers


def test_a_census_runs_no_code_of_the_programs_and_keeps_nothing_alive():
    class Touchy:
        __slots__ = ("tensor",)

        def __getattribute__(self, name):
            raise SystemExit(name)

    touchy = Touchy()
    touchy.tensor = torch.ones(3)
    tensor = torch.ones(2)
    alive = weakref.ref(tensor)
    names = {holder.name for holder in census.holders([sys._getframe()])}
    del tensor
    assert alive() is None
    assert {"touchy", "tensor"} <= names
