"""The keys of the stored report, which later releases must keep, are those that the docs list."""

import json
import re

from support import ROOT

from torchsan.findings import catalogue

REPORTS = [
    json.loads(path.read_text()) for path in sorted((ROOT / "tests" / "stored").glob("*.json"))
]
STORED = {key: value for report in REPORTS for key, value in report.items()}
STORED["findings"] = [finding for report in REPORTS for finding in report["findings"]]
DOCS = (ROOT / "docs" / "reports.md").read_text()


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_the_docs_name_every_stored_key():
    keys = keys_in({**STORED, "checked": {}})
    assert keys - set(re.findall(r"`(\w+)`", DOCS.partition("## JSON")[2])) == set()


def test_every_documented_detail_is_stored():
    rows = re.findall(r"^\|.*\|$", DOCS.partition("### Details")[2], re.MULTILINE)
    documented = {key for row in rows for key in re.findall(r"`(\w+)`", row.split("|")[-3])}
    stored = {key for finding in STORED["findings"] for key in finding["details"]}
    assert stored - documented == {"samples"}  # It is described with `batches`.
    assert documented <= stored


def test_every_family_is_stored():
    families = {entry.family for entry in catalogue.codes().values()}
    assert {finding["family"] for finding in STORED["findings"]} == families
