"""Weights that never move, and checkpoints that did not load."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from checks.training.tables import Programs, batch, fit, loss_of, mlp, sgd
from support import findings_of, mark
from torch import nn

programs = Programs()
faulty, healthy = programs.faulty, programs.healthy


@faulty("untrained-weights", "`1.weight` and 1 other parameter have had a gradient for 20 steps")
def the_head_is_replaced_afterwards():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.1)  # culprit
    model[1] = nn.Linear(6, 3)
    fit(model, 21, optimizer)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.others = nn.Linear(4, 4), {"out": nn.Linear(4, 3)}

    def forward(self, x):
        return self.others["out"](self.first(x))


@faulty("untrained-weights", "`others` is a plain list or dict")
def layers_in_a_plain_dict():
    fit(model := Listed(), 21, torch.optim.SGD(model.parameters(), lr=0.1))  # culprit


@faulty("untrained-weights", "none of its own parameters")
def the_optimizer_holds_the_original():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), lr=0.1)  # culprit
    fit(copy.deepcopy(fit(model, 3, optimizer)), 36, optimizer)


@faulty("untrained-weights", "`0.weight`")
def a_loaded_body_is_thawed_and_not_added():
    (model := mlp()).load_state_dict(mlp().state_dict())
    model[0].requires_grad_(False)
    fit(model, 2, optimizer := torch.optim.SGD(model[1].parameters(), lr=0.1))  # culprit
    fit(model.requires_grad_(True), 36, optimizer)


@faulty("untrained-weights", "`step` never ran")
def the_step_is_forgotten():
    optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters(), lr=0.1)  # culprit
    for _ in range(32):
        optimizer.zero_grad()
        loss_of(model).backward()


@healthy
def a_target_network_with_gradients():
    optimizer, target = sgd(online := nn.Linear(4, 3)), nn.Linear(4, 3)
    for _ in range(21):
        fit(online, 1, optimizer, lambda model: F.mse_loss(model(x := batch()[0]), target(x)))
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.01)


@healthy
def a_target_network_that_is_seldom_renewed():
    target = copy.deepcopy(online := nn.Linear(4, 3))
    fit(online, 21, loss=lambda model: F.mse_loss(model(x := batch()[0]), 1 + target(x)))


@healthy
def a_teacher_that_was_trained_before():
    teacher = fit(mlp(), 2)
    fit(nn.Linear(4, 3), 22, loss=lambda model: F.mse_loss(model(x := batch()[0]), teacher(x)))


@healthy
def the_inputs_have_gradients():
    points = torch.randn(8, 4, requires_grad=True)
    fit(nn.Linear(4, 3), 21, loss=lambda model: model(points).square().mean())


@healthy
def a_second_optimizer_starts_late():
    early, late = sgd((model := mlp())[1]), sgd(model[0])
    fit(fit(model, 33, early), 1, late)


@healthy
def the_head_trains_first():
    fit(fit(model := mlp(), 21, sgd(model[1])), 2)


@healthy
def clients_stay_near_a_model_that_is_renewed_each_round():
    def loss(client):
        return loss_of(client) + (client.weight - server.weight).square().sum()

    server = nn.Linear(4, 3)
    for steps in (21, 2):
        server.load_state_dict(fit(copy.deepcopy(server), steps, loss=loss).state_dict())


def test_an_input_is_optimised_through_a_model_in_eval_mode():
    def program():
        model, image = mlp().eval(), nn.ParameterList([torch.ones(4)])
        fit(image, 21, loss=lambda image: model(image[0]).square().sum())

    assert findings_of(program) == []


@faulty("untrained-weights", "`Parameter[3]`")
def a_parameter_beside_the_model_is_left_out():
    scale, model = nn.Parameter(torch.ones(3)), nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # culprit
    fit(model, 21, optimizer, lambda model: loss_of(lambda x: model(x) * scale))


@faulty("untrained-weights", "`nn.Parameter(x.to(...))`")
def a_parameter_is_cast_and_so_not_registered():
    model = nn.Linear(4, 3)
    model.shift = nn.Parameter(torch.zeros(3, dtype=torch.float64)).to(torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # culprit
    fit(model, 21, optimizer, lambda model: loss_of(lambda x: model(x) + model.shift))


def test_a_loaded_body_that_is_left_out_is_a_note():
    def program():
        (model := mlp())[0].load_state_dict(nn.Linear(4, 6).state_dict())
        fit(model, 21, sgd(model[1]))

    (finding,) = findings_of(program)
    assert (finding.code, finding.severity) == ("untrained-weights", "note")
    assert finding.details["parameters"] == ["0.weight", "0.bias"]


class Remaking(nn.Linear):
    def forward(self, x):
        return nn.Linear(3, 3)(super().forward(x))  # culprit


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * nn.Parameter(torch.ones(3))  # culprit


@faulty("parameter-remade", "`__init__`")
def a_layer_is_made_in_forward():
    fit(Remaking(4, 3), 6)


@faulty("parameter-remade", "shape [3]")
def a_parameter_is_made_in_forward():
    fit(Scaling(4, 3), 6)


@faulty("parameter-remade")
def a_constraint_replaces_the_parameter():
    optimizer = sgd(model := mlp())
    for _ in range(8):
        fit(model, 1, optimizer)
        model[0].weight = nn.Parameter(model[0].weight.clamp(-1, 1))  # culprit


class Edges(nn.Linear):
    def forward(self, x):
        edges = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        edges.weight.data = torch.tensor([[[-1.0, 0, 1]]])
        return edges(super().forward(x)[:, None])[:, 0]


@healthy
def a_fixed_filter_is_made_in_forward():
    fit(Edges(4, 3), 6)


@healthy
def a_lazy_layer():
    fit(nn.Sequential(nn.LazyLinear(3)), 6)


@healthy
def first_order_meta_learning():
    optimizer = sgd(model := nn.Linear(4, 3))
    for _ in range(7):
        (adapted := nn.Linear(4, 3)).load_state_dict(model.state_dict())
        loss_of(adapted).backward()
        model.weight.grad, model.bias.grad = adapted.weight.grad, adapted.bias.grad
        optimizer.step()


@healthy
def meta_learning_on_copies_that_are_gone():
    def gradients(adapted):
        loss_of(adapted).backward()
        return adapted.weight.grad, adapted.bias.grad

    optimizer = sgd(model := nn.Linear(4, 3))
    for _ in range(7):
        model.weight.grad, model.bias.grad = gradients(copy.deepcopy(model))
        optimizer.step()
        optimizer.zero_grad()


@faulty("parameter-remade")
def a_head_is_made_in_the_loop():
    fit(nn.Linear(4, 4), 7, loss=lambda body: nn.Linear(4, 1)(body(batch()[0])).sum())  # culprit


@healthy
def adversarial_training():
    optimizer = sgd(model := mlp())
    for _ in range(7):
        (x, y), change = batch(), nn.Parameter(torch.zeros(8, 4))
        F.cross_entropy(model(x + change), y).backward()
        optimizer.zero_grad()
        F.cross_entropy(model(x + 0.1 * change.grad.sign()), y).backward()
        optimizer.step()


@faulty("checkpoint-not-loaded", "key.removeprefix('module.')")
def saved_from_a_wrapper():
    saved = nn.ModuleDict({"module": mlp()}).state_dict()
    mlp().load_state_dict(saved, strict=False)  # culprit


@faulty("checkpoint-not-loaded", "checkpoint['model']")
def the_whole_checkpoint_is_passed():
    mlp().load_state_dict({"model": mlp().state_dict(), "epoch": 3}, False)  # culprit


@faulty("checkpoint-not-loaded", "'body.' + key")
def only_the_head_matches():
    model = nn.ModuleDict({"body": mlp(), "head": nn.Linear(3, 2)})
    saved = mlp().state_dict() | nn.ModuleDict({"head": nn.Linear(3, 2)}).state_dict()
    model.load_state_dict(saved, strict=False)  # culprit


@faulty("checkpoint-not-loaded", "none was left")
def a_filter_leaves_nothing():
    model, saved = mlp(), nn.Linear(4, 6).state_dict()
    kept = {key: value for key, value in saved.items() if key in model.state_dict()}
    model.load_state_dict(kept, strict=False)  # culprit


@healthy
def a_body_loads_without_its_head():
    mlp().load_state_dict(mlp()[:1].state_dict(), strict=False)


@healthy
def the_load_is_tried_again():
    model, saved = mlp(), nn.ModuleDict({"net": mlp()}).state_dict()
    if model.load_state_dict(saved, strict=False).missing_keys:
        model.load_state_dict({key[4:]: value for key, value in saved.items()})


@healthy
def statistics_are_added_to_loaded_weights():
    (model := mlp(nn.BatchNorm1d(6))).load_state_dict(mlp(nn.BatchNorm1d(6)).state_dict())
    model.load_state_dict({"1.running_mean": torch.ones(6)}, strict=False)


@pytest.mark.parametrize("order", [1, -1])
def test_the_origin_is_that_of_the_parameter_that_is_named(order):
    def program():
        optimizer = sgd(model := mlp())
        model.first = nn.Parameter(torch.ones(()))  # first
        model.second = nn.Parameter(torch.ones(()))  # second
        one, other = (model.first, model.second)[::order]
        fit(model, 21, optimizer, lambda model: loss_of(model) * one + other)

    [finding] = findings_of(program)
    assert (finding.details["parameters"][0], mark(finding.origin)) == ("first", "first")


@healthy
def a_scripted_model_is_loaded():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(mlp()).load_state_dict(mlp().state_dict())


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
