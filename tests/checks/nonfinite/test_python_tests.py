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
    "with a keyword": ("np.nan_to_num((torch.zeros(()) / 0).item(), nan=1.0)", []),
    "around another call": ("math.fabs((torch.zeros(2) / 0).mean().item())", ["error"]),
    "by pandas": (f"{READ}\npd.Series([1, value]).dropna()", []),
    "by a comparison with itself": (f"{READ}\nvalue != value", ["warning"]),
    # Python 3.12 and 3.13 have other instructions for these uses of local variables.
    "after a loop": (f"{READ}\ndef f():\n  for x in [value]: pass\n  x != x\nf()", ["warning"]),
    "in a comprehension": (f"{READ}\n[each for each in [value] if each == each]", ["warning"]),
    "after another local": (f"{READ}\n(lambda a, b: max(a, b != b))(0, value)", ["warning"]),
    "by a comparison with another": (f"{READ}\n(lambda a, b: max(b, b != a))(0, value)", ["error"]),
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
