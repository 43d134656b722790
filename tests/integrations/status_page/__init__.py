"""The coordinator's status page in a real browser."""
