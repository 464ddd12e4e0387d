"""A run's life in the operating system: its start, children, threads, signals and exit."""
