"""Benchmarks of Tailrace and other loaders. See `scripts/bench --help`."""
