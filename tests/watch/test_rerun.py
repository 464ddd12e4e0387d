"""`watch` withholds the bad update, and finds the line by running the step again."""

import copy
import math
import random
import weakref

import pandas
import pytest
import torch
import torch.nn.functional as F
from support import error_of, findings_of, mark
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsan
from torchsan.watch import budget, tape


class Model(nn.Module):
    def __init__(self, inside=False):
        super().__init__()
        self.inside = inside
        self.body = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        )

    def forward(self, x):
        if self.inside:
            x = x.sqrt()  # inside
        return self.body(x)


def data(samples, bad, batch=2, **options):
    """The sample `bad` has a negative feature and a negative target."""
    torch.manual_seed(0)
    x, y = torch.rand(samples, 3), torch.rand(samples, 1) + 1
    x[bad, 0] = y[bad] = -1
    return DataLoader(TensorDataset(x, y), batch_size=batch, **options)


def criterion(prediction, target):
    return F.mse_loss(prediction, target.log())  # outside


class Loop:
    def __init__(self, model, every=1, clip=False, scaler=False, optimizers=1):
        self.model, self.every, self.clip = model, every, clip
        parameters = list(model.parameters())
        self.optimizers = [torch.optim.Adam(parameters[n::optimizers]) for n in range(optimizers)]
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=scaler)
        self.last_good = None

    def __call__(self, loader, until=None):
        for number, (x, y) in enumerate(loader):
            with torch.autocast("cpu", enabled=self.scaler.is_enabled()):
                loss = criterion(self.model(x).float(), y)
            self.scaler.scale(loss).backward()
            if (number + 1) % self.every == 0:
                if self.clip:
                    nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                for optimizer in self.optimizers:
                    self.scaler.step(optimizer)
                self.scaler.update()
                self.model.zero_grad()
            if number == until:
                return


def same_state(model, other):
    return all(
        torch.equal(a, b)
        for a, b in zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_nan_at_step_500_has_its_line_and_leaves_the_weights_of_step_499(where):
    model = Model(inside=where == "inside")
    reference = copy.deepcopy(model)
    Loop(reference)(data(1200, bad=1001), until=499)
    finding = error_of(lambda: Loop(model)(data(1200, bad=1001)), level="watch")
    assert (finding.code, mark(finding.location), finding.step) == ("outside-domain", where, 500)
    assert (finding.details["batch"], finding.details["batch_rows"]) == (500, [1])
    assert same_state(model, reference)


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize(
    ("loop", "loader"),
    [
        ({"every": 4}, {}),
        ({"clip": True}, {}),
        ({"scaler": True}, {}),
        ({"scaler": True, "every": 2}, {}),
        ({"optimizers": 2}, {}),
        ({}, {"num_workers": 1}),
    ],
    ids=str,
)
def test_the_rerun_copes_with_the_usual_loops(where, loop, loader):
    model = Model(inside=where == "inside")
    reference = copy.deepcopy(model)
    Loop(reference, **loop)(data(60, bad=16), until=7)
    finding = error_of(lambda: Loop(model, **loop)(data(60, bad=16, **loader)), level="watch")
    assert mark(finding.location) == where
    assert same_state(model, reference)


def test_the_finding_is_that_of_full():
    at_full, at_watch = (
        error_of(lambda: Loop(Model(inside=True))(data(40, bad=21)), level=level)
        for level in ("full", "watch")
    )
    for key in ("code", "message", "hint", "location", "module", "op", "step", "label"):
        assert getattr(at_watch, key) == getattr(at_full, key)


def test_the_rerun_draws_the_same_random_numbers():
    def program():
        torch.manual_seed(0)
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.0)
        for batch in DataLoader(torch.ones(400, 1)):
            optimizer.zero_grad()
            (weight * (batch * torch.rand(1) - 0.01).sqrt()).sum().backward()
            optimizer.step()

    at_full, at_watch = (error_of(program, level=level) for level in ("full", "watch"))
    assert (at_watch.message, at_watch.step) == (at_full.message, at_full.step)


def test_a_fault_in_the_last_batch_of_the_last_epoch_is_found():
    finding = error_of(lambda: Loop(Model())(data(20, bad=19)), level="watch")
    assert mark(finding.location) == "outside"


@pytest.mark.parametrize("every", [1, 4])
def test_a_fault_in_the_last_turn_of_the_loop_gets_its_line(every):
    finding = error_of(lambda: Loop(Model(), every)(data(40, bad=9), until=4), level="watch")
    assert mark(finding.location) == "outside"


class Overwriting(nn.Linear):
    def forward(self, x):
        return super().forward(x.log_())  # culprit


def overwrite(*values):
    model = Overwriting(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for value in values:
        optimizer.zero_grad()
        model(torch.tensor([value])).sum().backward()
        optimizer.step()
        assert model.weight.abs() < 10


def test_a_step_that_cannot_run_again_is_withheld_and_gets_no_line(capsys):
    finding = error_of(lambda: overwrite(0.0, 2.0), level="watch")
    assert (finding.code, finding.location) == ("nonfinite-untraced", None)
    assert "--full-from 0" in finding.hint and "withheld" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "settings"), [((0.0,), {"full_from": 0}), ((0.0, 2.0, 0.0), {}), ((2.0, 0.0), {})]
)
def test_other_ways_to_the_line_of_a_module_that_overwrites_its_input(values, settings):
    finding = error_of(lambda: overwrite(*values), level="watch", **settings)
    assert mark(finding.location) == "culprit"


def test_without_a_loader_the_module_runs_again():
    batches = list(data(40, bad=21))
    assert (
        mark(error_of(lambda: Loop(Model(inside=True))(batches), level="watch").location)
        == "inside"
    )


def test_without_a_loader_a_fault_in_the_loss_is_found():
    batches = list(data(40, bad=[21, 35]))
    assert mark(error_of(lambda: Loop(Model())(batches), level="watch").location) == "outside"


def test_without_a_loader_a_backward_fault_in_the_module_is_found():
    class Length(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().sum().sqrt()  # culprit

    def program():
        model = Length(2, 2, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in (torch.ones(2), torch.ones(2), torch.zeros(2)):
            model(x).backward()
            optimizer.step()

    finding = error_of(program, level="watch")
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


def test_a_nan_in_the_data_is_blamed_on_its_batch():
    loader = data(40, bad=[])
    loader.dataset.tensors[0][13, 1] = torch.nan
    finding = error_of(lambda: Loop(Model())(loader), level="watch")
    assert (finding.code, finding.phase) == ("nonfinite-input", "input")
    assert (finding.details["batch"], finding.details["batch_rows"]) == (6, [1])


def test_a_clean_rerun_is_said_and_training_goes_on():
    divisors = iter([1, 1, 1, 0] + [1] * 20)

    class Flaky(nn.PReLU):
        def forward(self, x):
            return self.weight * x / next(divisors)

    model = Flaky(init=1.0)
    weight = model.weight

    def program():
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for batch in DataLoader(torch.ones(20, 1)):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

    (finding,) = findings_of(program, level="watch")
    assert (finding.code, finding.severity, finding.step) == ("unrepeatable-fault", "warning", 3)
    assert weight.item() < 0.9


def test_in_inference_the_module_runs_again():
    model = Model(inside=True).eval()

    @torch.no_grad()
    def program():
        return [model(x).mean().item() for x, _ in data(40, bad=21)]

    assert mark(error_of(program, level="watch").location) == "inside"


def test_a_nan_result_of_unknown_source_is_a_warning_without_a_line():
    from_before = torch.zeros(1) / 0
    (finding,) = findings_of(from_before.item, level="watch")
    assert (finding.code, finding.severity, finding.location) == (
        "nonfinite-untraced",
        "warning",
        None,
    )


def test_a_bad_index_gets_its_origin_from_a_second_run():
    class Positions(nn.Embedding):
        def forward(self, ids):
            steps = torch.arange(len(ids))  # origin
            return super().forward(steps)  # culprit

    model = Positions(4, 2)
    finding = error_of(lambda: model(torch.zeros(5)), level="watch")
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")


def test_an_origin_that_was_not_seen_is_owned_up_to():
    from_before = torch.arange(4)
    finding = error_of(lambda: torch.zeros(3)[from_before], level="watch")
    assert finding.origin is None
    assert ["`--level full` does" in remark.text for remark in finding.remarks] == [True]


def test_sampling_from_nan_is_blamed_on_its_source():
    model = Model(inside=True).eval()
    finding = error_of(
        lambda: torch.multinomial(model(-torch.ones(2, 3)).T.exp(), 1), level="watch"
    )
    assert mark(finding.location) == "inside"


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_rescue_saves_the_batch_and_the_last_good_state(tmp_path, where):
    model = Model(inside=where == "inside")
    reference = copy.deepcopy(model)
    Loop(reference)(data(40, bad=21), until=9)
    finding = error_of(lambda: Loop(model)(data(40, bad=21)), level="watch", rescue=tmp_path)
    saved = torch.load(finding.details["rescue"])
    model = Model()
    model.load_state_dict(saved["models"][0])
    assert same_state(model, reference)
    assert saved["optimizers"][0]["state"][0]["step"] == saved["step"] == 10
    assert saved["batches"][0][0][1, 0] == -1


def test_a_healthy_run_is_unchanged_and_its_model_meets_no_dispatch_mode():
    model = Model()
    reference = copy.deepcopy(model)
    Loop(reference, every=2)(data(40, bad=[], shuffle=True))
    modes = []
    model.body.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
    with torchsan.guard(level="watch") as run:
        Loop(model, every=2)(data(40, bad=[], shuffle=True))
    assert (run.findings, set(modes)) == ([], {0})
    assert same_state(model, reference)


def test_a_nan_result_is_noticed_after_a_long_stretch_of_training():
    model = Model(inside=True)

    def program():
        Loop(model)(data(40, bad=[]))
        model.eval()(-torch.ones(2, 3)).sum().item()

    assert mark(error_of(program, level="watch").location) == "inside"


def test_a_handled_nan_is_silent_while_every_op_is_seen():
    def program():
        torch.where(torch.tensor(True), 0, torch.zeros(2) / 0).sum().item()

    assert findings_of(program, level="watch", full_from=0) == []


def test_what_watch_keeps_has_a_cap_and_holds_no_model(monkeypatch):
    monkeypatch.setattr(tape, "MOST_BYTES", 10_000)
    model, inputs = nn.Linear(250, 1), []
    with torchsan.guard(level="watch"):
        for _ in range(100):
            x = torch.ones(250)
            inputs.append(weakref.ref(x))
            model(x).backward()
        assert 2 <= sum(each() is not None for each in inputs) <= 10
        weight = weakref.ref(model.weight)
        del model
        assert weight() is None


def test_a_rerun_leaves_the_program_as_it_was(capsys):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            print("called")
            self.calls += 1
            seen.add_(1)
            return super().forward(x.sqrt()) * random.random() * torch.rand(1)

    def state(guard):
        random.seed(0), torch.manual_seed(0), seen.zero_()
        model = Counting(1, 1)
        with guard:
            model(torch.ones(1)).backward()
            value = model(-torch.ones(1)).item()
            math.isnan(value)
        numbers = random.random(), torch.rand(1).item(), seen.item(), model.weight.grad.item()
        return numbers, model.calls, capsys.readouterr().out

    seen = torch.zeros(())
    assert state(torchsan.guard(level="watch")) == state(torch.enable_grad())


def test_past_its_budget_the_glue_goes_unseen_and_no_line_is_guessed(monkeypatch):
    monkeypatch.setattr(budget, "MOST_OPS", 5)
    finding = error_of(lambda: Loop(Model())(list(data(40, bad=21))), level="watch")
    assert (finding.code, finding.location) == ("nonfinite-untraced", None)
    finding = error_of(lambda: Loop(Model(inside=True))(list(data(40, bad=21))), level="watch")
    assert mark(finding.location) == "inside"


def test_past_the_budget_a_nan_that_only_a_library_reads_gives_no_note(monkeypatch):
    def program(read):
        model = nn.Linear(2, 2)
        for _ in range(5):
            model(torch.ones(2) * 2)
        read(torch.tensor([0.0, 1.0]) / torch.tensor([0.0, 1.0]))

    monkeypatch.setattr(budget, "MOST_OPS", 5)
    (own,) = findings_of(lambda: program(torch.Tensor.tolist), level="watch")
    assert (own.code, own.severity) == ("nonfinite-untraced", "note")
    assert findings_of(lambda: program(pandas.Series), level="watch") == []


def test_a_generator_whose_output_waits_for_another_update_is_run_again():
    class Generator(nn.Linear):
        def forward(self, z):
            return (super().forward(z) * 0 + z).sqrt()  # culprit

    generator, critic = Generator(1, 1), nn.Linear(1, 1)
    first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, generator))

    def program():
        for z in torch.tensor([[2.0], [1.0], [0.0]]):
            fake = generator(z).tanh()
            critic(fake.detach()).backward()
            first.step()
            critic(fake).backward(inputs=list(generator.parameters()))
            second.step()

    finding = error_of(program, level="watch")
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")
