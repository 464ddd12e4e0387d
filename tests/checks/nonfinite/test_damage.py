"""A NaN is reported where it does damage, and nowhere else."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F
from support import both_levels, error_of, findings_of, mark, trained
from torch import nn

import torchsan


def undefined():
    return torch.zeros(2) / torch.tensor([1.0, 0.0])  # culprit


@pytest.mark.parametrize(
    "leave",
    [
        lambda x: x.sum().item(),
        lambda x: print(x[1:].tolist()),
        lambda x: x[1:].numpy(),
        lambda x: str(x),
        lambda x: f"{x.mean():.2f}",
        lambda x: torch.save({"x": x}, io.BytesIO()),
        lambda x: x.argmax(),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_result_that_leaves_the_program(leave, mode):
    def program():
        with mode():
            leave(undefined())

    assert mark(error_of(program).location) == "culprit"


@pytest.mark.parametrize(
    "handle",
    [
        lambda x: x.nan_to_num().sum().item(),
        lambda x: x.nanmean().item(),
        lambda x: x[0].item(),
        lambda x: torch.where(torch.tensor([True, False]), x, 0).sum().item(),
        lambda x: (x.tolist(), x.nansum()),
        lambda x: x.masked_fill_(torch.tensor([False, True]), 0).sum().item(),
    ],
)
def test_a_value_that_is_masked_or_replaced_is_handled(handle):
    assert findings_of(lambda: handle(undefined())) == []


def test_markers_and_masks_that_are_only_looked_at_are_silent():
    def program():
        str(torch.tensor([1.0, float("nan")]))
        str(torch.full((2, 2), -torch.inf).triu(1) + 1)
        str(torch.empty(100))

    assert findings_of(program) == []


def test_an_infinite_result_is_a_warning_and_a_log_probability_a_note():
    def program():
        print(torch.tensor(100.0).exp().item())
        print(torch.tensor(0.0).log().item())

    assert [finding.severity for finding in findings_of(program)] == ["warning", "note"]


def test_a_printed_loss_that_then_goes_backward_is_one_finding():
    with pytest.raises(torchsan.SanitizerError), torchsan.guard() as run:
        loss = (undefined() * torch.ones(2, requires_grad=True)).sum()
        loss.item()
        loss.backward()
    assert [finding.details["damage"] for finding in run.findings] == ["the loss"]


def test_a_hand_written_update_is_undone():
    weight = torch.zeros(1, requires_grad=True)

    def program():
        weight.sqrt().sum().backward()  # culprit
        with torch.no_grad():
            weight.sub_(0.1 * weight.grad)

    finding = error_of(program)
    assert (mark(finding.location), finding.details["damage"]) == ("culprit", "a parameter")
    assert weight.item() == 0


def test_corrupted_running_statistics_are_reported():
    norm = nn.BatchNorm1d(1)
    finding = error_of(lambda: norm(undefined()[:, None]))
    assert (mark(finding.location), finding.details["damage"]) == (
        "culprit",
        "a buffer of the model",
    )


def test_a_closure_is_checked_inside_the_step():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.LBFGS([weight])

    def closure():
        loss = weight.sqrt().sum()  # culprit
        loss.backward()
        return loss

    assert mark(error_of(lambda: optimizer.step(closure)).location) == "culprit"
    assert weight.item() == 0


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda x: torch.multinomial(x.softmax(0), 1), RuntimeError),
        (lambda x: F.binary_cross_entropy(x, torch.ones(2)), RuntimeError),
        (lambda x: torch.linalg.cholesky(x.flip(0).diag()), torch.linalg.LinAlgError),
        (lambda x: torch.linalg.svd(x.diag()), torch.linalg.LinAlgError),
        (lambda x: torch.distributions.Normal(x, 1.0, validate_args=True), ValueError),
    ],
)
def test_an_error_about_a_nan_is_blamed_on_its_source_and_keeps_its_class(use, kind):
    with pytest.raises(kind) as caught, torchsan.guard():
        use(undefined())
    assert (caught.value.finding.code, mark(caught.value.finding.location)) == (
        "division-by-zero",
        "culprit",
    )


def scaled_steps(loss, steps, **options):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.Adam([weight], **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss(weight)).backward()
        nn.utils.clip_grad_norm_([weight], 1e30).item()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@both_levels
@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_are_healthy(level, fused):
    with torchsan.guard(level=level) as run:
        scale = scaled_steps(lambda w: (w.half() * 100).float().sum(), 20, fused=fused)
    assert scale < 1000
    assert [finding for finding in run.findings if finding.severity != "note"] == []


def test_a_scaler_that_skips_every_step_is_reported():
    finding = error_of(lambda: scaled_steps(lambda w: w.sqrt().sum(), 20))
    assert finding.code == "infinite-gradient"
    assert "skipped 8 steps" in finding.details["damage"]


def test_a_parameter_may_hold_a_deliberate_inf():
    transitions = nn.Parameter(torch.zeros(3))

    def program():
        with torch.no_grad():
            transitions[0] = -torch.inf
        trained([transitions], lambda: transitions.logsumexp(0), steps=3)

    assert findings_of(program) == []


def test_keep_going_reports_each_cause_once():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))

    def program():
        trained([first], lambda: first.sqrt().sum(), steps=3)
        trained([second], lambda: second.acos().sum(), steps=3)

    findings = findings_of(program, keep_going=True)
    assert [(f.code, f.severity) for f in findings] == [("infinite-gradient", "error")] * 2


def test_under_keep_going_the_gradient_of_a_blamed_line_is_no_second_finding():
    weight = nn.Parameter(torch.ones(1))
    findings = findings_of(lambda: trained([weight], lambda: weight.sum() / 0, 3), keep_going=True)
    assert [finding.code for finding in findings] == ["division-by-zero"]


def test_a_step_that_corrupts_a_weight_from_its_own_state_is_blamed():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([weight])

    def program():
        for step in range(4):
            weight.sum().backward()
            if step == 3:
                optimizer.state[weight]["exp_avg_sq"] -= 5
            optimizer.step()  # culprit

    finding = error_of(program)
    assert (finding.phase, mark(finding.location)) == ("optimizer", "culprit")


def test_a_learning_rate_of_nan_is_named():
    weight = nn.Parameter(torch.ones(1))
    finding = error_of(lambda: trained([weight], weight.sum, lr=torch.nan))
    assert finding.message == "one of the optimizer's settings is nan"
    assert weight.item() == 1


def test_a_marker_that_is_scaled_and_printed_is_a_note():
    findings = findings_of(lambda: (torch.full((2,), torch.nan) * 100).tolist())
    assert [finding.severity for finding in findings] == ["note"]


def test_a_total_of_minus_inf_is_a_warning():
    findings = findings_of(lambda: print(torch.tensor([0.0, 0.5]).log().mean().item()))
    assert [(finding.code, finding.severity) for finding in findings] == [
        ("log-of-zero", "warning")
    ]


def test_skipping_a_batch_does_not_handle_the_statistics_that_it_corrupted():
    def program():
        norm = nn.BatchNorm1d(1)
        loss = norm(torch.zeros(2, 1) / 0).sum()  # culprit
        if loss.nansum() == 0:
            norm.eval()(torch.ones(2, 1)).sum().item()

    assert mark(error_of(program).location) == "culprit"


def held_in(finding):
    return next(remark.text for remark in finding.remarks if remark.title == "it is in")


def test_the_corrupted_tensor_of_the_model_is_named():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    finding = error_of(lambda: model(undefined()[:, None]))
    assert held_in(finding) == "the buffer `1.running_mean`, and 1 more of the model's tensors"
    assert "skipping the update does not protect it" in finding.hint

    layer = nn.Linear(1, 1, bias=False)
    finding = error_of(lambda: trained(layer.parameters(), lambda: layer(torch.zeros(1)).sqrt()))
    assert held_in(finding) == "the gradient of `weight`"


def test_a_nan_from_a_checkpoint_names_its_parameter(tmp_path):
    model = nn.Sequential(nn.Linear(2, 1))
    torch.save({**model.state_dict(), "0.weight": undefined()[None]}, tmp_path / "model.pt")

    def program():
        model.load_state_dict(torch.load(tmp_path / "model.pt"))  # culprit
        model(torch.ones(2)).backward()

    finding = error_of(program)
    assert (mark(finding.location), held_in(finding)) == ("culprit", "the parameter `0.weight`")
    assert finding.hint.startswith("if the parameter came from a checkpoint")


def test_a_loop_with_no_optimizer_can_diverge_too():
    weight = torch.ones(1, requires_grad=True)

    def program():
        for _ in range(100):
            weight.square().sum().backward()
            with torch.no_grad():
                weight.sub_(10 * weight.grad).grad = None

    assert error_of(program).code == "divergence"


def test_a_huge_array_is_not_read_as_it_arrives(monkeypatch):
    from torchsan.checks.nonfinite import scanning

    def program():
        missing = torch.tensor([1.0, 2.0, torch.nan])  # arrives
        (missing * torch.ones(3, requires_grad=True)).sum().backward()  # used

    assert mark(error_of(program).location) == "arrives"
    monkeypatch.setattr(scanning, "LARGEST_ARRIVAL", 2)
    assert mark(error_of(program).location) == "used"


@pytest.mark.parametrize("fused", [False, True])
def test_an_eps_of_zero_is_named(fused):
    weight = nn.Parameter(torch.ones(1))
    (weight * 0).backward()
    finding = error_of(torch.optim.Adam([weight], eps=0, fused=fused).step)
    assert (finding.code, "`eps`" in finding.hint) == ("division-by-zero", True)


@pytest.fixture
def empty_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_buffer_that_is_filled_in_pieces_does_not_take_the_blame(empty_holds_nan):
    def program():
        rows = torch.empty(2)
        rows.index_copy_(0, torch.tensor([0]), torch.ones(1))
        rows.index_copy_(0, torch.tensor([1]), torch.zeros(1).rsqrt())  # culprit
        print(rows * 0)

    assert mark(error_of(program).location) == "culprit"


@pytest.mark.parametrize("write", ["index_add_", "index_copy_"])
def test_a_buffer_that_is_only_partly_written_is_blamed(write, empty_holds_nan):
    def program():
        rows = torch.empty(2)  # culprit
        print(getattr(rows, write)(0, torch.tensor([0]), torch.ones(1)).sum())

    finding = error_of(program)
    assert (finding.code, mark(finding.location)) == ("uninitialized-memory", "culprit")
