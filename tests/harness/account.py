"""The account that servers run under: PostgreSQL, Greenplum and PgBouncer refuse to run as root."""

import os
import pwd
import shutil
from pathlib import Path

_SERVER_USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

# `setpriv` options that switch to the server account.
DROP_PRIVILEGES = (
    [f"--reuid={_SERVER_USER.pw_uid}", f"--regid={_SERVER_USER.pw_gid}", "--clear-groups"] if _SERVER_USER else []
)


def chown_to_server_user(path: Path) -> Path:
    """Changes the owner of `path` to the server account, recursively."""
    if _SERVER_USER:
        for entry in (path, *path.rglob("*")):
            os.chown(entry, _SERVER_USER.pw_uid, _SERVER_USER.pw_gid)
    return path


def copy_private_file(source: Path, destination: Path) -> Path:
    """Copies `source` with mode 0600 and the server account as owner, as the servers require for keys."""
    shutil.copyfile(source, destination)
    destination.chmod(0o600)
    return chown_to_server_user(destination)
