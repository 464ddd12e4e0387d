"""What cannot be seen still runs, with the same result, and the closing line says so."""

import pytest
import torch
from support import error_of, mark
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 64).view(1, 1, 4, 16)


def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def pick(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return x.flatten()[ids]


@pytest.mark.parametrize(
    ("words", "program"),
    [
        ("compiled regions", lambda: torch.compile(halve, backend="aot_eager")(X)),
        ("scripted functions", lambda: torch.jit.script(halve)(X)),
        ("tensor subclass TwoTensor", lambda: halve(TwoTensor(X, X)).a),
        ("flex_attention", lambda: flex_attention(X, X, X, lambda score, *_: score * 2)),
        ("cond", lambda: torch.cond(X.sum() > 5, halve, torch.cos, (X,))),
    ],
)
def test_it_runs_and_is_named(words, program, capsys):
    with torchsan.guard() as run:
        result = program()
    assert words in capsys.readouterr().err.partition("not checked: ")[2]
    assert torch.equal(result, program())
    assert run.findings == []


def test_a_fault_in_a_scripted_function_is_blamed_on_its_call():
    scripted = torch.jit.script(pick)
    finding = error_of(lambda: scripted(X, torch.tensor([64])))  # culprit
    assert (finding.details["value"], mark(finding.location)) == (64, "culprit")


def test_tracing_records_none_of_the_checks():
    from torch.fx.experimental.proxy_tensor import make_fx

    def traced():
        arguments = X, torch.tensor([3])
        return make_fx(pick)(*arguments).code, str(torch.export.export(torch.nn.Tanh(), (X,)).graph)

    with torchsan.guard():
        checked = traced()
    assert checked == traced()
