"""A loss that PyTorch adds up in another order under a dispatch mode keeps its plain bits."""

import pytest
import torch
import torch.nn.functional as F
from support import error_of, findings_of, mark
from sweeping import same_bits
from torch.utils.flop_counter import FlopCounterMode

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = torch.Generator().manual_seed(0)
WEIGHT = torch.rand(7, generator=RANDOM)
SCORES = torch.randn(12, 500, 7, generator=RANDOM)
LABELS = torch.randint(-1, 7, (12, 500), generator=RANDOM)


def smoothed(scores, labels):
    return F.cross_entropy(scores, labels, WEIGHT, ignore_index=-1, label_smoothing=0.1)  # culprit


def losses_and_gradients():
    scores = SCORES.clone().requires_grad_(not torch.is_inference_mode_enabled())
    losses = torch.stack(list(map(smoothed, scores, LABELS)))
    return losses, losses.requires_grad and torch.autograd.grad(losses.sum(), scores)


def test_these_inputs_show_the_other_order():
    with FlopCounterMode(display=False):
        under_a_mode = losses_and_gradients()
    assert not same_bits(losses_and_gradients(), under_a_mode)


@pytest.mark.parametrize(
    "context",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_the_bits_are_the_plain_ones(context):
    with context():
        plain = losses_and_gradients()
    with torchsan.guard(), context():
        assert same_bits(plain, losses_and_gradients())


@pytest.mark.parametrize(
    "transform",
    [
        lambda: torch.vmap(smoothed, (0, None))(SCORES, LABELS[0]),
        lambda: torch.func.grad(smoothed)(SCORES[0], LABELS[0]),
        lambda: torch.compile(smoothed, backend="aot_eager", fullgraph=True)(SCORES[0], LABELS[0]),
        lambda: torch.jit.trace(smoothed, (SCORES[0], LABELS[0]))(SCORES[1], LABELS[1]),
    ],
    ids=["vmap", "grad", "compile", "trace"],
)
def test_transforms_still_work(transform):
    with torchsan.guard() as run:
        checked = transform()
    assert run.findings == []
    torch.testing.assert_close(checked, transform())


@pytest.mark.parametrize(("label", "code"), [(7, "label-out-of-range"), (-1, "nothing-to-average")])
def test_its_faults_are_still_seen(label, code):
    scores = SCORES[0].clone().requires_grad_()
    finding = error_of(lambda: smoothed(scores, torch.full((500,), label)).backward())
    assert (finding.code, mark(finding.location)) == (code, "culprit")


def test_the_opening_of_watch_keeps_them_too(run):
    outcome = run(
        """
        import torch
        torch.manual_seed(0)
        print(torch.linalg.svdvals(torch.randn(30, 30)).tolist())
        """,
        "--level=watch",
    )
    matrix = torch.randn(30, 30, generator=torch.Generator().manual_seed(0))
    assert outcome.stdout.strip() == str(torch.linalg.svdvals(matrix).tolist())


def test_a_guard_with_fix_can_open_inside():
    def program():
        with torchsan.guard(fix=True):
            smoothed(SCORES[0], LABELS[0].int())
        losses_and_gradients()

    assert [finding.severity for finding in findings_of(program)] == ["note"]
