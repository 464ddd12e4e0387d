"""The order of zero, backward, unscale, clip and step; the rate; and the course of the loss."""

import torch
import torch.nn.functional as F
from checks.training.tables import Programs, batch, fit, loss_of, mlp, sgd
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

programs = Programs()
faulty, healthy = programs.faulty, programs.healthy


@faulty("gradients-not-zeroed", "zero_grad")
def never_zeroed():
    optimizer = sgd(model := mlp())
    for _ in range(18):
        loss_of(model).backward()
        optimizer.step()  # culprit


@faulty("gradients-not-zeroed")
def zeroed_once_an_epoch():
    optimizer = sgd(model := mlp())
    for _ in range(5):
        optimizer.zero_grad()
        for _ in range(5):
            loss_of(model).backward()
            optimizer.step()  # culprit


@faulty("gradients-not-zeroed")
def the_other_optimizer_is_zeroed():
    body, head = nn.Linear(4, 6), nn.Linear(6, 3)
    first, second = sgd(body), sgd(head)
    for _ in range(18):
        first.zero_grad()
        loss_of(lambda x: head(body(x))).backward()
        first.step()
        second.step()  # culprit


@faulty("gradients-not-zeroed")
def a_parameter_beside_the_model():
    model, scale = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
    for _ in range(18):
        model.zero_grad()
        loss_of(lambda x: model(x) * scale).backward()
        optimizer.step()  # culprit


@healthy
def accumulation_into_kept_gradients():
    optimizer = sgd(model := mlp())
    for step in range(36):
        loss_of(model).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@healthy
def zeroed_through_data():
    optimizer = sgd(model := mlp())
    for _ in range(18):
        loss_of(model).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@healthy
def a_gan_with_stray_gradients():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    of_generator, of_critic = sgd(generator), sgd(critic)
    for _ in range(18):
        of_critic.zero_grad()
        F.softplus(critic(generator(batch()[0]))).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(generator(batch()[0]))).mean().backward()
        of_generator.step()


@healthy
def gradients_assigned_by_hand():
    optimizer = sgd(model := nn.Linear(4, 3))
    for _ in range(18):
        model.weight.grad, model.bias.grad = torch.autograd.grad(loss_of(model), model.parameters())
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@faulty("update-without-gradients", "zeroed after `backward`")
def zeroed_before_the_step():
    optimizer = sgd(model := mlp())
    for _ in range(18):
        loss_of(model).backward()
        optimizer.zero_grad()  # culprit
        optimizer.step()


@faulty("update-without-gradients")
def the_step_comes_before_backward():
    optimizer = sgd(model := mlp())
    for _ in range(18):
        model.zero_grad(set_to_none=False)  # culprit
        optimizer.step()
        loss_of(model).backward()


@faulty("update-without-gradients", "loss.backward()")
def backward_is_never_called():
    optimizer = sgd(model := mlp())
    for _ in range(18):
        loss_of(model)
        optimizer.step()  # culprit


@healthy
def a_schedule_is_plotted():
    optimizer = sgd(mlp())
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 40)
    for _ in range(40):
        optimizer.step()
        schedule.step()


@healthy
def a_margin_that_is_met():
    fit(nn.Linear(4, 1), 18, loss=lambda model: F.relu(model(batch()[0]) - 50).mean())


@healthy
def a_frozen_part_has_its_own_optimizer():
    body, head = nn.Linear(4, 6).requires_grad_(False), nn.Linear(6, 3)
    optimizers = sgd(body), sgd(head)
    for _ in range(18):
        loss_of(lambda x: head(body(x))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@faulty("misplaced-clipping", "before `backward`")
def clipped_before_backward():
    optimizer = sgd(model := mlp())
    for _ in range(10):
        optimizer.zero_grad()
        clip_grad_norm_(model.parameters(), 1.0)  # culprit
        loss_of(model).backward()
        optimizer.step()


@faulty("misplaced-clipping", "after `step`")
def values_clipped_after_the_step():
    optimizer = sgd(model := mlp())
    for _ in range(11):
        loss_of(model).backward()
        optimizer.step()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)  # culprit
        optimizer.zero_grad()


def scaled(clip):
    optimizer, scaler = sgd(model := mlp()), torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(11):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        clip(scaler, optimizer, model.parameters())
        scaler.step(optimizer)
        scaler.update()


@faulty("misplaced-clipping", "multiplied by 1024")
def clipped_while_scaled():
    scaled(lambda scaler, optimizer, weights: clip_grad_norm_(weights, 1.0))  # culprit


@healthy
def clipped_after_unscaling():
    scaled(
        lambda scaler, optimizer, weights: (scaler.unscale_(optimizer), clip_grad_norm_(weights, 1))
    )


@healthy
def the_limit_is_scaled_too():
    scaled(lambda scaler, optimizer, weights: clip_grad_norm_(weights, 0.5 * scaler.get_scale()))


@healthy
def the_norm_is_measured_after_the_step():
    optimizer = sgd(model := mlp())
    for _ in range(11):
        fit(model, 1, optimizer)
        clip_grad_norm_(model.parameters(), float("inf"))


@healthy
def two_optimizers_clip_in_turn():
    parts = nn.Linear(4, 6), nn.Linear(6, 3)
    optimizers = list(map(sgd, parts))
    for _ in range(11):
        loss_of(nn.Sequential(*parts)).backward()
        for part, optimizer in zip(parts, optimizers, strict=True):
            clip_grad_norm_(part.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


@faulty("zero-learning-rate", "once an epoch")
def a_decay_by_epochs_steps_each_batch():
    optimizer = sgd(model := nn.Linear(4, 3))
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.1)
    for _ in range(30):
        fit(model, 1, optimizer)
        schedule.step()  # culprit


@faulty("zero-learning-rate", "once an epoch")
def a_slow_decay_steps_each_batch():
    optimizer = sgd(model := nn.Linear(4, 3))
    schedule = lr_scheduler.StepLR(optimizer, 20, 0.1)
    for _ in range(220):
        fit(model, 1, optimizer)
        schedule.step()  # culprit


@faulty("zero-learning-rate", "has been 0")
def a_warm_up_is_never_stepped():
    optimizer = sgd(model := nn.Linear(4, 3))
    lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for _ in range(22):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


@faulty("zero-learning-rate", "fell from 0.05 to 0")
def a_hand_written_schedule_is_too_short():
    optimizer = sgd(model := nn.Linear(4, 3))
    for step in range(28):
        optimizer.param_groups[0]["lr"] = 0.05 * max(0, 1 - step / 5)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()  # culprit


@healthy
def a_warm_up_by_epochs():
    optimizer = sgd(model := nn.Linear(4, 3))
    schedule = lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 2)
    for steps in (22, 2):
        fit(model, steps, optimizer)
        schedule.step()


@healthy
def one_group_rests():
    groups = [
        {"params": (model := mlp())[0].parameters(), "lr": 0},
        {"params": model[1].parameters()},
    ]
    fit(model, 22, torch.optim.SGD(groups, lr=0.1))


@healthy
def one_optimizer_rests():
    resting, learning = sgd((model := mlp())[0], lr=0), sgd(model[1])
    for _ in range(22):
        fit(model, 1, learning)
        resting.step()
        resting.zero_grad()


def descend(weight, loss, lr, steps=36):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.tensor(weight))], lr=lr)
    for step in range(steps):
        optimizer.zero_grad()
        loss(weight, step, optimizer.param_groups[0]).backward()
        optimizer.step()  # culprit


@faulty("diverging-loss", "from 1.2 to about 0.12")
def the_rate_is_too_high():
    descend(1.0, lambda weight, step, group: weight**2, lr=1.2)


@faulty("diverging-loss")
def the_gradient_has_the_wrong_sign():
    descend(1.0, lambda weight, step, group: group.update(maximize=True) or weight**2, lr=0.2)


@faulty("diverging-loss")
def it_diverges_when_the_inputs_grow():
    descend(1.0, lambda weight, step, group: (weight * (1 if step < 6 else 30)) ** 2, lr=0.002)


@healthy
def spikes():
    descend(1.0, lambda weight, step, group: weight**2 * (1e4 if step % 8 == 7 else 1), lr=1e-5)


@healthy
def a_harder_task_that_is_being_learnt():
    descend(1.0, lambda weight, step, group: (weight - 1000 * (step > 6)) ** 2, lr=0.01)


@healthy
def a_range_test():
    def loss(weight, step, group):
        group["lr"] *= 1.04
        return weight**2

    descend(1.0, loss, lr=0.95)


@healthy
def a_low_rate_after_a_range_test():
    optimizer = sgd(model := nn.Linear(4, 3), lr=100)
    fit(model, 1, optimizer)
    optimizer.param_groups[0]["lr"] = 5e-5
    fit(model, 21, optimizer)


@healthy
def the_loss_gets_a_larger_weight():
    descend(1.0, lambda weight, step, group: weight**2 * (1 if step < 6 else 1000), lr=1e-6)


@healthy
def the_norm_is_measured_with_a_huge_limit():
    optimizer = sgd(model := mlp())
    for _ in range(11):
        clip_grad_norm_(fit(model, 1, optimizer).parameters(), 1e9)


@healthy
def a_copy_is_clipped_and_hands_its_gradients_over():
    optimizer, local = sgd(shared := nn.Linear(4, 3)), nn.Linear(4, 3)
    for _ in range(11):
        local.load_state_dict(shared.state_dict())
        local.zero_grad()
        optimizer.zero_grad()
        loss_of(local).backward()
        nn.utils.clip_grad_value_(local.parameters(), 0.1)
        shared.weight.grad, shared.bias.grad = local.weight.grad, local.bias.grad
        optimizer.step()


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
