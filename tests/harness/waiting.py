"""Polls a condition, with a timeout."""

import time
from collections.abc import Callable


def wait_until[T](
    condition: Callable[[], T | None], description: str, timeout: float = 30, interval: float = 0.05
) -> T:
    """Returns the first truthy result of `condition`. `description` follows "waiting for" in the timeout error."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(interval)
    return value
