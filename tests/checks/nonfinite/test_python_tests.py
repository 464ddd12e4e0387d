"""A test on a Python number excuses a NaN only if it has run, and on a non-finite value."""

import math
import runpy

import numpy as np
import pytest

import torchsan

HEAD = """
import math, numpy as np, pandas as pd, torch
from math import isnan as is_missing
def update():
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
value = 0
"""
READ = "value = (torch.zeros(()) / 0).item()"
TEST = "math.isnan(value)"
PROGRAMS = {
    "below": (f"{READ}\n{TEST}", []),
    "above": (f"{TEST}\n{READ}", ["error"]),
    "on another value": (f"{READ}\nmath.isnan(1.0)", ["error"]),
    "in a helper": (f"def tidy(): {TEST}\n{READ}\ntidy()", []),
    "in a helper that never runs": (f"def tidy(): {TEST}\n{READ}", ["error"]),
    "in a string": (f"{READ}\nprint('np.nanmean', {TEST!r})", ["error"]),
    "in the caller": (f"def read():\n  global value\n  {READ}\nread()\n{TEST}", []),
    "under another name": (f"{READ}\nis_missing(value)", []),
    "some updates later": (f"{READ}\nupdate()\nupdate()\nnp.nanmean([1, value])", []),
    "in one expression": ("math.isfinite(float((torch.zeros(2) / 0).mean()))", []),
    "around a helper": (f"def read():\n  {READ}\n  return value\nnp.isnan(read())", []),
    "around another call": ("math.fabs((torch.zeros(2) / 0).mean().item())", ["error"]),
    "by pandas": (f"{READ}\npd.Series([1, value]).dropna()", []),
    "by a comparison with itself": (f"{READ}\nvalue != value", ["warning"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdict(name, tmp_path):
    source, severities = PROGRAMS[name]
    file = tmp_path / "program.py"
    file.write_text(f"{HEAD}{source}\n")
    plain = math.isnan, np.isnan
    with torchsan.guard(keep_going=True) as run:
        runpy.run_path(str(file))
    assert [finding.severity for finding in run.findings] == severities
    assert math.isnan is plain[0] and np.isnan is plain[1]
