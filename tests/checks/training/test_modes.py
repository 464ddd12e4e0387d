"""Evaluations in training mode, and training in `eval` mode."""

import copy
import warnings

import torch
import torch.nn.functional as F
from checks.training.tables import Programs, batch, fit, mlp, sgd
from torch import nn

programs = Programs()
faulty, healthy = programs.faulty, programs.healthy
EVALUATION, TRAINING = "evaluation-in-train-mode", "training-in-eval-mode"


def dropping():
    return mlp(nn.Dropout(0.5))


@faulty(EVALUATION, "`model.eval()`")
def accuracy_with_dropout_on():
    model, (x, y) = fit(dropping(), 2), batch()
    with torch.no_grad():
        (model(x).argmax(1) == y).sum().item()  # culprit
    fit(model, 1)


@faulty(EVALUATION, "batch norm")
def a_validation_loss_with_batch_statistics():
    model = fit(mlp(nn.BatchNorm1d(6)), 2)
    with torch.inference_mode():
        float(sum(F.cross_entropy(model(x), y) for x, y in [batch(), batch(), batch()]))  # culprit


@faulty(EVALUATION, "read by the program")
def a_loaded_model_serves():
    (model := dropping()).load_state_dict(dropping().state_dict())
    with torch.no_grad():
        model(batch()[0]).softmax(1).numpy()  # culprit


@faulty(EVALUATION, levels=["full"])
def neither_eval_nor_no_grad():
    model, (x, y) = fit(dropping(), 2), batch()
    model(x).argmax(1).eq(y).float().mean().item()  # culprit
    fit(model, 1)


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5))  # culprit


@faulty(EVALUATION, "training=self.training")
def functional_dropout_ignores_eval():
    model, (x, y) = fit(Functional(4, 3), 2).eval(), batch()
    with torch.no_grad():
        F.cross_entropy(model(x), y).item()


@healthy
@torch.no_grad()
def mc_dropout():
    with torch.enable_grad():
        model, (x, y) = fit(dropping(), 2), batch()
    F.cross_entropy(sum(model(x) for _ in range(5)), y).item()


@healthy
def dropout_alone_is_switched_back_on():
    model, (x, y) = fit(dropping(), 2).eval(), batch()
    model[1].train()
    with torch.no_grad():
        F.cross_entropy(model(x), y).item()


@healthy
def pseudo_labels_whose_accuracy_is_logged():
    teacher = copy.deepcopy(student := dropping())

    def loss(model):
        x, y = batch()
        with torch.no_grad():
            guess = teacher(x).argmax(1)
            (guess == y).sum().item()
        return F.cross_entropy(model(x), guess)

    fit(student, 5, loss=loss)


@healthy
def statistics_are_renewed():
    torch.optim.swa_utils.update_bn([batch(), batch()], fit(mlp(nn.BatchNorm1d(6)), 2))


@healthy
def a_generator_is_previewed():
    model = fit(mlp(nn.BatchNorm1d(6)), 2)
    with torch.no_grad():
        model(batch()[0]).numpy()


@healthy
def reentrant_checkpointing():
    def loss(model):
        x, y = batch()
        out = torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=True)
        (out.argmax(1) == y).sum().item()
        return F.cross_entropy(out, y)

    fit(dropping(), 4, loss=loss)


def validate(model):
    model.eval()  # culprit
    with torch.no_grad():
        model(batch()[0])


@faulty(TRAINING, "`model.train()`")
def train_is_not_called_again():
    optimizer = sgd(model := dropping())
    for _ in range(4):
        validate(fit(model, 4, optimizer))


@faulty(TRAINING, "1 dropout or batch norm layer")
def a_validation_comes_first():
    optimizer = sgd(model := mlp(nn.BatchNorm1d(6)))
    for _ in range(3):
        validate(model)
        fit(model, 4, optimizer)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@faulty(TRAINING)
def the_dropout_of_a_recurrent_layer():
    optimizer = sgd(model := Recurrent(4, 3, num_layers=2, dropout=0.5))
    fit(model, 1, optimizer).train(False)  # culprit
    with torch.inference_mode():
        model(batch()[0])
    fit(model, 10, optimizer)


@healthy
def train_is_called_again():
    optimizer = sgd(model := dropping())
    for _ in range(3):
        validate(fit(model.train(), 5, optimizer))


@healthy
def statistics_are_frozen_for_the_last_epochs():
    optimizer = sgd(model := mlp(nn.BatchNorm1d(6)))
    for epoch in range(4):
        validate(fit(model.train(epoch < 1), 4, optimizer))


@healthy
def fine_tuning_without_dropout():
    optimizer = sgd(model := dropping().eval())
    for _ in range(3):
        validate(fit(model, 5, optimizer))


@healthy
def no_layer_depends_on_the_mode():
    optimizer = sgd(model := mlp(nn.Dropout(0.0)))
    for _ in range(4):
        validate(fit(model, 4, optimizer))


@healthy
def mc_dropout_in_one_batch():
    model, (x, y) = fit(dropping(), 2), batch()
    with torch.no_grad():
        F.cross_entropy(model(x.repeat(5, 1)).view(5, 8, 3).mean(0), y).item()


@healthy
def a_preview_is_scaled_to_its_range():
    model = fit(mlp(nn.BatchNorm1d(6)), 2)
    with torch.no_grad():
        images = model(batch()[0])
        (images / images.max()).numpy()


@healthy
def a_dropout_layer_makes_the_noisy_inputs():
    model, (x, y) = fit(dropping(), 2).eval(), batch()
    with torch.no_grad():
        F.cross_entropy(model(nn.Dropout(0.3)(x)), y).item()


def distil(student, teacher, optimizer):
    def loss(model):
        with torch.no_grad():
            target = teacher(x := batch()[0]).softmax(1)
        return F.cross_entropy(model(x), target)

    fit(student, 6, optimizer, loss)


@healthy
def a_teacher_runs_before_a_student_without_dropout():
    optimizer = sgd(student := dropping())
    for _ in range(2):
        distil(student.eval(), mlp(), optimizer)


@healthy
def a_model_with_frozen_statistics_labels_its_own_data():
    optimizer = sgd(model := mlp(nn.BatchNorm1d(6)))
    for _ in range(2):
        model[1].eval()
        distil(model, model, optimizer)


@faulty(TRAINING)
def a_frozen_encoder_runs_first_in_the_validation():
    optimizer, encoder = sgd(model := dropping()), nn.Linear(4, 4)
    fit(model, 1, optimizer).eval()  # culprit
    with torch.no_grad():
        model(encoder(batch()[0]))
    fit(model, 10, optimizer)


@healthy
def a_transformer_is_evaluated_on_nested_tensors():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 1).eval(), torch.ones(2, 3).triu(1).bool()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model(torch.randn(2, 3, 4), src_key_padding_mask=padding).numpy()


class OwnNames(nn.Sequential):
    def parameters(self):
        return [{"params": layer.parameters()} for layer in self]


@faulty(TRAINING)
def a_model_with_its_own_parameters_and_modules():
    (model := OwnNames(*dropping())).modules = ["body", "head"]
    model.load_state_dict(model.state_dict())
    optimizer = sgd(model)
    for _ in range(4):
        validate(fit(model, 4, optimizer))


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
