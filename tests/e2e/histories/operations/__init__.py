"""What can happen between two runs. An operation that does not apply to the source's state does nothing."""

from collections.abc import Callable
from random import Random

from e2e.histories.source import Source

Operation = Callable[[Source, Random], None]
