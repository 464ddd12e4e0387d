"""Family `index`: the values that make a CUDA kernel assert, checked before it runs."""
