"""Every row of the table, through a guard."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from checks.index.rows import ROWS
from support import error_of, findings_of
from torch.utils._python_dispatch import TorchDispatchMode

import torchsan
import torchsan.checks.index
from torchsan.core.preconditions import table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
T, zeros = torch.tensor, torch.zeros
NONE = torch.zeros(0, dtype=torch.long)


@each_device
@each_row
def test_a_faulty_call_is_found_and_the_device_lives_on(row, device):
    if (row.name, device) == ("first offset", "cuda"):
        pytest.skip("CUDA does not read it")
    for grad_mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with grad_mode():
            finding = error_of(lambda: row.faulty(device))
        assert (finding.code, finding.family) == (row.code, "index")
        assert (finding.details["value"], finding.details.get("bound")) == (row.value, row.bound)
        assert finding.location.file.endswith(("rows.py", "test_rows.py"))
        assert finding.hint
        assert torch.ones(2, device=device).sum().item() == 2


@each_device
@each_row
def test_a_healthy_call_is_silent_and_gives_the_same_result(row, device):
    results = []

    def program():
        torch.manual_seed(0)
        results.append(row.healthy(device))
        if results[-1] is not None and results[-1].requires_grad:
            results[-1].sum().backward()

    program()
    assert findings_of(program) == []
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("row", [row for row in ROWS if row.cpu_raises], ids=lambda row: row.name)
def test_the_error_has_the_class_and_the_text_of_the_plain_one(row):
    with pytest.raises((IndexError, RuntimeError)) as plain:
        row.faulty()
    with pytest.raises(plain.type) as guarded, torchsan.guard():
        row.faulty()
    assert str(guarded.value) == str(plain.value)


class LastCall(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in table():
            self.call = op, args, kwargs or {}
        return op(*args, **kwargs or {})


def out_forms(op):
    inputs = [(each.name, each.type) for each in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        form = getattr(op.overloadpacket, name)
        arguments = form._schema.arguments
        outs = [each.name for each in arguments if each.is_out]
        if outs and [(each.name, each.type) for each in arguments if not each.is_out] == inputs:
            yield form, outs


def test_every_out_form_is_checked():
    checked = set()
    for row in ROWS:
        if not row.cpu_raises or row.name.startswith(("one_hot", "ctc", "take_along_dim")):
            continue
        with LastCall() as last, pytest.raises((IndexError, RuntimeError)), torch.no_grad():
            row.faulty()
        op, args, kwargs = last.call
        dtype = (
            torch.long if op.overloadpacket.__name__ in ("multinomial", "searchsorted") else None
        )
        for form, names in out_forms(op):
            outs = {name: torch.empty(0, dtype=dtype) for name in names}
            with (
                torch.no_grad(),
                pytest.raises(torchsan.SanitizerError) as caught,
                torchsan.guard(),
            ):
                form(*args, **kwargs, **outs)
            assert caught.value.finding.code == row.code
            checked.add(form)
    assert len(checked) > 25


ACCEPTED = {
    "no indices": lambda: zeros(0, 3).index_select(0, NONE),
    "empty slices": lambda: zeros(3, 0)[T([5])],
    "empty slices, filled": lambda: zeros(3, 0).index_fill_(0, T([5]), 1.0),
    "empty partner": lambda: zeros(3, 3)[T([5]), NONE],
    "partner mask without a hit": lambda: zeros(3, 3)[T([5]), T([False] * 3)],
    "uint8 mask": lambda: zeros(3)[T([7, 0, 9], dtype=torch.uint8)],
    "new axis": lambda: zeros(2, 9)[None, :, T([8])],
    "0-dim tensor": lambda: zeros(()).gather(-1, T(0)),
    "0-dim index": lambda: zeros(3).index_select(0, T(2)),
    "padding_idx": lambda: F.embedding(T([0, 2]), zeros(3, 2), padding_idx=-1),
    "no bags": lambda: F.embedding_bag(T([1]), zeros(3, 2), NONE),
    "a last offset at the end": lambda: F.embedding_bag(
        T([1, 2]), zeros(3, 2), T([0, 2]), include_last_offset=True
    ),
    "void label": lambda: F.cross_entropy(zeros(2, 3), T([1, 255]).byte(), ignore_index=255),
    "one sample": lambda: F.cross_entropy(zeros(3), T(2)),
    "soft labels": lambda: F.cross_entropy(zeros(1, 2), T([[3.0, -1.0]])),
    "fewer weights than draws": lambda: torch.multinomial(T([1.0, 0.0]), 2),
    "no rows of weights": lambda: torch.multinomial(zeros(0, 3), 1),
    "probability as a number": lambda: torch.bernoulli(T([2.0]), 0.5),
    "source to spare": lambda: zeros(2, 2).masked_scatter(T([True, False]), zeros(9)),
    "unsafe segments with a rest": lambda: torch.segment_reduce(
        zeros(3), "sum", lengths=T([1, 1]), unsafe=True
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_pytorch_accepts_by_design_is_silent(name):
    assert findings_of(ACCEPTED[name]) == []


MALFORMED = {
    "float ids": lambda: F.embedding(T([9.0]), zeros(3, 2)),
    "flat table": lambda: torch.embedding(zeros(3), T([9])),
    "no such dim": lambda: zeros(3).index_select(1, T([9])),
    "matrix of slices": lambda: zeros(3).index_select(0, T([[9]])),
    "gather of another rank": lambda: zeros(3).gather(0, T([[9]])),
    "too many indices": lambda: torch.ops.aten.index(zeros(3), [T([9]), T([9])]),
    "fewer labels than rows": lambda: torch.ops.aten.nll_loss_forward(
        zeros(2, 3), T([9]), None, 1, 0
    ),
    "float labels": lambda: F.nll_loss(zeros(1, 3), T([9.0])),
    "int32 classes": lambda: F.one_hot(T([9]).int(), 3),
    "integer weights": lambda: torch.multinomial(T([-1, 2]), 1),
    "mask of another shape": lambda: zeros(3).masked_scatter(T([True, True]), zeros(1)),
    "lengths for another batch": lambda: F.ctc_loss(zeros(3, 1, 4), T([[1]]), [9, 9], [1, 1]),
    "two conditions": lambda: torch._assert_async(T([False, False])),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_arguments_get_the_error_of_pytorch(name, capfd):
    with pytest.raises((IndexError, RuntimeError, ValueError)) as plain:
        MALFORMED[name]()
    with torchsan.guard() as run, pytest.raises(plain.type) as guarded:
        MALFORMED[name]()
    assert str(guarded.value) == str(plain.value)
    assert [finding for finding in run.findings if finding.family == "index"] == []
    assert "torchsan/checks" not in capfd.readouterr().err


def test_details_place_the_first_offender_and_list_the_rows():
    ids = torch.zeros(3, 30, dtype=torch.long).T  # Row-major order is not the order in memory.
    ids[2, 2], ids[3:, 0] = 11, 12
    finding = error_of(lambda: F.embedding(ids, zeros(10, 4)))
    expected = {
        "value": 11,
        "bound": 10,
        "count": 28,
        "position": [2, 2],
        "rows": list(range(2, 22)),
        "shape": [30, 3],
        "dtype": "int64",
    }
    assert expected.items() <= finding.details.items()
    assert finding.message == (
        "index 11 is out of range for an embedding with 10 rows (valid: 0 to 9)"
    )
    assert finding.label == "28 of 90 indices are out of range, the first at [2, 2]"


@pytest.mark.pristine
@pytest.mark.parametrize("guard_first", [False, True])
def test_a_program_may_register_a_kernel_of_its_own(guard_first):
    def own(*_):
        return torch.ones(1)

    def register():
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("take", own, "CPU", allow_override=False)

    with contextlib.ExitStack() as stack:
        if not guard_first:
            register()
        run = stack.enter_context(torchsan.guard(keep_going=True))
        if guard_first:
            register()
        assert torch.zeros(3).take(torch.tensor([2])).item() == 1
        with contextlib.suppress(IndexError, RuntimeError):
            torch.zeros(3).gather(0, torch.tensor([3]))
    assert [finding.code for finding in run.findings] == ["index-out-of-range"]
