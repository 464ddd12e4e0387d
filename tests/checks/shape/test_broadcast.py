import pytest
from support import mark

DATA = """
x, y = rand(8, 3), rand(8)
head = nn.Linear(3, 1)
column = head(x)
"""
FAULTY = [
    "((column - y) ** 2).mean()  # culprit",
    "F.mse_loss(column, y)  # culprit",
    "nn.L1Loss()(column.squeeze(), y.unsqueeze(1))  # culprit",
    "F.smooth_l1_loss(column, y, reduction='none').sum()  # culprit",
    "(x.argmax(1, keepdim=True) == y.long()).sum().item()  # culprit",
    "target = y + 0.9 * column.detach()  # culprit\nF.huber_loss(column, target)",
    "error = y - column  # culprit\ntorch.maximum(0.9 * error, -0.1 * error).mean()",
    "gap = column - y  # culprit\n(gap.abs() / y.abs()).mean()",
    "p = column.sigmoid()\n(y * p.log() + (1 - y) * (1 - p).log()).mean()  # culprit",
    "torch.distributions.Normal(column, 1.0).log_prob(y).mean()  # culprit",
    "(rand(4, 1, 5, 6).sigmoid() * rand(4, 5, 6)).sum()  # culprit",
    "(column - y).flatten().norm()  # culprit",
    "(torch.where(y > 0.5, column, -column)).mean()  # culprit",
    "(x.gather(1, randint(3, (8,)).unsqueeze(1)) * y).mean()  # culprit",
    "labels = y.view(-1, 1)\nfor a, b in DataLoader(TensorDataset(x, labels), batch_size=4):\n"
    "    (head(a).squeeze() - b).abs().mean()  # culprit",
]
HEALTHY = [
    "((column.squeeze(1) - y) ** 2).mean()",
    "(y[:, None] - rand(8)).relu().mean()",
    "(y.view(-1, 1).exp() > rand(8)).float().mean()",
    "(column.squeeze(1)[:, None] - y).mean()",
    "(column - column.flatten()).abs().mean()",
    "(column - column.T).abs().mean()",
    "(column - y).abs().min(1).values.mean()",
    "(column - y).exp().sum(1).log().mean()",
    "((column - y) * torch.eye(8)).sum()",
    "z = rand(8, 3)\n((x * x).sum(1, keepdim=True) + (z * z).sum(1) - 2 * x @ z.T).exp().mean()",
    "(column * nn.Parameter(rand(8))).sin().mean()",
    "(column - rand(5)).mean()",
    "(column[:1] - y[:1]).mean()",
    "((column - y) ** 2).mean()  # torchsan: ignore[shape]",
]


@pytest.mark.parametrize("line", FAULTY)
def test_a_column_against_a_vector_warns_at_its_line(findings, line):
    (finding,) = findings(DATA + line)
    assert (finding.code, finding.severity) == ("silent-broadcast", "warning")
    assert mark(finding.location) == "culprit"


@pytest.mark.parametrize("line", HEALTHY)
def test_pairs_that_are_meant_are_silent(findings, line):
    assert findings(DATA + line) == []


def test_the_origin_is_the_layer_with_one_output(findings):
    (finding,) = findings(DATA + FAULTY[0])
    assert finding.origin.source == "head = nn.Linear(3, 1)"
    assert (finding.details["shape"], finding.details["other_shape"]) == ([8, 1], [8])


def test_a_function_of_the_programs_is_no_loss_of_torchs_for_its_name(findings, tmp_path):
    file = tmp_path / "functional.py"
    file.write_text("def ranking_loss(a, b):\n    return (a[:, None] - b).relu().mean()\n")
    source = f"import runpy\nrunpy.run_path({str(file)!r})['ranking_loss'](rand(8), rand(8))"
    assert findings(source) == []
