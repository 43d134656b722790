"""The histories with `capture: log`, whose target also depends on the writes between two runs."""
