"""Family `index`: the values that make a CUDA kernel assert, checked before it runs.

Arguments of the wrong shape or dtype yield no rule: PyTorch refuses those on the host, in its own
words. So do values that the kernel never reads.
"""

from torchsan.checks.index import (
    asserts,
    compiled,
    embeddings,
    indexing,
    losses,
    offsets,
    sampling,
    sizes,
)
from torchsan.core.events import CompiledCheckFailed
from torchsan.core.monitor import Monitor

__all__ = ["asserts", "embeddings", "indexing", "install", "losses", "offsets", "sampling", "sizes"]


def install(monitor: Monitor) -> None:
    """Importing the modules above has filed the preconditions."""
    monitor.events.subscribe(CompiledCheckFailed, lambda event: compiled.report(monitor, event))
