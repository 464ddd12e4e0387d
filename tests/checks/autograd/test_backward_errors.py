"""Each error of a backward pass is traced to the line that caused it, at both levels."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import both_levels, error_of, findings_of, mark, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 4), nn.Linear(4, 4), middle

    def forward(self, x):
        return self.middle(self, self.first(x))


def training(middle, steps=2):
    def program():
        net = Net(middle)
        trained(net.parameters(), lambda: net(torch.randn(3, 4)).square().mean(), steps)

    return program


def residual(net, x):
    y = x.relu()  # origin
    y += x  # culprit
    y *= 2
    return y


def masked_attention(net, x):
    weights = x.softmax(-1)  # origin
    weights.masked_fill_(weights < 0.1, 0)  # culprit
    return weights


def activation_in_place(net, x):
    y = x.sigmoid()  # origin
    return F.relu(y, inplace=True)  # culprit


def column_by_column(net, x):
    rows = torch.zeros(3, 5, 4)
    for turn in range(4):
        value = net.last(rows[:, turn] + x) * rows[:, turn]  # origin
        rows[:, turn + 1] = value  # culprit
    return rows


def two_parts(net, x):
    x[:, :2].sigmoid_()
    x[:, 2:].mul_(2)  # culprit
    return x


def reshaped_in_place(net, x):
    y = x.tanh()  # origin
    return y.unsqueeze_(0)  # culprit


def weight_clipped(net, x):
    y = net.last(x)  # origin
    with torch.no_grad():
        net.last.weight.clamp_(-0.1, 0.1)  # culprit
    return y


def ids_shifted(net, x):
    ids = torch.zeros(3, 1, dtype=torch.long)
    y = x.gather(1, ids)  # origin
    ids += 1  # culprit
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


def custom_function(net, x):
    y = Square.apply(x)  # origin
    x.add_(1)  # culprit
    return y


@both_levels
@pytest.mark.parametrize(
    "middle",
    [
        residual,
        masked_attention,
        activation_in_place,
        column_by_column,
        two_parts,
        reshaped_in_place,
        weight_clipped,
        ids_shifted,
        custom_function,
    ],
)
def test_the_write_and_the_op_that_saved(middle, level):
    finding = error_of(training(middle), level=level)
    assert (finding.code, mark(finding.location)) == ("saved-tensor-overwritten", "culprit")
    assert middle is two_parts or mark(finding.origin) == "origin"


@both_levels
@pytest.mark.parametrize("foreach", [False, True])
def test_an_update_between_forward_and_backward(level, foreach):
    def program():
        actor, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        other = torch.optim.SGD(actor.parameters())
        optimizer = torch.optim.Adam(critic.parameters(), foreach=foreach)
        value = critic(actor(torch.ones(1, 2))).sum()
        critic(torch.ones(1, 2)).sum().backward()
        optimizer.step()  # culprit
        other.step()
        value.backward()

    finding = error_of(program, level=level)
    assert (mark(finding.location), finding.phase) == ("culprit", "optimizer")
    assert (finding.details["version"] - finding.details["saved_version"]) == 1


def test_a_retained_graph_of_an_earlier_step_is_named_in_the_hint():
    def program():
        cell, state = nn.RNNCell(2, 2), torch.zeros(1, 2)
        optimizer = torch.optim.SGD(cell.parameters())
        for _ in range(3):
            state = cell(torch.ones(1, 2), state)
            state.sum().backward(retain_graph=True)
            optimizer.step()

    assert "drop `retain_graph=True`" in error_of(program).hint


def running_total():
    model, total = nn.Linear(2, 1), 0
    for _ in range(3):
        total = total + model(torch.ones(2)).square().sum()  # culprit
        trained(model.parameters(), lambda: total)  # noqa: B023


def state_under_accumulation():
    cell, state = nn.LSTM(2, 2), None
    for _ in range(3):
        output, state = cell(torch.ones(3, 1, 2), state)  # culprit
        output.sum().backward()


def state_in_the_model():
    def middle(net, x):
        net.state = (x + getattr(net, "state", 0)).tanh()  # culprit
        return net.last(net.state)

    training(middle)()


def computed_before_the_loop():
    weight = torch.ones(2, requires_grad=True)
    scale = weight.exp()  # culprit
    trained([weight], lambda: (scale * torch.randn(2)).sum(), steps=2)


def two_losses():
    shared = nn.Linear(2, 2)(torch.ones(2)).tanh()  # origin
    one, other = shared.sum(), shared.square().sum()
    one.backward()  # culprit
    torch.ones(1, requires_grad=True).exp().backward()
    other.backward()


def gradient_for_a_penalty():
    x = torch.ones(2, requires_grad=True)
    loss = x.exp().sum()
    torch.autograd.grad(loss, x)  # culprit
    loss.backward()


def fake_not_detached():
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(critic.parameters())
    fake = generator(torch.ones(2)).tanh()  # origin
    critic(fake).backward()  # culprit
    optimizer.step()
    critic(fake).backward()


@both_levels
@pytest.mark.parametrize(
    "program",
    [
        running_total,
        state_under_accumulation,
        state_in_the_model,
        computed_before_the_loop,
        two_losses,
        gradient_for_a_penalty,
        fake_not_detached,
    ],
)
def test_what_freed_the_graph(program, level):
    finding = error_of(program, level=level)
    assert (finding.code, mark(finding.location)) == ("graph-freed", "culprit")
    assert program not in (two_losses, fake_not_detached) or mark(finding.origin) == "origin"


def detached(net, x):
    return x.relu().detach().exp()  # culprit


def by_data(net, x):
    y = x.sigmoid().data  # culprit
    return y + 1


def wrapped_again(net, x):
    y = torch.tensor(x)  # culprit
    return y * 2


def thresholded(net, x):
    y = x.sigmoid() > 0.5  # culprit
    return y.float()


def indices_of_max(net, x):
    _, best = x.max(1)  # culprit
    return F.one_hot(best, 4).float()


def through_items(net, x):
    total = x.sum().item()  # culprit
    return torch.tensor(total)


def through_a_list(net, x):
    return torch.tensor([row.sum() for row in x])  # culprit


def through_numpy(net, x):
    array = x.detach().numpy()  # culprit
    return torch.from_numpy(np.tanh(array))


def in_no_grad(net, x):
    with torch.no_grad():  # culprit
        y = net.last(x)
    return y


def in_inference_mode(net, x):
    with torch.inference_mode():  # culprit
        y = net.last(x)
    return y.clone()


def checkpointed(net, x):
    return checkpoint(net.last, torch.ones(3, 4), use_reentrant=True)  # culprit


def after_an_evaluation(net, x):
    with torch.inference_mode():
        net.last(x)
    return checkpoint(net.last, torch.ones(3, 4), use_reentrant=True)  # culprit


def with_a_logged_metric(net, x):
    y = x.detach()  # culprit
    x.argmax(1).float().mean().item()
    return y - 1


def with_a_target(net, x):
    with torch.no_grad():
        target = net.last(x)
    return target - x.detach()  # culprit


def derivative_without_graph(net, x):
    (slope,) = torch.autograd.grad(x.tanh().sum(), x)  # culprit
    return slope


@both_levels
@pytest.mark.parametrize(
    "middle",
    [
        detached,
        by_data,
        wrapped_again,
        thresholded,
        indices_of_max,
        through_items,
        through_a_list,
        through_numpy,
        in_no_grad,
        in_inference_mode,
        checkpointed,
        after_an_evaluation,
        with_a_logged_metric,
        with_a_target,
        derivative_without_graph,
    ],
)
def test_the_cut_before_the_loss(middle, level):
    finding = error_of(training(middle), level=level)
    assert (finding.code, mark(finding.location)) == ("loss-without-graph", "culprit")


@both_levels
def test_an_update_by_hand_that_replaces_the_weight(level):
    def program():
        weight = torch.ones(3, requires_grad=True)
        for _ in range(2):
            weight.square().sum().backward()
            with torch.no_grad():  # culprit
                weight = weight - 0.1 * weight.grad

    finding = error_of(program, level=level)
    assert mark(finding.location) == "culprit"
    assert "`w -= lr * w.grad`" in finding.hint


def all_frozen():
    net = Net(lambda net, x: x)
    for weight in net.parameters():
        weight.requires_grad = False  # culprit
    net(torch.ones(4)).sum().backward()


def frozen_by_a_call():
    net = Net(lambda net, x: x).requires_grad_(False)  # culprit
    net(torch.ones(4)).sum().backward()


def left_off():
    net = Net(lambda net, x: x)
    torch.set_grad_enabled(False)  # culprit
    try:
        net(torch.ones(4)).sum().backward()
    finally:
        torch.set_grad_enabled(True)


@both_levels
@pytest.mark.parametrize("program", [all_frozen, frozen_by_a_call, left_off])
def test_a_switch_far_from_the_loss(program, level):
    assert mark(error_of(program, level=level).location) == "culprit"
    assert "requires_grad" not in vars(nn.Parameter)


@pytest.mark.slow
@both_levels
def test_compiled_code_may_freeze_and_switch_grad_mode(level):
    def step(net, x):
        with torch.no_grad():
            target = net.last(x)
        return (net.first(x) * net.last.weight.requires_grad - target).sum()

    def program():
        net, compiled = Net(None), torch.compile(step, backend="aot_eager", fullgraph=True)
        for trains in (True, False, True):
            net.last.weight.requires_grad = trains
            loss = compiled(net, torch.ones(4))
            assert loss == step(net, torch.ones(4))
            loss.backward()

    assert findings_of(program, level=level) == []


def copied_with_a_graph():
    layer = nn.Linear(2, 2)
    layer.last = layer(torch.ones(2))  # culprit
    copy.deepcopy(layer)


def moved_after_requires_grad():
    image = torch.ones(2, requires_grad=True).double()  # culprit
    torch.optim.SGD([image])


def written_chunk():
    left, _ = nn.Linear(2, 2)(torch.ones(2)).chunk(2)
    left += 1  # culprit


def vector_of_losses():
    nn.Linear(2, 2)(torch.ones(2)).backward()  # culprit


def to_numpy():
    nn.Linear(2, 2)(torch.ones(2)).numpy()  # culprit


def gradient_of_a_slice():
    x = torch.ones(2, requires_grad=True)
    torch.autograd.grad(x.sum(), x[:1])  # culprit


def features_from_inference():
    with torch.inference_mode():
        features = torch.ones(1, 2)
    nn.Linear(2, 2)(features)  # culprit


@pytest.mark.parametrize(
    "program",
    [
        copied_with_a_graph,
        moved_after_requires_grad,
        written_chunk,
        vector_of_losses,
        to_numpy,
        gradient_of_a_slice,
        features_from_inference,
    ],
)
def test_an_op_that_autograd_refuses(program):
    finding = error_of(program)
    assert (finding.code, mark(finding.location)) == ("autograd-refusal", "culprit")


def test_a_caught_error_keeps_its_text_and_is_a_note():
    def text():
        try:
            training(residual)()
        except RuntimeError as error:
            texts.append(str(error))

    texts = []
    text()
    assert [finding.severity for finding in findings_of(text)] == ["note"]
    assert texts[0] == texts[1]
