"""Hooks into the libraries and tools that people train with."""
