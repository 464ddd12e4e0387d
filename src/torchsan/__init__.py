"""A sanitizer for PyTorch programs."""
