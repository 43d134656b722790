"""A local process that is isolated like a container, with its own network, user, environment and read-only root."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import Process, Result
from harness.tailrace import get_binary_path

SYSTEM_DIRECTORIES = [path for path in map(Path, ["/bin", "/dev", "/lib", "/lib64", "/proc", "/usr"]) if path.exists()]


class Container:
    """The host's /usr, `tailrace` and `etcd` replace the container image."""

    def __init__(self, root: Path, namespace: Path, user: int, group: int, env: Mapping[str, str]) -> None:
        self.root = root
        self._namespace = namespace
        self._user = user
        self._group = group
        self._env = {"PATH": "/image:/usr/bin:/bin", **env}
        self._mounts: dict[Path, Path] = {}
        for directory in SYSTEM_DIRECTORIES:
            self._mount(directory, str(directory))
        self._mount(get_binary_path(), "/image/tailrace")
        self._mount(Path(shutil.which("etcd") or "etcd"), "/image/etcd")

    def add_file(self, path: str, content: bytes, mode: int = 0o644) -> None:
        file = self._prepare_host_path(path)
        file.write_bytes(content)
        file.chmod(mode)
        os.chown(file, 0, self._group)

    def add_volume(self, path: str, directory: Path) -> None:
        """Mounts `directory` at `path`. Volumes are the container's only writable directories."""
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o2770)
        os.chown(directory, 0, self._group)
        self._mount(directory, path)

    def start(self, command: Sequence[str]) -> Process:
        process = Process(self._wrap_command(command), self.root.with_name(f"{self.root.name}.log"))
        process.start()
        return process

    def run(self, command: Sequence[str], stdin: str = "") -> Result:
        """Runs `command` in the container, and waits for it to exit."""
        reader, writer = os.pipe()
        # As runc does, so that the command can open /dev/stdin.
        os.fchown(reader, self._user, self._group)
        with open(writer, "w") as pipe:
            pipe.write(stdin)
        with open(reader) as pipe:
            completed = subprocess.run(
                self._wrap_command(command), stdin=pipe, capture_output=True, text=True, timeout=120
            )
        return Result(completed.returncode, completed.stdout, completed.stderr)

    def _prepare_host_path(self, path: str) -> Path:
        host_path = self.root / path.lstrip("/")
        host_path.parent.mkdir(parents=True, exist_ok=True)
        return host_path

    def _mount(self, source: Path, path: str) -> None:
        mount_point = self._prepare_host_path(path)
        if source.is_dir():
            mount_point.mkdir()
        else:
            mount_point.touch()
        self._mounts[mount_point] = source

    def _wrap_command(self, command: Sequence[str]) -> list[str]:
        """Each step replaces the process, so a signal reaches the command itself."""
        root = str(self.root)
        steps = [["mount", "--bind", "--read-only", root, root]]
        steps += [["mount", "--rbind", str(source), str(mount_point)] for mount_point, source in self._mounts.items()]
        script = "; ".join([*map(shlex.join, steps), 'exec "$@"'])
        return [
            *("nsenter", f"--net={self._namespace}", "unshare", "--mount", "--propagation=private"),
            *("sh", "-ec", script, "sh", "chroot", root),
            *("setpriv", f"--reuid={self._user}", f"--regid={self._group}", "--clear-groups", "--no-new-privs"),
            *("--pdeathsig=KILL", "env", "-i", *(f"{name}={value}" for name, value in self._env.items())),
            *command,
        ]
