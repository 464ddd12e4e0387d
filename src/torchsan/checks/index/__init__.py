"""Family `index`: the values that make a CUDA kernel assert, checked before it runs.

Arguments of the wrong shape or dtype yield no rule: PyTorch refuses those on the host, in its own
words. So do values that the kernel never reads.
"""

from torchsan.checks.index import asserts, embeddings, indexing, losses, sampling, sizes

__all__ = ["asserts", "embeddings", "indexing", "losses", "sampling", "sizes"]
