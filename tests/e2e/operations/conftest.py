import pytest

from e2e.operations.orders import Orders
from harness import Schema


@pytest.fixture
def orders(source: Schema, target: Schema) -> Orders:
    return Orders(source, target).create()
