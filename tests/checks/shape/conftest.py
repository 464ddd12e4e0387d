import contextlib
import itertools
import runpy
import textwrap
import warnings

import pytest
import torch

import torchsan

HEAD = """\
import numpy as np
import torch
from torch import nn, rand, randint
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
"""


@pytest.fixture
def findings(tmp_path):
    """Run source text under a guard, as a file, and give what was found."""
    numbers = itertools.count()

    def run(source, **settings):
        file = tmp_path / f"program{next(numbers)}.py"
        file.write_text(HEAD + textwrap.dedent(source))
        torch.manual_seed(0)
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(torchsan.SanitizerError),
            torchsan.guard(**settings) as checked,
        ):
            runpy.run_path(str(file))
        return checked.findings

    return run
