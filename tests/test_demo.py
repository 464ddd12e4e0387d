"""`make demo` finds the three faults of the translation model, and its fixes work."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_each_fault_is_found_and_then_fixed():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout
    plain, nan, too_long, dropout, fixed = re.split(r"^\d\. ", done.stdout, flags=re.MULTILINE)[1:]

    assert "loss nan" in plain and "IndexError: index out of range in self" in plain

    assert "loss nan" not in nan
    assert re.search(r"\d+ \| +weights = scores.softmax", nan)
    assert "encoder.attention" in nan

    assert "index 12 is out of range for an embedding with 12 rows" in too_long
    assert "steps = torch.arange" in too_long and "position table" in too_long

    assert "warning[" in dropout and "model.eval()" in dropout

    assert "no findings" in fixed
    assert float(re.search(r"validation loss (\S+)", fixed)[1]) < 1
