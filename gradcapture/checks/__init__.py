"""Reads a capture for its user: `check` within one run, and `diff` between two."""
