"""Reads crash logs for `torchsan explain`. Nothing here needs torch."""

from torchsan.logs.reader import read
from torchsan.logs.text import UnreadableError

__all__ = ["UnreadableError", "read"]
