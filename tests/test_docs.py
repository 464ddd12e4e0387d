"""The manual's links lead somewhere, and it names every page, option and setting."""

import dataclasses
import re

import pytest
from support import ROOT

from torchsan.cli.run import run
from torchsan.settings import Settings

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?```|^    .*?$", "", page.read_text())


def links(page):
    """The file and the anchor of each link."""
    for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert {page.name for page in PAGES if page.resolve() not in linked} <= {"README.md"}


def test_the_reference_lists_every_option_and_setting():
    reference = (ROOT / "docs" / "reference.md").read_text()
    listed = set(re.findall(r"(?m)^\| `(?:--)?([a-z-]+)", reference))
    flags = {name[2:] for each in run.params for name in each.opts if name.startswith("--")}
    settings = {each.name.replace("_", "-") for each in dataclasses.fields(Settings)}
    assert listed == flags | settings
