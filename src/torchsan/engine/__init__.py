"""Runs the checks on a live program, and turns their faults into findings."""
