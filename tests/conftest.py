import contextlib
import gc
import io
import os
import sys

import pytest
from jobs import job, launch, ranks  # noqa: F401 (fixtures)

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("DGLBACKEND", "pytorch")
# Inductor would first compile a probe for each vector extension, and headers for many kernels.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")

UNSHARED = ("pristine", "slow")
"""Under these markers, as for users, each guard sets its own kernel overrides."""

NO_DGL = sys.version_info >= (3, 12)
"""DGL has no wheel for these Pythons, so the tests that import it are left out."""
if NO_DGL:
    collect_ignore = [
        "api/test_check_graph.py",
        "checks/graph/test_dgl.py",
        "checks/graph/test_graph_preflight.py",
        "checks/graph/test_properties.py",
        "repro/test_graphs.py",
    ]


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run on the simulated accelerator")


def pytest_configure(config):
    if config.getoption("--simulated"):
        import simulated

        simulated.install()


@pytest.fixture(autouse=True)
def _default_device(request):
    """With `--simulated`, a test that names no device runs on that one."""
    if not request.config.getoption("--simulated"):
        yield
        return
    import simulated
    import torch

    simulated.reset()
    names_one = "device" in request.fixturenames or request.node.get_closest_marker("simulated")
    with contextlib.nullcontext() if names_one else torch.device(simulated.NAME):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not item.config.getoption("--simulated"):
        pytest.skip("runs in the process that test_on_simulated.py starts")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if NO_DGL and error.name == "dgl":
            pytest.skip("needs DGL")
        raise


class KeptOverrides(contextlib.ExitStack):
    """Holds on to the kernel overrides that every guard sets, which is most of its start-up."""

    held = False

    def hold(self):
        import torch

        import torchsan
        from torchsan.core import patches

        shared, impl, kernels = patches.shared, torch.library.Library.impl, []

        def impl_and_noted(library, op, *args, **kwargs):
            kernels.append(op)
            impl(library, op, *args, **kwargs)

        @contextlib.contextmanager
        def shared_and_kept(install):
            before = len(kernels)
            with shared(install):
                if len(kernels) > before:
                    self.enter_context(shared(install))
                yield

        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()):
            patch.setattr(patches, "shared", shared_and_kept)
            patch.setattr(torch.library.Library, "impl", impl_and_noted)
            with torchsan.guard("watch"):  # It sets none that `full` does not.
                pass
        self.held = True

    def release(self):
        self.close()
        self.held = False


@pytest.fixture(scope="session")
def kept_overrides():
    with KeptOverrides() as kept:
        yield kept


@pytest.fixture(autouse=True)
def _overrides(request, kept_overrides):
    # What a test patches, such as `OpLog.defer_on_cpu`, may change which overrides are set.
    if "monkeypatch" in request.fixturenames or any(map(request.node.get_closest_marker, UNSHARED)):
        kept_overrides.release()
    elif "torch" in sys.modules and not kept_overrides.held:
        kept_overrides.hold()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The libraries hold millions of objects, and each garbage collection would visit them.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def run(tmp_path):
    """Run source text as `torchsan run OPTIONS program.py` in a process of its own."""
    from support import run_program

    return lambda source, *options, **how: run_program(tmp_path, source, *options, **how)
