"""What the explanation of a failed backward pass gives."""

from typing import NamedTuple

from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark


class Verdict(NamedTuple):
    draft: Draft
    is_complete: bool
    """False if the cause lies in ops that were not seen."""


def failed_at(site: Site) -> Remark:
    return Remark("fails in", "the backward pass at", site.location)
