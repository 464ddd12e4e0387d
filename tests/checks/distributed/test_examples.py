"""The programs of this family's `codes.toml` that need several ranks."""

import re

import pytest
from hints import follows
from support import ROOT

from torchsan.findings import catalogue

pytestmark = pytest.mark.slow
CODES = {name: entry for name, entry in catalogue.codes().items() if entry.ranks > 1}
DOCUMENTED = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text()))


@pytest.mark.parametrize("name", CODES)
def test_the_examples_do_what_the_entry_says(ranks, name):
    entry = CODES[name]
    [finding] = ranks(entry.faulty, entry.ranks, prelude="").findings
    assert finding["code"] == name
    assert set(finding["details"]) <= DOCUMENTED
    # A note reports no fault, so its hint is no fix.
    assert finding["severity"] == "note" or follows(entry, finding["hint"]), finding["hint"]
    fixed = ranks(entry.fixed, entry.ranks, prelude="")
    assert (fixed.status, fixed.findings) == (0, [])
