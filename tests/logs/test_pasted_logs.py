"""Logs as people have them, and what their tracebacks are worth."""

import html
import io
import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsan import logs
from torchsan.render.terminal import finding_text

FRAMES = """\
Traceback (most recent call last):
  File "fit.py", line 70, in <module>
    fit(net)
  File "net.py", line 12, in forward
    picked = table[slots]
             ~~~~~^^^^^^^
"""
HOST = FRAMES + "IndexError: index 12 is out of bounds for dimension 0 with size 10\n"
ASSERTS = "".join(
    f"/src/cuda/Loss.cu:250: reduce: block: [0,0,0], thread: [{thread},0,0] "
    "Assertion `t >= 0 && t < n_classes` failed.\n"
    for thread in range(3)
)
TRIGGERED = "RuntimeError: CUDA error: device-side assert triggered\n"
WARNING = (
    "CUDA kernel errors might be asynchronously reported at some other API call.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)
DEVICE = ASSERTS + FRAMES + TRIGGERED + WARNING


def each_line(form):
    return lambda log: "".join(form.format(line) + "\n" for line in log.splitlines())


def notebook(log):
    cells = [
        {"cell_type": "markdown", "source": ["Last week: loss: nan"]},
        {"cell_type": "code", "outputs": [{"name": "stderr", "text": log.splitlines(True)}]},
    ]
    return json.dumps({"cells": cells}, indent=1)


FORMS = {
    "plain": str,
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 appended to utf-8": lambda log: b"starting\n" + log.encode("utf-16-le"),
    "utf-8 with a mark": lambda log: log.encode("utf-8-sig"),
    "latin-1": lambda log: f"Gr\xf6\xdfe 3\n{log}".encode("latin-1"),
    "colours": lambda log: log.replace("Error", "Error\x1b[0m").replace(" < ", "\x1b[1;31m < "),
    "pasted colours": lambda log: log.replace("Error", "Error^[[0m").replace(" < ", "[1;31m < "),
    "progress bar": lambda log: "\r 3%|▎  | 1/30 [00:01, loss=2.1]" * 20 + log,
    "rank": each_line("[rank3]: {}"),
    "time": each_line("2024-05-01T10:00:00.1234567Z {}"),
    "logger": each_line("(Worker pid=412) ERROR 05-01 10:00:00 [core.py:98] {}"),
    "quoted": lambda log: "It fails:\n\n" + each_line("> > {}")(log) + "\nAny idea?",
    "flattened": lambda log: "Hello, " + " ".join(log.split()) + " Regards",
    "flattened quote": lambda log: " > ".join(log.splitlines()),
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "html": html.escape,
    "json lines": lambda log: "\n".join(json.dumps({"log": n}) for n in log.splitlines(True)),
    "json string": lambda log: json.dumps({"error": log}),
    "notebook": notebook,
    "notebook cut short": lambda log: notebook(log).replace("nan", "")[:-20],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_host_error_in_any_form(explain, form):
    (finding,) = explain(form(HOST)).findings
    place = finding.location
    assert (place.file, place.line, place.source) == ("net.py", 12, "picked = table[slots]")
    assert finding.details.items() >= {"value": 12, "bound": 10, "traceback_reliable": True}.items()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_device_assert_in_any_form(explain, form):
    (finding,) = explain(form(DEVICE)).findings
    assert (finding.code, finding.location) == ("label-out-of-range", None)
    assert finding.details.items() >= {"log_lines": 3, "traceback_reliable": False}.items()
    assert "fit.py" in finding.hint


@pytest.mark.parametrize("width", range(40, 110, 3))
def test_wrapped_lines(explain, width):
    lines = (HOST + DEVICE).splitlines()
    by_mail = "\n> ".join(part for line in lines for part in textwrap.wrap(line, width))
    by_terminal = "\n".join(n[i : i + width] for n in lines for i in range(0, len(n), width))
    for log in (by_mail, by_terminal):
        found = [(f.code, f.details["traceback_reliable"]) for f in explain(log).findings]
        assert found == [("index-out-of-range", True), ("label-out-of-range", False)]


WHOLE_ANSWER = """\
error[label-out-of-range]: a label is out of range for the loss: it is negative, or not below the \
number of classes
  = log line 2: Assertion `t >= 0 && t < n_classes` failed. (3 lines like it)
  = traceback: do not trust it (it ends at net.py:12): a GPU kernel runs after the line that
               launched it has returned, so the error surfaces at some later line
  = aftermath: this only follows from the assert: RuntimeError: CUDA error:
               CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`
  = likely cause: the labels start at 1, or have gaps: map them to 0, 1, 2 and so on
  = or: the last layer has fewer outputs than there are classes: set `out_features` or `num_labels`
  = or: a marker such as -1 or 255 means 'ignore', and is not the loss's `ignore_index`
  = or: the classes are not in dimension 1 of the scores: the loss wants (batch, classes, ...)
  = help: to stop before the kernel runs, with the value, its bound and the line that made it, run:
          `torchsan run fit.py --epochs 3`"""


def test_the_whole_answer(explain):
    cublas = "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`\n"
    (finding,) = explain("$ python fit.py --epochs 3\n" + ASSERTS + FRAMES + cublas).findings
    assert finding_text(finding).plain == WHOLE_ANSWER


OTHER_TRACEBACKS = {
    "ipython": """\
IndexError                                Traceback (most recent call last)
Cell In[4], line 2
----> 2 fit(net)

File ~/work/net.py:12, in Net.forward(self, slots)
     11 def forward(self, slots):
---> 12     picked = table[slots]

File /env/lib/python3.12/site-packages/torch/_tensor.py:40, in wrapped(*args)
---> 40 return f(*args)
""",
    "old ipython": """\
IndexError                                Traceback (most recent call last)
<ipython-input-4-0a1b2c> in <module>
----> 2 fit(net)

~/work/net.py in forward(self, slots)
     11     except KeyError: pass
---> 12     picked = table[slots]
""",
    "rich": """\
╭────── Traceback (most recent call last) ──────╮
│ /data/net.py:12 in forward                    │
│                                               │
│   11 │   def forward(self, slots):            │
│ ❱ 12 │   │   picked = table[slots]            │
╰───────────────────────────────────────────────╯
""",
    "rich, with paths that are too long": """\
╭──────────── Traceback (most recent call last) ─────────────╮
│ /data/a/folder/with/a/name/that/fills/the/line/net.py:12   │
│ in forward                                                 │
│ ❱ 12 │   │   picked = table[slots]                         │
│                                                            │
│ /data/environments/one/lib/python3.12/site-packages/torch/ │
│ _tensor.py:40 in wrapped                                   │
│ ❱ 40 │   return f(*args)                                   │
╰────────────────────────────────────────────────────────────╯
""",
    "colab, copied with its links": """\
[/content/net.py](https://example.org/#) in forward(self, slots)
---> [12](vscode-notebook-cell:?execution_count=4&line=12)     picked = table[slots]
""",
    "pytest": """\
test_net.py:5: in test_fit
    fit(net)
net.py:12: in forward
    picked = table[slots]
E   """,
    "worker": """\
Traceback (most recent call last):
  File "fit.py", line 70, in <module>
    for batch in loader:
IndexError: Caught IndexError in DataLoader worker process 0.
Original """
    + FRAMES,
}


@pytest.mark.parametrize("frames", OTHER_TRACEBACKS.values(), ids=OTHER_TRACEBACKS)
def test_other_kinds_of_traceback(explain, frames):
    place = explain(frames + "IndexError: Target 3 is out of bounds.").findings[0].location
    assert (place.file[-6:], place.line, place.source) == ("net.py", 12, "picked = table[slots]")


def test_the_frames_of_two_ranks_are_kept_apart(explain):
    other = FRAMES.replace("net.py", "sync.py") + "RuntimeError: connection reset\n"
    pairs = zip(HOST.splitlines(), other.splitlines(), strict=True)
    (finding,) = explain("".join(f"[rank1]: {a}\n[rank0]: {b}\n" for a, b in pairs)).findings
    assert (finding.rank, finding.location.file) == (1, "net.py")


def test_an_assert_without_a_message_is_known_by_its_line(explain):
    library = '  File "/env/site-packages/torch_sparse/storage.py", line 70, in __init__\n'
    log = f"{FRAMES}{library}    assert int(col.max()) < N\n    ^^^^^^\nAssertionError\n"
    (finding,) = explain(log).findings
    assert (finding.code, finding.location.file) == ("edge-out-of-range", "net.py")


def test_an_earlier_traceback_is_not_borrowed(explain):
    log = FRAMES + "KeyError: 'a'\nIndexError: Target 3 is out of bounds."
    assert explain(log).findings[0].location is None


@pytest.mark.parametrize(
    ("log", "reliable"),
    [
        ("$ CUDA_LAUNCH_BLOCKING=1 python fit.py\n" + ASSERTS + FRAMES + TRIGGERED, True),
        (ASSERTS + FRAMES + TRIGGERED + "Compile with `TORCH_USE_CUDA_DSA` to enable", True),
        (DEVICE + "With CUDA_LAUNCH_BLOCKING=1:\n" + ASSERTS + FRAMES + TRIGGERED, True),
        ("I set CUDA_LAUNCH_BLOCKING=1, too late.\n" + DEVICE, False),
        ("CUDA_LAUNCH_BLOCKING=0\n" + ASSERTS + FRAMES + TRIGGERED, False),
        (ASSERTS + FRAMES + TRIGGERED + "Should I try CUDA_LAUNCH_BLOCKING=1?", False),
        (DEVICE + ASSERTS + FRAMES + TRIGGERED, False),
        (FRAMES + TRIGGERED + ASSERTS, False),
    ],
)
def test_a_traceback_is_trusted_only_with_blocking_launches(explain, log, reliable):
    (finding,) = explain(log).findings
    assert finding.details["traceback_reliable"] is reliable
    assert (finding.location is not None) is reliable


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: cuda runtime error (59) : device-side assert triggered at THCStorage.c:32",
        "RuntimeError: Triton Error [CUDA]: device-side assert triggered",
        "RuntimeError: HIP error: device-side assert triggered",
        "Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation",
    ],
)
def test_an_assert_whose_lines_are_missing(explain, error):
    (finding,) = explain(FRAMES + error).findings
    assert (finding.code, finding.details["traceback_reliable"]) == ("device-assert", False)


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
    ],
)
def test_a_gpu_error_without_an_assert_is_not_taken_for_one(explain, error):
    advice = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    launcher = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: fit.py FAILED"
    report = explain(f"{FRAMES}{error}\n{WARNING}{advice}{launcher}")
    assert not report.findings
    assert report.unseen[0].endswith(error)


def test_several_faults_come_in_the_order_of_the_log(explain):
    title = "Help: index 12 is out of bounds for dimension 0 with size 10\n"
    elsewhere = HOST.replace("line 12", "line 30")
    log = title + "loss 0.5\nloss nan\n" + HOST * 2 + DEVICE + elsewhere
    assert [(f.code, f.details["log_line"]) for f in explain(log).findings] == [
        ("nan-loss", 3),
        ("index-out-of-range", 10),
        ("label-out-of-range", 18),
        ("index-out-of-range", 36),
    ]


def test_a_logged_loss_takes_the_script_from_a_later_crash(explain):
    assert explain("loss nan\n" + HOST).findings[0].hint.endswith("`torchsan run fit.py`")


def test_a_second_try_on_the_cpu_is_a_finding_of_its_own(explain):
    findings = explain(DEVICE + FRAMES + "IndexError: Target 3 is out of bounds.").findings
    assert [finding.details["traceback_reliable"] for finding in findings] == [False, True]


def test_anomaly_mode_is_blamed_on_the_forward_line(explain):
    forward = (
        "UserWarning: Error detected in AcosBackward0. Traceback of forward call that caused it:\n"
        '  File "angle.py", line 4, in between\n    return cosine.acos()\n'
    )
    error = "RuntimeError: Function 'AcosBackward0' returned nan values in its 0th output."
    (finding,) = explain(forward + FRAMES + error).findings
    assert (finding.location.file, finding.phase) == ("angle.py", "backward")
    assert finding.hint.endswith("`torchsan run fit.py`")


PIECES = [*DEVICE.split(), *HOST.splitlines(), "\n", "\r", " ", "loss", ": ", "nan", "1e999", ","]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=60).map("".join))
def test_any_text_gets_an_answer(log):
    report = logs.read(io.BytesIO(("." * 10_000 + "\n" + log).encode()))
    assert report.findings or report.unseen
    assert json.loads(report.to_json())["schema"] == 1


@pytest.mark.parametrize(
    ("line", "call", "words"),
    [
        ("x = self.words(ids)", "return torch.embedding(weight, input)", "for an embedding"),
        ("x = self.wpe(places)", "return torch.embedding(weight, input)", "position"),
        ("x = pick(embedded)", "return embedded.gather(1, slots)", "`gather`"),
    ],
)
def test_gathers_assert_under_an_embedding_is_the_embeddings(line, call, words):
    log = (
        "+ CUDA_LAUNCH_BLOCKING=1 python fit.py\n"
        "/src/cuda/ScatterGatherKernel.cu:163: operator(): block: [0,0,0], thread: [1,0,0] "
        "Assertion `idx_dim >= 0 && idx_dim < index_size` failed.\n"
        "Traceback (most recent call last):\n"
        f'  File "net.py", line 12, in forward\n    {line}\n'
        f'  File "lib.py", line 40, in call\n    {call}\n'
        "RuntimeError: CUDA error: device-side assert triggered\n"
    )
    (finding,) = logs.read(io.BytesIO(log.encode())).findings
    assert words in finding.message
