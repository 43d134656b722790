"""Seed selection for the randomized fault tests."""

import os


def get_fault_seeds(default_count: int = 200) -> range:
    first = int(os.environ.get("FAULT_FIRST_SEED", "0"))
    return range(first, first + int(os.environ.get("FAULT_SCHEDULES", default_count)))
