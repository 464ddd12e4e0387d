"""`guard` and `ignore`: what they raise, what they record, and what they leave behind."""

import gc
import pickle
import subprocess
import sys
import threading
import traceback
import weakref

import pytest
import torch
from support import both_levels, error_of, findings_of, mark, trained
from torch import nn

import torchsan


def bad_lookup():
    return torch.zeros(3)[torch.tensor([7])]  # culprit


def bad_loss():
    torch.zeros(1, requires_grad=True).log().sum().backward()


def test_importing_torchsan_does_not_import_torch():
    program = "import sys, torchsan\nwith torchsan.guard(): pass\nassert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_error_has_pytorchs_class_and_text_and_shows_the_finding():
    with pytest.raises(IndexError) as plain:
        bad_lookup()
    with pytest.raises(IndexError) as checked, torchsan.guard():
        bad_lookup()
    assert isinstance(checked.value, torchsan.SanitizerError)
    assert (checked.typename, str(checked.value)) == (plain.typename, str(plain.value))
    shown = "".join(traceback.format_exception(checked.value))
    assert "error[index-out-of-range]: index 7" in shown
    assert "torchsan/engine" not in shown


def test_the_error_survives_pickling():
    with pytest.raises(IndexError) as caught, torchsan.guard():
        bad_lookup()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, IndexError)
    assert copy.finding == caught.value.finding


def test_a_caught_error_is_one_note_with_a_count():
    def program():
        for _ in range(3):
            with pytest.raises(IndexError):
                bad_lookup()

    (finding,) = findings_of(program)
    assert (finding.severity, finding.count) == ("note", 3)


def test_an_error_that_is_wrapped_in_another_stands():
    with pytest.raises(KeyError) as caught, torchsan.guard() as run:
        try:
            bad_lookup()
        except IndexError as error:
            raise KeyError from error
    assert caught.value.finding.code == "index-out-of-range"
    assert [finding.severity for finding in run.findings] == ["error"]


def test_a_decorated_function_is_checked_at_each_call():
    @torchsan.guard()
    def lookup(index, depth=0):
        return lookup(index, depth - 1) if depth else torch.arange(3)[torch.tensor([index])]

    assert lookup(2, depth=2).item() == 2
    with pytest.raises(torchsan.SanitizerError):
        lookup(3)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torchsan.guard(level="fast"), "`level` must be 'full' or 'watch'"),
        (lambda: torchsan.guard(ignore=["log-of-zer"]), "did you mean `log-of-zero`"),
        (lambda: torchsan.ignore("nope").__enter__(), "unknown code 'nope'"),
        (lambda: torchsan.guard(bad_loss), "needs parentheses"),
        (lambda: torchsan.guard()(lambda: (yield)), "would check nothing"),
    ],
)
def test_wrong_usage_names_its_cause(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def test_ignore_drops_what_is_produced_inside_it():
    def program(*codes):
        with torchsan.ignore(*codes):
            loss = torch.zeros(1, requires_grad=True).log().sum()
        loss.backward()

    assert findings_of(lambda: program("log-of-zero")) == []
    assert findings_of(program) == []
    assert error_of(lambda: program("overflow")).code == "log-of-zero"
    assert findings_of(bad_loss, ignore="log-of-zero") == []


def test_a_family_stands_for_its_codes():
    def commented():
        torch.zeros(1, requires_grad=True).log().sum().backward()  # torchsan: ignore[nonfinite]

    assert findings_of(commented) == []
    assert findings_of(bad_loss, ignore="nonfinite") == []
    assert findings_of(torchsan.ignore("nonfinite")(bad_loss)) == []
    assert error_of(bad_loss, ignore=["index", "precision"]).code == "log-of-zero"
    with pytest.raises(ValueError, match="did you mean `precision`"):
        torchsan.guard(ignore="precison")


def test_strict_raises_a_warning_once_the_block_has_run():
    ran = []

    def program():
        ran.append(torch.eye(2).long() @ torch.eye(2).long())
        ran.append("the end")

    assert error_of(program, target="cuda", strict=True).severity == "warning"
    assert ran[-1] == "the end"
    assert len(findings_of(program, target="cuda")) == 1
    with pytest.raises(KeyError) as own, torchsan.guard(target="cuda", strict=True):
        {}[program()]
    assert not isinstance(own.value, torchsan.SanitizerError)


def test_a_comment_silences_its_line_and_its_code_only():
    weight = torch.zeros(1, requires_grad=True)

    def silenced():
        weight.log().sum().backward()  # torchsan: ignore[overflow, log-of-zero]

    def other_code():
        weight.log().sum().backward()  # torchsan: ignore[overflow]

    assert findings_of(silenced) == []
    assert error_of(other_code).code == "log-of-zero"


def test_an_ignored_index_error_is_pytorchs_own():
    with pytest.raises(IndexError) as caught, torchsan.guard(ignore="index-out-of-range"):
        bad_lookup()
    assert not isinstance(caught.value, torchsan.SanitizerError)


def everything_patchable():
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing import process, reduction, spawn

    from torch.optim import optimizer

    owners = [torch, torch.autograd, torch.Tensor, nn.Module, nn.functional, torch.fft]
    owners += [torch.optim.Optimizer, torch.amp.GradScaler, torch._utils.ExceptionWrapper]
    owners += [torch.utils.data.dataloader._BaseDataLoaderIter, torch._C.ScriptFunction]
    owners += [
        sys.stdout,
        sys.stderr,
        threading.Thread,
        ThreadPoolExecutor,
        process.BaseProcess,
        spawn,
    ]
    return (
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        dict(reduction.ForkingPickler._extra_reducers),
        list(sys.meta_path),
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_dump("aten::embedding"),
        torch._C._dispatch_dump("aten::one_hot"),
    )


@pytest.mark.pristine
@pytest.mark.parametrize("settings", [{"level": "full"}, {"level": "watch"}, {"fix": True}])
def test_a_guard_leaves_nothing_behind(settings):
    weight = nn.Parameter(torch.ones(1))
    findings_of(lambda: trained([weight], weight.sum), **settings)  # Imports what it needs.
    before = everything_patchable()

    def program():
        trained([weight], weight.sum, steps=3)
        (0 / torch.arange(2)).tolist()
        bad_lookup()

    error_of(program, **settings)
    assert everything_patchable() == before


def test_no_tensor_is_kept_alive():
    gc.disable()
    try:
        with torchsan.guard():
            model, x = nn.Linear(2, 2), torch.ones(2)
            hidden = model(x).masked_fill(torch.tensor([True, False]), -torch.inf)
            harmless = (x - 1).log()
            hidden.softmax(0)[1].backward()
            try:
                x[torch.tensor([9])]
            except IndexError:
                alive = [weakref.ref(each) for each in (model, x, hidden, harmless, model.weight)]
            del model, x, hidden, harmless
            assert [ref() for ref in alive] == [None] * 5
    finally:
        gc.enable()


def test_nested_guards_give_one_finding_each():
    with (
        pytest.raises(IndexError),
        torchsan.guard() as outer,
        torchsan.guard(level="watch") as inner,
    ):
        bad_lookup()
    assert [[f.severity for f in run.findings] for run in (outer, inner)] == [["error"], ["error"]]


def test_the_outer_guard_goes_on_after_the_inner_one():
    with pytest.raises(torchsan.SanitizerError), torchsan.guard() as outer:
        with pytest.raises(IndexError), torchsan.guard():
            bad_lookup()
        bad_loss()
    assert [(f.family, f.severity) for f in outer.findings] == [
        ("index", "note"),
        ("nonfinite", "error"),
    ]


def test_guards_in_two_threads_keep_their_findings_apart():
    both_inside, first_left, codes = threading.Barrier(2), threading.Event(), {}

    def first():
        codes["first"] = error_of(lambda: (both_inside.wait(), bad_lookup())).code
        first_left.set()

    def second():
        codes["second"] = error_of(lambda: (both_inside.wait(), first_left.wait(), bad_loss())).code

    threads = [threading.Thread(target=each) for each in (first, second)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert codes == {"first": "index-out-of-range", "second": "log-of-zero"}


def test_a_step_that_raises_does_not_switch_the_checks_off():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([weight])

    def program():
        for _ in range(2):
            weight.sum().backward()
            optimizer.step()
        weight.grad = weight.grad.to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        optimizer.zero_grad()
        (weight * 0).log().sum().backward()  # culprit

    assert mark(error_of(program).location) == "culprit"


def test_a_check_that_throws_does_not_stop_the_program(monkeypatch, capsys):
    from torchsan.checks.nonfinite import measuring

    monkeypatch.setattr(measuring, "measured", lambda *_: 1 / 0)
    with torchsan.guard():
        results = [torch.zeros(1).log().item() for _ in range(3)]
    assert results == [-torch.inf] * 3
    said = capsys.readouterr().err
    assert said.count("This is a bug in torchsan") == 1
    assert "not checked: some ops" in said


def test_a_feature_whose_private_api_is_gone_is_off_and_the_rest_works(monkeypatch, capsys):
    monkeypatch.delattr(torch.library, "get_kernel")
    assert error_of(bad_loss).code == "log-of-zero"
    assert "the index checks (off" in capsys.readouterr().err


def test_a_repeated_warning_is_one_finding_in_bounded_memory(capsys):
    from torchsan.core.fault import Fault
    from torchsan.core.monitor import active

    fault = Fault("overflow", "message", "hint", severity="warning")
    with torchsan.guard() as run:
        report, site = active().reporter.report, active().sites.here()
        report(fault, site)
        objects = len(gc.get_objects())
        for _ in range(99_999):
            report(fault, site)
        assert len(gc.get_objects()) < objects + 100
    assert [finding.count for finding in run.findings] == [100_000]
    assert capsys.readouterr().err.count("warning[overflow]") == 1


def test_an_index_error_that_ends_a_for_loop_is_a_note():
    class Rows:
        def __getitem__(self, number):
            return torch.arange(3)[torch.tensor([number])]

    assert [finding.severity for finding in findings_of(lambda: list(Rows()))] == ["note"]


@both_levels
def test_a_model_on_the_meta_device_trains_in_silence(level, capsys):
    model = nn.Linear(2, 1, device="meta")

    def program():
        trained(model.parameters(), lambda: model(torch.ones(2, device="meta")).sum(), steps=2)

    assert (findings_of(program, level=level), capsys.readouterr().err) == ([], "")


def test_a_package_from_pip_install_target_is_library_code(tmp_path, monkeypatch):
    (tmp_path / "lookups-1.0.dist-info").mkdir()
    (tmp_path / "lookups.py").write_text("def pick(x, ids): return x[ids]")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    import lookups

    finding = error_of(lambda: lookups.pick(torch.ones(1), torch.tensor([1])))  # culprit
    assert mark(finding.location) == "culprit"
