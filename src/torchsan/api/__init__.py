"""The public functions: `guard`, `ignore`, `preflight` and `check_graph`."""
