"""Shared pytest parametrizations. `on_greenplum` and `on_postgres` restrict the `target` fixture to one server."""

from typing import Any

import pytest


def mark_slow(*cases: Any) -> list[Any]:
    """Returns `cases` as pytest parameters that are marked slow. A tuple holds the values of several arguments."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


on_greenplum = pytest.mark.parametrize("target", ["greenplum"], indirect=True)
on_postgres = pytest.mark.parametrize("target", ["postgres"], indirect=True)


# A load with one split writes directly to the target. A load with several splits uses a staging table.
direct_and_staged = pytest.mark.parametrize("splitting", [{}, {"split_rows": 250}], ids=["direct", "staged"])
