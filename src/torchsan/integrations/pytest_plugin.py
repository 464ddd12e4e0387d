"""`pytest --torchsan`."""
