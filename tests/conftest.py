import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("DGLBACKEND", "pytorch")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def run(tmp_path):
    """Run source text as `torchsan run OPTIONS program.py` in a new process."""
    from support import run_program

    return lambda source, *options, **how: run_program(tmp_path, source, *options, **how)
