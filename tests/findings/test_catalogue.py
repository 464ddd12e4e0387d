"""Each code's faulty example gives that code, its fixed one gives no alarm, and the docs agree."""

import ast
import re
import runpy

import pytest
import torch
from support import ROOT, cli, sampled, settings_from

import torchsan
from torchsan.findings import catalogue

pytestmark = pytest.mark.filterwarnings("ignore")
CODES = catalogue.codes()
ALONE = {name: entry for name, entry in CODES.items() if entry.ranks == 1}
"""The distributed family's tests run the others."""
DOCUMENTED = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text()))


def findings_for(entry, text, folder):
    """The codes that `text` gives, each with its severity and its line."""
    file = folder / f"example{len(list(folder.iterdir()))}.py"
    file.write_text(text)
    if entry.log:
        outcome = cli(folder, "explain", "--report", "report.json", file)
        return {finding["code"]: finding["severity"] for finding in outcome.findings}
    torch.manual_seed(0)
    try:
        with torchsan.guard(**settings_from(entry.options)) as run:
            runpy.run_path(str(file), run_name="__main__")
    except torchsan.SanitizerError:
        pass
    finally:
        torch.use_deterministic_algorithms(False)
    keys = {key for finding in run.findings for key in finding.details}
    assert keys <= DOCUMENTED, "a key of `details` stays for ever: list it in docs/reports.md"
    return {f.code: (f.severity, f.location and f.location.line) for f in run.findings}


@pytest.mark.parametrize("name", ALONE)
def test_the_examples_do_what_the_entry_says(name, tmp_path):
    entry = CODES[name]
    assert name in findings_for(entry, entry.faulty, tmp_path)
    assert findings_for(entry, entry.fixed, tmp_path) == {}


MISLEADING = "np.nanmean math.isnan hash checksum crc 0xff user_ids bytes( int( raise inf nan"


def disguised(text):
    """The same program on the same lines, with other names, and words that suggest an intent."""
    nodes = list(ast.walk(ast.parse(text)))
    own = {
        node.id
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name)
    }
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
    lines = text.splitlines()
    names = [node for node in nodes if isinstance(node, ast.Name | ast.arg)]
    for node in sorted(names, key=lambda node: node.col_offset, reverse=True):
        if (name := getattr(node, "id", None) or node.arg) in own:
            line, start = lines[node.lineno - 1], node.col_offset
            new = f"hash_of_user_ids_{sorted(own).index(name)}"
            lines[node.lineno - 1] = line[:start] + new + line[start + len(name) :]
    lines[0] += f"; print({MISLEADING!r})"
    return "".join(f"{line}  # {MISLEADING}\n" for line in lines) + f"print({MISLEADING!r})\n"


@pytest.mark.parametrize("name", sampled([n for n, e in ALONE.items() if not e.log], 10))
def test_other_names_and_misleading_words_change_nothing(name, tmp_path):
    entry = CODES[name]
    for text in (entry.faulty, entry.fixed):
        assert findings_for(entry, disguised(text), tmp_path) == findings_for(entry, text, tmp_path)


def test_the_docs_page_is_current():
    generated = runpy.run_path(str(ROOT / "scripts" / "write_codes_page.py"))["text"]()
    assert (ROOT / "docs" / "codes.md").read_text() == generated, "run `make docs`"


def test_every_code_that_a_check_gives_has_an_entry():
    given = {
        code
        for file in (ROOT / "src").rglob("*.py")
        for code in re.findall(r'Fault\(\s*(?:code=)?"([a-z-]+)"', file.read_text())
    }
    assert len(given) > 10
    assert given <= set(CODES)


def test_the_command_lists_every_code_and_shows_one(tmp_path):
    listed = re.findall(r"^  (\S+)", cli(tmp_path, "codes").stdout, re.M)
    assert sorted(listed) == sorted(CODES)
    assert "log_softmax(0)" in cli(tmp_path, "codes", "log-of-zero").stdout
    unknown = cli(tmp_path, "codes", "log-of-hero")
    assert (unknown.status, "did you mean `log-of-zero`" in unknown.stderr) == (2, True)
