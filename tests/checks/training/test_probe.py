"""`--probe`."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from checks.training.tables import Programs, fit
from support import both_levels, findings_of
from torch import nn
from torch.utils.data import DataLoader

programs = Programs(probe=True)
faulty, healthy = programs.faulty, programs.healthy
ROWS, STEPS, WIDTH = 5, 7, 8


class Net(nn.Module):
    """Runs `middle(self, hidden)` between two layers."""

    def __init__(self, middle, layer=None, tokens=False):
        super().__init__()
        self.first = nn.Embedding(WIDTH, WIDTH) if tokens else nn.Linear(WIDTH, WIDTH)
        self.middle, self.layer, self.last = middle, layer, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def on_sequences(middle, layer=None, x=None):
    x = torch.randn(ROWS, STEPS, WIDTH) if x is None else x
    return fit(Net(middle, layer), 1, loss=lambda model: model(x).square().mean())


@faulty("samples-mixed", "`batch_first=True`")
def a_recurrence_along_the_batch():
    on_sequences(lambda net, h: net.layer(h)[0][:, -1], nn.GRU(WIDTH, WIDTH))  # culprit


@faulty("samples-mixed", "`batch_first=True`")
def a_tagger_whose_loader_tells_the_batch():
    for x in DataLoader(torch.randn(ROWS, STEPS, WIDTH), batch_size=ROWS):
        on_sequences(lambda net, h: net.layer(h)[0], nn.LSTM(WIDTH, WIDTH), x)  # culprit


@faulty("samples-mixed", "`softmax`")
def softmax_along_the_batch():
    on_sequences(lambda net, h: (h.softmax(0) * h).sum(1))  # culprit


@faulty("samples-mixed", "`std`")
def a_statistic_of_the_whole_tensor():
    on_sequences(lambda net, h: h / h.std())  # culprit


@faulty("samples-mixed", "reads [5, 7, 8] as [7, 5, 8]")
def a_view_for_a_transpose():
    on_sequences(lambda net, h: h.view(STEPS, ROWS, WIDTH)[-1])  # culprit


@healthy
def batch_norm_without_running_statistics():
    on_sequences(lambda net, h: net.layer(h), nn.BatchNorm1d(STEPS, track_running_stats=False))


@healthy
def a_hand_written_batch_norm():
    on_sequences(lambda net, h: (h - h.mean((0, 1))) / h.var((0, 1)).sqrt())


@healthy
def time_comes_first():
    x = torch.randn(ROWS, STEPS, WIDTH).transpose(0, 1)
    on_sequences(lambda net, h: net.layer(h)[0], nn.LSTM(WIDTH, WIDTH), x)


@healthy
def one_sequence_with_no_batch():
    on_sequences(lambda net, h: net.layer(h)[0], nn.GRU(WIDTH, WIDTH), torch.randn(STEPS, WIDTH))


@healthy
def the_rows_are_the_nodes_of_a_graph():
    on_sequences(lambda net, h: torch.ones(ROWS, ROWS) @ h, x=torch.randn(ROWS, WIDTH))


@healthy
def noise_and_a_maximum_that_cancels():
    on_sequences(lambda net, h: (h + torch.randn_like(h) - h.max()).softmax(-1))


def on_text(middle, layer=None, shift=1, ignored=0):
    tokens = torch.randint(WIDTH, (ROWS, STEPS + 1))
    x, y = tokens[:, :-1], tokens[:, shift : STEPS + shift].clone()
    y[:, :ignored] = -100

    def loss(model):
        return F.cross_entropy(model(x).flatten(0, 1), y.flatten())  # culprit

    fit(Net(middle, layer, tokens=True), 1, loss=loss)


def attend(h, seen):
    return F.scaled_dot_product_attention(h, h, h, attn_mask=seen.bool())


CAUSAL = torch.ones(STEPS, STEPS).tril()


@faulty("future-leak", "`scaled_dot_product_attention`")
def attention_without_a_mask():
    on_text(lambda net, h: F.scaled_dot_product_attention(h, h, h))  # culprit


@faulty("future-leak", "bidirectional")
def a_bidirectional_recurrence():
    layer = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    on_text(lambda net, h: net.layer(h)[0], layer)  # culprit


@faulty("future-leak", "on the left only")
def a_forecast_with_a_centred_convolution():
    series = torch.randn(ROWS, STEPS + 1, WIDTH)
    model = Net(lambda net, h: net.layer(h.mT).mT, nn.Conv1d(WIDTH, WIDTH, 3, padding=1))  # culprit
    fit(model, 1, loss=lambda model: F.mse_loss(model(series[:, :-1]), series[:, 1:]))


@faulty("future-leak", "shift the targets")
def the_targets_are_not_shifted():
    on_text(lambda net, h: attend(h, CAUSAL), shift=0)


@healthy
def causal_attention():
    on_text(lambda net, h: attend(h, CAUSAL))


@healthy
def a_prefix_that_sees_itself():
    on_text(lambda net, h: attend(h, CAUSAL + (torch.arange(STEPS) < 3)), ignored=2)


@healthy
def a_causal_convolution_by_fft():
    def convolve(net, h):
        kernel = torch.fft.rfft(torch.linspace(1, 0, STEPS), n=2 * STEPS)
        return torch.fft.irfft(torch.fft.rfft(h.mT, n=2 * STEPS) * kernel)[..., :STEPS].mT

    on_text(convolve)


@healthy
def an_autoencoder_sees_everything():
    on_text(lambda net, h: attend(h, CAUSAL + 1), shift=0)


def test_what_may_be_time_first_is_a_note():
    def program():
        on_sequences(lambda net, h: net.layer(h)[0], nn.LSTM(WIDTH, WIDTH))

    (finding,) = findings_of(program, probe=True)
    assert (finding.code, finding.severity) == ("samples-mixed", "note")
    assert findings_of(program) == []


@both_levels
def test_it_leaves_everything_as_it_was(level, capsys):
    def middle(net, h):
        print("forward")
        net.last.weight.data.mul_(0.5)
        net.calls = getattr(net, "calls", 0) + 1
        return (net.layer(h) + random.random() + np.random.rand()).softmax(0).sum(1)

    def program():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layer, hooked = nn.Sequential(nn.BatchNorm1d(STEPS), nn.Dropout()), []
        layer.register_forward_hook(lambda *_: hooked.append(1))
        model = on_sequences(middle, layer)
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        states.append(([t.tolist() for t in tensors], draws, hooked, model.calls, model.training))

    states = []
    program()
    assert [each.code for each in findings_of(program, level=level, probe=True)] == [
        "samples-mixed"
    ]
    assert states[0] == states[1]
    assert capsys.readouterr().out == "forward\n" * 2


def test_the_flag_says_when_there_was_nothing_to_probe(run):
    outcome = run("import torch\ntorch.ones(1)", "--probe")
    assert outcome.status == 0
    assert "--probe, which met no training step" in outcome.report["unseen"][0]


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
