"""Each code's fixed example follows the printed hint, and then trains to a sane loss."""

import ast
import contextlib
import itertools
import re
import runpy

import pytest
import torch
from hints import follows
from support import sampled, settings_from
from torch.overrides import TorchFunctionMode

import torchsan
from torchsan.findings import catalogue

pytestmark = pytest.mark.filterwarnings("ignore")
CODES = {
    name: entry for name, entry in catalogue.codes().items() if not entry.log and entry.ranks == 1
}
STEPS = 10
LARGEST = 1e4
"""Of a loss, a gradient or a result. A divisor that is clamped at 1e-8 gives 1e7 or more."""


class Training(TorchFunctionMode):
    """Makes an example a training step: its leaves keep their values from one run to the next."""

    def __init__(self):
        super().__init__()
        self.values, self.leaves, self.losses, self.results = [], [], [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.backward:
            self.losses.append(args[0].sum().item())
        elif isinstance(result, torch.Tensor):
            if result.is_floating_point() and not result.is_meta:
                self.results[:] = [result.detach()]
            if (kwargs or {}).get("requires_grad"):
                if len(self.leaves) < len(self.values):
                    result.data.copy_(self.values[len(self.leaves)])
                self.leaves.append(result)
        return result

    def update(self):
        gradients = [torch.zeros(()) if leaf.grad is None else leaf.grad for leaf in self.leaves]
        assert all(each.abs().le(LARGEST).all() for each in gradients)
        steps = zip(self.leaves, gradients, strict=True)
        self.values = [leaf.detach() - 0.01 * gradient.clamp(-1, 1) for leaf, gradient in steps]
        self.leaves = []


def losses_of(source, folder, **settings):
    """An example with no loss gets one: a weight learns to scale its last result to 1."""
    file = folder / "fixed.py"
    file.write_text(source)
    has_loop = any(isinstance(node, ast.For) for node in ast.walk(ast.parse(source)))
    training, weight = Training(), torch.zeros((), requires_grad=True)
    with torchsan.guard(**settings) as run:
        for _ in range(1 if has_loop else STEPS):
            torch.manual_seed(0)
            with training:
                runpy.run_path(str(file), run_name="__main__")
            training.update()
        losses = training.losses
        if not losses:
            result = training.results[0].to_dense().float() if training.results else torch.ones(1)
            features = result[result.abs() < torch.finfo(torch.float16).max]  # Not the masks.
            assert result.isfinite().all()
            assert result.le(LARGEST).all()
            optimizer = torch.optim.Adam([weight], lr=0.01 / max(1, features.abs().max().item()))
            for _ in range(STEPS):
                optimizer.zero_grad()
                loss = (weight * features - 1).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
    assert run.findings == []
    return losses


def hint_of(entry, folder):
    file = folder / "faulty.py"
    file.write_text(entry.faulty)
    torch.manual_seed(0)
    with contextlib.suppress(Exception), torchsan.guard(**settings_from(entry.options)) as run:
        runpy.run_path(str(file), run_name="__main__")
    return next(finding.hint for finding in run.findings if finding.code == entry.name)


@pytest.fixture(autouse=True)
def _restored():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", sampled(CODES, 6))
def test_the_example_follows_its_hint_and_then_trains(name, tmp_path):
    entry = CODES[name]
    hint = hint_of(entry, tmp_path)
    assert follows(entry, hint), f"`fixed` does not follow this; see tests/hints.py: {hint}"
    losses = losses_of(entry.fixed, tmp_path, **settings_from(entry.options))
    assert all(abs(loss) < LARGEST for loss in losses), losses


RELATIVE_ERROR = """
import torch
forecast = torch.full((3,), 50.0, requires_grad=True)
d = torch.tensor([60.0, 0.0, 55.0], dtype=torch.DTYPE)
x = (forecast.to(d.dtype) - d).abs() * KEEP
(EXPRESSION).float().mean().backward()
"""
ROOT_OF = """
import torch
x = torch.tensor([0.5, VALUE], dtype=torch.DTYPE, requires_grad=True)
optimizer = torch.optim.SGD([x], lr=0)
(EXPRESSION).float().sub(1).abs().mean().backward()
optimizer.step()
"""
EDGES = {
    "x / d": (RELATIVE_ERROR.replace("KEEP", "1"), "x / d", "{}"),
    "0 / 0": (RELATIVE_ERROR.replace("KEEP", "(d > 0)"), "x / d", "x / {}"),
    "log of 0": (ROOT_OF.replace("VALUE", "0"), "x.log()", "{}"),
    "root below 0": (ROOT_OF.replace("VALUE", "-1e-6"), "x.sqrt()", "{}"),
    "root of 0": (ROOT_OF.replace("VALUE", "0"), "x.sqrt()", "{}"),
    "acos of 1": (ROOT_OF.replace("VALUE", "1"), "x.acos()", "{}.acos()"),
    "logit of 1": (ROOT_OF.replace("VALUE", "1"), "x.logit()", "{}.logit()"),
    "log far below 0": (ROOT_OF.replace("VALUE", "-3"), "x.log()", "{}.log()"),
}


@pytest.mark.parametrize(
    ("name", "dtype"), sampled(itertools.product(EDGES, ["float32", "float16", "bfloat16"]), 4)
)
def test_a_hints_code_works_to_the_letter_in_each_dtype(name, dtype, tmp_path):
    program, wrong, place = EDGES[name]
    program = program.replace("DTYPE", dtype).replace(
        "import torch", "import torch\nF = torch.nn.functional"
    )
    with pytest.raises(torchsan.SanitizerError) as caught, torchsan.guard():
        exec(program.replace("EXPRESSION", wrong), {})
    code = re.search(r"`([^`]*\b[xdp]\b[^`]*)`", caught.value.finding.hint)[1]
    fixed = program.replace("EXPRESSION", place.format(re.sub(r"\bp\b", "x", code)))
    assert max(map(abs, losses_of(fixed, tmp_path))) < 100


def test_a_clamped_divisor_would_not_pass(tmp_path):
    program = EDGES["x / d"][0].replace("DTYPE", "float32")
    with pytest.raises(AssertionError):
        losses_of(program.replace("EXPRESSION", "x / d.clamp(min=1e-8)"), tmp_path)
