"""Turns what torch does into events and calls of op rules."""
