import dataclasses

from markdown_it import MarkdownIt

from torchsan.findings import Report
from torchsan.render.markdown import to_markdown
from torchsan.render.terminal import finding_text

MARKUP = "\n```\n````\n# @someone <img src=x> [a](b) `c` *d*\x1b[2J"


def tokens(report):
    blocks = MarkdownIt().parse(to_markdown(report))
    return [token for block in blocks for token in block.children or [block]]


def test_it_holds_the_findings_the_reproducer_and_the_versions(full_report):
    report = full_report("print(1)")
    parsed = tokens(report)
    blocks = [(token.info, token.content) for token in parsed if token.type == "fence"]
    assert blocks[1:] == [
        ("text", finding_text(report.findings[0]).plain + "\n"),
        ("python", "import torch\nprint(1)\n"),
        ("text", finding_text(report.findings[1]).plain + "\n"),
    ]
    assert "torchsan 0.1.0" in [token.content for token in parsed if token.type == "code_inline"]


def test_users_text_makes_no_markup(full_report):
    report = full_report(MARKUP)
    named = dataclasses.replace(report.findings[0], code=MARKUP)
    parsed = tokens(dataclasses.replace(report, findings=(named, report.findings[1])))
    assert [token.type for token in parsed] == [token.type for token in tokens(full_report())]
    holders = {token.type for token in parsed if "@someone" in token.content}
    assert holders == {"fence", "code_inline"}
    assert "\x1b" not in to_markdown(report)


def test_a_clean_run_says_so():
    assert "no findings; checked 3 ops" in to_markdown(Report(level="full", checked={"op": 3}))
