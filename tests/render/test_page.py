"""The page in a real browser."""

import dataclasses
import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import ROOT

from torchsan.findings import Finding, Report
from torchsan.render.formats import write_report

MARKUP = "<script>document.title='ran'</script><img src=a.png>\"'></pre></svg>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Open a report's page, and fail if it asks for anything else or logs an error."""
    file, requests, errors = tmp_path / "report.html", set(), []

    def opened(report, **options):
        write_report(report, file)
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(file.as_uri())
        return page

    yield opened
    for context in browser.contexts:
        context.close()
    assert (requests, errors) == ({file.as_uri()}, [])


def test_it_shows_every_part_of_a_saved_report(show, full_report):
    page = show(Report.from_json(full_report().to_json()))
    assert page.inner_text("mark") == "(x - mean).pow(2).mean().sqrt()"
    assert page.locator(".trace .holds").all_inner_texts() == ["inf", "nan", "damage"]
    assert page.locator(".node.missing").all_inner_texts() == ["34", "-1"]
    assert page.locator("svg .fault").count() == 2
    assert page.text_content("text.break") == "nan at step 7"
    assert page.locator("polyline").count() == 2
    assert "import torch" in page.inner_text("details pre")
    assert "torch 2.13.0" in page.inner_text("footer")


def test_a_bound_marks_only_its_own_end_of_a_typed_edge(show):
    edges = [{"edge": 0, "source": 70, "target": 5}]
    details = {"bad_edges": edges, "edge_type": "buys", "value": 5, "bound": 5}
    page = show(Report((Finding("code", "graph", "error", "", "", details=details),)))
    assert page.locator(".node.missing").all_inner_texts() == ["5"]
    assert page.inner_text(".edges .legend") == "Dashed: a target id outside 0 to 4."


def test_an_edge_between_two_graphs_has_no_missing_node(show):
    details = {"bad_edges": [{"edge": 0, "source": 4, "target": 7}], "value": 7, "bound": 6}
    page = show(
        Report((Finding("edge-crosses-graphs", "graph", "error", "", "", details=details),))
    )
    assert page.locator(".node").all_inner_texts() == ["4", "7"]
    assert page.locator(".missing, .legend").count() == 0


def test_the_middle_of_a_long_trace_unfolds(show):
    path = [{"op": f"aten._op{index}.default", "holds": "nan"} for index in range(9)]
    page = show(Report((Finding("code", "nonfinite", "error", "", "", details={"path": path}),)))
    shown = page.locator(".trace b:visible")
    assert shown.all_inner_texts() == ["op0", "op1", "op7", "op8"]
    page.click("text=5 more ops")
    assert shown.all_inner_texts() == [f"op{index}" for index in range(9)]


def test_a_run_with_markup_in_a_module_name_and_a_source_line(show, run):
    source = """
        import torch
        net = torch.nn.Sequential()
        net.add_module("<script>alert(1)</script>", torch.nn.Embedding(3, 2))
        net(torch.tensor([3]))  # </pre><script>alert(2)</script>
        """
    page = show(Report.from_json(json.dumps(run(source).report)))
    assert page.locator("script").count() == 0
    assert "<script>alert(1)</script>" in page.inner_text("dl")
    assert "</pre><script>alert(2)</script>" in page.inner_text(".excerpt")


def test_users_text_stays_text(show, full_report):
    page = show(full_report(MARKUP + "\u202e"))
    assert page.title() == "torchsan: result-overflow"
    assert page.locator("script, img").count() == 0
    assert page.locator("*").count() == show(full_report()).locator("*").count()
    assert MARKUP + "\\u202e" in page.inner_text(".excerpt pre")
    assert f"blocks.2.norm{MARKUP}" in page.inner_text("dd")


def lightness(page, selector, style):
    colour = page.eval_on_selector(selector, f"element => getComputedStyle(element).{style}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / (3 * 255)


@pytest.mark.parametrize(("scheme", "sign"), [("light", 1), ("dark", -1)])
def test_it_follows_the_colour_scheme_and_fits_a_phone(show, full_report, scheme, sign):
    page = show(full_report(), color_scheme=scheme, viewport={"width": 380, "height": 700})
    paper, ink = lightness(page, "article", "backgroundColor"), lightness(page, "h2", "color")
    assert sign * (paper - ink) > 0.7
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    blamed = page.locator("mark").bounding_box()
    assert blamed["x"] + blamed["width"] < 380


def test_a_clean_run(show):
    page = show(Report(level="watch", checked={"step": 50}))
    assert "no findings; checked 50 steps at level watch" in page.inner_text("header")
    assert page.locator("article, svg").count() == 0


def test_the_ranks_of_a_hang_stand_side_by_side(show):
    file = ROOT / "tests" / "stored" / "report-schema-1-more-families.json"
    stored = Report.from_json(file.read_text())
    hang = next(finding for finding in stored.findings if finding.code == "collective-mismatch")
    odd = {**hang.details["ranks"][0], "doing": MARKUP, "stack": [{"file": 1, "source": MARKUP}]}
    details = {**hang.details, "ranks": [*hang.details["ranks"], odd, None, {}]}
    page = show(Report((dataclasses.replace(hang, details=details),)))
    first, second, third, _ = page.locator(".ranks section").all()
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    assert "dist.all_reduce(" in first.inner_text()
    assert "dist.barrier()" in second.inner_text()
    assert third.inner_text().count(MARKUP) == 2
    assert "all ranks" in page.locator(".agreed").last.inner_text()
