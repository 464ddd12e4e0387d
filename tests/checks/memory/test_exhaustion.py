"""Out of memory: on the host for real, and on a device from the allocator's message."""

import re
import sys

import pytest
import torch
from support import both_levels, cli, error_of, mark, sampled
from torch import nn

from torchsan.logs import allocations

GIB = 1 << 30


def message(request, free, process, allocated, unused, others=""):
    return (
        f"CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacity of 16.00 GiB "
        f"of which {free} is free. {others}Including non-PyTorch memory, this process has {process} "
        f"memory in use. Of the allocated memory {allocated} is allocated by PyTorch, and {unused} is "
        "reserved by PyTorch but unallocated."
    )


SHARED = message(
    "64.00 MiB",
    "9.00 MiB",
    "2.00 GiB",
    "1.50 GiB",
    "8.00 MiB",
    "Process 77 has 13.90 GiB memory in use. ",
)
MESSAGES = [
    ("full", message("512.00 MiB", "100.00 MiB", "15.90 GiB", "15.10 GiB", "200.00 MiB")),
    ("request", message("74.51 GiB", "14.00 GiB", "2.00 GiB", "1.50 GiB", "0 bytes")),
    ("fragmentation", message("1.00 GiB", "300.00 MiB", "15.70 GiB", "10.00 GiB", "5.20 GiB")),
    ("other-process", SHARED),
    ("other-process", SHARED.replace(" of ", " of\n> ")),
    (
        "fragmentation",
        "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; 9.00 GiB "
        "already allocated; 500.00 MiB free; 14.50 GiB reserved in total by PyTorch)",
    ),
    (
        "full",  # In a container, the process does not know itself by its id.
        "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacty of 16.00 GiB of "
        "which 0 bytes is free. Process 5 has 15.99 GiB memory in use. Of the allocated memory "
        "15.00 GiB is allocated by PyTorch, and 10.00 MiB is reserved by PyTorch but unallocated.",
    ),
    ("unknown", "CUDA error: out of memory"),
]


@pytest.mark.parametrize(("cause", "text"), MESSAGES)
def test_the_figures_give_the_cause(cause, text):
    assert allocations.read(text).cause == cause


def test_explain_reads_the_figures(tmp_path):
    log = f"torch.OutOfMemoryError: {SHARED}\n"
    [finding] = cli(tmp_path, "explain", "--report", "report.json", "-", stdin=log).findings
    assert finding["code"] == "out-of-memory"
    assert "hold 13.99 GiB of its 16 GiB, most of all process 77" in finding["message"]


@pytest.mark.parametrize(("cause", "text"), sampled(MESSAGES[:4], 1))
def test_a_device_error_in_a_run(cause, text):
    def program():
        raise torch.OutOfMemoryError(text)

    finding = error_of(program)
    assert (finding.details["cause"], finding.details["allocator"]["capacity"]) == (cause, 16 * GIB)


@both_levels
def test_one_huge_request(level):
    def program():
        model = nn.Linear(512, 512)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(512)).sum().backward()
        optimizer.step()
        points = torch.zeros(1).expand(1 << 24)
        return points[:, None] - points  # culprit

    finding = error_of(program, level=level)
    assert (finding.details["cause"], mark(finding.location)) == ("request", "culprit")
    assert "[16777216, 1], [16777216]" in finding.label
    [split] = (remark.text for remark in finding.remarks if remark.title == "in use")
    # Other test modules hold a few weights too.
    for part in (
        r"1\.0\d+ MiB of weights",
        "1.002 MiB of gradients",
        "2.004 MiB of optimizer state",
    ):
        assert re.search(part, split)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@both_levels
def test_a_leak_that_fills_the_host(run, level):
    source = """
        import resource, torch
        torch.set_num_threads(1)
        layer, scores = torch.nn.Linear(1, 4096), []
        layer(torch.ones(2, 1)).relu().mean()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20), -1))
        for _ in range(100):
            hidden = layer(torch.ones(2048, 1)).relu()  # origin
            scores.append(hidden.mean())  # culprit
    """
    outcome = run(source, "--level", level)
    [finding] = outcome.alarms
    assert (outcome.status, finding["details"]["cause"]) == (66, "leak")
    assert (mark(finding["location"]), mark(finding["origin"])) == ("culprit", "origin")


@pytest.mark.slow
def test_a_killed_worker(run):
    source = """
        import os, signal, torch
        def collate(samples):
            os.kill(os.getpid(), signal.SIGKILL)
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate))
    """
    assert [finding["code"] for finding in run(source).alarms] == ["loader-worker-killed"]


def test_the_page_plots_memory(run, tmp_path):
    source = """
        import torch
        layer, kept = torch.nn.Linear(1, 1024), []
        optimizer = torch.optim.SGD(layer.parameters())
        for _ in range(33):
            kept.append(layer(torch.ones(256, 1)))
            kept[-1].mean().backward()
            optimizer.step()
    """
    first, *_, last = run(source, "--report", "page.html").report["series"]["memory"]
    assert (last["turn"], last["step"]) == (32, 31)
    assert last["host"] - first["host"] == pytest.approx(31 << 20, rel=0.1)
    assert "Host memory in MiB, by step" in (tmp_path / "page.html").read_text()
