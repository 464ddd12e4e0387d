import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

import torchsan
from torchsan.core.session import current
from torchsan.repro import builder, spool
from torchsan.repro.case import Case


@dataclass
class Built:
    finding: torchsan.Finding
    script: Path
    holds: dict

    @property
    def source(self):
        return self.script.read_text()

    def failure(self):
        """The exception that ends the script when it is run without torchsan."""
        try:
            runpy.run_path(self.script)
        except Exception as error:
            return error
        pytest.fail(f"the script shows nothing:\n{self.source}")


@pytest.fixture
def reproduce(tmp_path):
    """Build the script for `program()`'s error in this process, which saves two start-ups."""

    def build(program, then=lambda: None, **settings):
        cases = []

        def load(finding):
            cases.append((finding, Case.load(spool.for_finding(waiting, finding))))
            return finding

        with pytest.raises(torchsan.SanitizerError), torchsan.guard(repro=tmp_path, **settings):
            waiting, current().on_first_error = current().spool.folder, load
            program()
        then()
        [(finding, case)] = cases
        answer = builder.answer(case, finding, tmp_path)
        assert "reason" not in answer
        return Built(finding, tmp_path / "repro.py", answer["holds"])

    return build
