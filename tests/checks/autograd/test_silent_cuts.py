"""Cuts that raise nothing, and the deliberate ones that look like them."""

import copy
import itertools
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import both_levels, findings_of, mark, trained
from torch import nn

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    both_levels,
]


class Net(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.encoder, self.head, self.loss = nn.Linear(4, 4), nn.Linear(4, 4), loss
        self.teacher, self.turns = copy.deepcopy(self.encoder), itertools.count()

    def forward(self, x):
        return self.loss(self, x)


def found(loss, level, steps=6):
    def program():
        torch.manual_seed(0)
        net = Net(loss)
        trained(net.parameters(), lambda: net(torch.randn(8, 4)), steps, lr=0.01)

    return [each for each in findings_of(program, level=level) if each.family == "autograd"]


def task(net, x):
    return net.head(net.encoder(x)).square().mean()


def detached_features(net, x):
    features = net.encoder(x).detach()  # culprit
    return net.head(features.relu()).square().mean()


class Round(torch.autograd.Function):
    """Unlike the op of its name, it passes the gradient on."""

    forward = staticmethod(lambda context, values: values.round())
    backward = staticmethod(lambda context, gradient: gradient)


def detached_before_a_straight_through_estimator(net, x):
    features = net.encoder(x).detach()  # culprit
    return Round.apply(9 * net.head(features)).square().mean()


def detached_gate(net, x):
    gate = net.encoder(x).detach()  # culprit
    return net.head(net.teacher(x) * gate).square().mean()


def hard_choice(net, x):
    choice = net.encoder(x).argmax(1)  # culprit
    return (net.head(x) * F.one_hot(choice, 4)).square().mean()


def rounded(net, x):
    codes = (4 * net.encoder(x)).round()  # culprit
    return net.head(codes).square().mean()


def through_numpy(net, x):
    array = net.encoder(x).detach().numpy()  # culprit
    return net.head(torch.from_numpy(array * 2)).square().mean()


def new_leaf(net, x):
    value = task(net, x).item()  # culprit
    return torch.tensor(value, requires_grad=True)


def forced_to_require_grad(net, x):
    loss = net.encoder(x).argmax(1).float().mean()  # culprit
    return loss.requires_grad_()


def matrix_from_scalars(net, x):
    angle = 0 * (net.encoder.weight.sum() + net.encoder.bias.sum())
    cos, sin = angle.cos(), angle.sin()
    rotation = torch.tensor([[cos, -sin], [sin, cos]])  # culprit
    return (net.head(x)[:, :2] @ rotation).square().mean()


def drawn_without_rsample(net, x):
    code = torch.distributions.Normal(net.encoder(x), 1.0).sample()  # culprit
    return net.head(code).square().mean()


def beside_frozen_weights(net, x):
    net.teacher.requires_grad_(False)
    with torch.no_grad():  # culprit
        features = net.teacher(net.encoder(x))
    return net.head(features).square().mean()


@pytest.mark.parametrize(
    "loss",
    [
        detached_features,
        detached_before_a_straight_through_estimator,
        detached_gate,
        hard_choice,
        rounded,
        through_numpy,
        new_leaf,
        forced_to_require_grad,
        matrix_from_scalars,
        drawn_without_rsample,
        beside_frozen_weights,
    ],
)
def test_weights_behind_a_cut(loss, level):
    [finding] = found(loss, level)
    assert (finding.code, finding.severity) == ("weights-cut-off", "warning")
    assert mark(finding.location) == "culprit"
    assert finding.details["weights"][:2] == ["encoder.weight", "encoder.bias"]


def test_of_two_detaches_in_a_gan_the_generators_is_blamed(level):
    def program():
        generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(each.parameters()) for each in (critic, generator)]
        for _ in range(4):
            fake = generator(torch.randn(4, 2))
            critic(fake.detach()).mean().backward()
            optimizers[0].step()
            (-critic(fake.detach())).mean().backward()  # culprit
            optimizers[1].step()
            critic.zero_grad()

    [finding] = (each for each in findings_of(program, level=level) if each.family == "autograd")
    assert mark(finding.location) == "culprit"


def test_weights_that_are_read_into_a_new_tensor(level):
    def program():
        scale, shift, layer = (
            nn.Parameter(torch.tensor(0.3)),
            nn.Parameter(torch.rand(2)),
            nn.Linear(2, 1),
        )

        def loss():
            return layer(torch.tensor([scale, shift[1]])).square().sum()  # culprit

        trained([scale, shift, *layer.parameters()], loss, steps=4)

    [finding] = findings_of(program, level=level)
    assert (mark(finding.location), finding.details["count"]) == ("culprit", 2)


def test_whole_layers_under_no_grad_are_only_a_note(level):
    def loss(net, x):
        with torch.no_grad():
            features = net.encoder(x)
        return net.head(features).square().mean()

    assert [finding.severity for finding in found(loss, level)] == ["note"]


def test_a_cut_that_ends_with_its_optimizer(level):
    def program():
        net = Net(None)
        for loss in (detached_features, task):
            trained(net.parameters(), lambda loss=loss: loss(net, torch.ones(2, 4)), 4, lr=0.01)

    assert findings_of(program, level=level) == []


@pytest.mark.parametrize(("folder", "count"), [("site-packages", 0), ("project", 1)])
def test_a_constant_in_a_librarys_own_objective(level, folder, count, tmp_path):
    (file := tmp_path / folder / "objective.py").parent.mkdir()
    file.write_text("def bound(a, b):\n    return a.square().mean() + b.detach().var()\n")
    bound = runpy.run_path(str(file))["bound"]
    assert len(found(lambda net, x: bound(net.encoder(x), net.encoder(-x)), level)) == count


def test_the_hint_for_a_discrete_choice(level):
    def loss(net, x):
        choice = torch.distributions.Categorical(logits=net.encoder(x)).sample()
        return net.head(F.one_hot(choice, 4).float()).square().mean()

    [finding] = found(loss, level)
    assert "gumbel_softmax" in finding.hint


def test_the_hint_for_a_penalty_on_the_state_dict(level):
    [finding] = found(lambda net, x: task(net, x) + net.state_dict()["head.bias"].norm(), level)
    assert "`parameters()`" in finding.hint


def penalty_on_data(net, x):
    penalty = net.head.weight.data.norm()  # culprit
    return task(net, x) + 0.1 * penalty


def penalty_as_a_number(net, x):
    penalty = sum(weight.norm().item() for weight in net.head.parameters())  # culprit
    return task(net, x) + 0.1 * penalty


def penalty_in_numpy(net, x):
    array = net.head.weight.detach().numpy()  # culprit
    return task(net, x) + float(abs(array).sum())


def stacked_terms(net, x):
    error_rate = (net.encoder(x) > 0).float().mean()  # culprit
    return torch.stack([task(net, x), error_rate]).sum()


def perceptual_loss(net, x):
    image = net.encoder(x)
    with torch.no_grad():  # culprit
        seen = net.teacher(image)
    loss = net.head(image).square().mean()
    loss += F.l1_loss(seen, x)
    return loss / 2


def gradient_penalty(net, x):
    (slope,) = torch.autograd.grad(task(net, x.requires_grad_()), x)  # culprit
    return task(net, x) + (slope.norm() - 1) ** 2


def after_a_warm_up(net, x):
    if next(net.turns) < 3:
        return task(net, x)
    return task(net, x) + net.encoder(x).detach().var()  # culprit


@pytest.mark.parametrize(
    "loss",
    [
        penalty_on_data,
        penalty_as_a_number,
        penalty_in_numpy,
        stacked_terms,
        perceptual_loss,
        gradient_penalty,
        after_a_warm_up,
    ],
)
def test_a_term_without_effect(loss, level):
    [finding] = found(loss, level)
    assert (finding.code, mark(finding.location)) == ("loss-term-without-effect", "culprit")


def unused_layer(net, x):
    net.teacher(x).argmax(1).float().mean().item()
    return task(net, x)


def fixed_target(net, x):
    return F.mse_loss(net.head(net.encoder(x)), net.teacher(x).detach())


def moving_average(net, x):
    with torch.no_grad():
        for slow, fast in zip(net.teacher.parameters(), net.encoder.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
    keys = net.teacher(x).detach()
    return F.cross_entropy(net.encoder(x) @ keys.T, torch.arange(8))


def frozen_by_eval(net, x):
    return net.head(net.encoder.eval()(x).detach()).square().mean()


def detached_at_first(net, x):
    features = net.encoder(x)
    return net.head(features.detach() if next(net.turns) < 4 else features).square().mean()


def probe_beside_the_task(net, x):
    features = net.encoder(x)
    return features.square().mean() + net.head(features.detach()).square().mean()


def straight_through(net, x):
    soft = net.head(net.encoder(x)).sigmoid()
    hard = (soft > 0.5).float().mean()
    loss = soft.mean()
    return loss + (hard - loss).detach()


def rounded_straight_through(net, x):
    codes = net.encoder(x)
    return net.head(codes + (codes.round() - codes).detach()).square().mean()


def with_a_baseline(net, x):
    loss = task(net, x)
    net.baseline = 0.9 * getattr(net, "baseline", 0) + 0.1 * loss.detach()
    return loss - net.baseline


def scheduled_constant(net, x):
    net.encoder(x).var().item()
    return task(net, x) + 0.37 * next(net.turns)


def normalised_terms(net, x):
    terms = task(net, x), net.encoder(x).var()
    return sum(term / term.detach() for term in terms)


def distillation(net, x):
    with torch.no_grad():
        soft = net.teacher(x).softmax(1)
    return task(net, x) + F.kl_div(net.encoder(x).log_softmax(1), soft, reduction="batchmean")


def divergence_from_its_own_prediction(net, x):
    logs = net.encoder(x).detach().log_softmax(1)
    noisy = net.encoder(x + 0.1).log_softmax(1)
    return (logs.exp() * logs).sum() - (logs.exp() * noisy).sum()


def a_term_after_its_own_backward(net, x):
    (first := task(net, x)).backward()
    return first.detach() + task(net, -x)


def overlap_with_counted_mask(net, x):
    scores = net.head(net.encoder(x)).sigmoid()
    kept = (scores > 0.3).float()
    return 1 - (scores * kept).sum() / (scores.sum() + kept.sum() + 1)


@pytest.mark.parametrize(
    "loss",
    [
        unused_layer,
        fixed_target,
        moving_average,
        frozen_by_eval,
        detached_at_first,
        probe_beside_the_task,
        straight_through,
        rounded_straight_through,
        with_a_baseline,
        scheduled_constant,
        normalised_terms,
        distillation,
        overlap_with_counted_mask,
        divergence_from_its_own_prediction,
        a_term_after_its_own_backward,
    ],
)
def test_a_deliberate_cut_is_silent(loss, level):
    assert found(loss, level) == []


def test_a_model_under_vmap_has_results_with_no_storage(level, capsys):
    layer = nn.Linear(2, 2).requires_grad_(False)
    assert findings_of(lambda: torch.vmap(layer)(torch.ones(3, 2)), level=level) == []
    assert "bug" not in capsys.readouterr().err
