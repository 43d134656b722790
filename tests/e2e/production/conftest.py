from pathlib import Path

import pytest

from e2e.production.session_probe import SessionProbe
from harness import Schema, Tailrace


@pytest.fixture
def probe(tailrace: Tailrace, postgres_target: Schema, tmp_path: Path) -> SessionProbe:
    """HOME and PGHOST point to an empty directory, so libpq's defaults cannot reach an unrelated server."""
    tailrace.env |= {"HOME": str(tmp_path), "PGHOST": str(tmp_path)}
    tailrace.connections["dwh"] = f"{postgres_target.url}?sslmode=disable"
    return SessionProbe(tailrace, postgres_target, tmp_path)
