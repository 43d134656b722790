"""Server configuration that chdb does not support. The HTTP server reads it for each request."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

_FILE_NAME = "policy.json"


@dataclass(frozen=True)
class Policy:
    # The user's default settings. Request parameters override them.
    profile: dict[str, str] = field(default_factory=dict)
    # Maps each user with certificate authentication to the certificate's common name.
    certificate_users: dict[str, str] = field(default_factory=dict)
    # In bytes. 0 removes the limit, and None leaves it unchanged.
    max_table_size_to_drop: int | None = None

    @classmethod
    def read(cls, directory: Path) -> Self:
        file = directory / _FILE_NAME
        return cls(**json.loads(file.read_text())) if file.exists() else cls()

    def write(self, directory: Path) -> None:
        (directory / _FILE_NAME).write_text(json.dumps(asdict(self)))
