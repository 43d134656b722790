"""The workloads, the target tables and the peers of the log-based capture scenarios."""
