"""Fault injection into runs with `capture: log`, while a writer moves money between two source tables."""
