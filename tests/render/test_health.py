"""The view of a run's health, from a real run and from stored reports of any form."""

import json

import pytest

from torchsan.findings import Finding, Report
from torchsan.render import health
from torchsan.render.html import to_html

PROGRAM = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[1].parameters()}]
optimizer = torch.optim.SGD(groups, lr=1e-4)
for step in range(140):
    model(torch.ones(2, 4)).sum().backward()
    old = model[1].weight.detach().clone()
    optimizer.step()
    if step == 0:
        print(((model[1].weight - old).norm() / old.norm()).item())
"""


def test_a_run_is_recorded_from_its_start_and_its_finding_is_marked(run, tmp_path):
    outcome = run(PROGRAM, "--level", "watch", "--report", "page.html")
    rows = outcome.report["series"]["training"]
    assert [row["step"] for row in rows] == list(range(0, 140, 2))
    assert rows[0]["lr"] == 1e-4
    assert rows[0]["update_ratios"] == pytest.approx({"0": 0, "1": float(outcome.stdout)}, rel=0.01)
    page = (tmp_path / "page.html").read_text()
    assert all(f"{title} by step" in page for title in ("Loss", "Gradient norm", "Learning rate"))
    assert "step 16: <code>gradients-not-zeroed</code>" in page


def report_of(rows, **fields):
    return Report(series={"training": rows}, **fields)


def test_cells_and_marks_lie_at_their_steps():
    ratios = [1e-2, 1e-2, 0, 2e-5, 2e-5]
    rows = [{"step": 10 * n, "update_ratios": {"head": each}} for n, each in enumerate(ratios)]
    finding = Finding("untrained-weights", "training", "warning", "", "", step=30)
    (panel,) = health.panels(report := report_of(rows, findings=(finding,)))
    assert panel.layers == [
        health.Layer("head", [(0, 0.5, 5), (0.5, 0.25, 0), (0.75, 0.25, 2)], "2.0e-05")
    ]
    assert [panel.place(mark.step) for mark in health.marks(report)] == [0.75]


def test_each_optimizer_has_its_own_curves():
    rows = [{"step": step, "optimizer": step % 2, "loss": 1 + step % 2} for step in range(6)]
    assert [panel.title for panel in health.panels(report_of(rows))] == [
        "Optimizer 1",
        "Optimizer 2",
    ]


def test_the_nan_that_ended_the_run_is_shown():
    rows = [{"step": step, "loss": 1.0} for step in (0, 4)]
    assert "nan at step 5" in to_html(report_of(rows, history=({"step": 5, "loss": "nan"},)))


@pytest.mark.parametrize("odd", [None, 3, "x", [], {"<b>": "x"}, {"<b>": -1}, {"<b>": "nan"}])
def test_odd_stored_values_give_a_page_and_no_markup(odd):
    rows = [odd, {"step": odd}] + [{"step": n, "lr": odd, "update_ratios": odd} for n in (0, 1)]
    stored = json.dumps({"schema": 1, "findings": [], "series": {"training": rows}})
    assert "<b>" not in to_html(Report.from_json(stored))
