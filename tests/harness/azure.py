"""A temporary Azure Blob Storage: Microsoft's emulator, Azurite, with one container."""

import base64
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest
from azure.core.exceptions import AzureError
from azure.storage.blob import ContainerClient

from harness.cache import get_cached_directory
from harness.file_store import FileStore
from harness.ports import HOST, allocate_port
from harness.process import Process
from harness.server import ProcessServer

AZURITE = "azurite@3.38.0"
ACCOUNT = "harness"
KEY = base64.b64encode(b"the harness key???>>>").decode()
CONTAINER = "lake"


def _install(directory: Path) -> None:
    if not shutil.which("npm"):
        pytest.skip(f"npm is not installed, and {AZURITE} comes from it")
    options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={directory}"]
    subprocess.run(["npm", "install", *options, AZURITE], check=True, timeout=500)


class Azure(ProcessServer):
    def __init__(self) -> None:
        program = get_cached_directory(AZURITE, _install) / "node_modules/.bin/azurite-blob"
        super().__init__()
        port = allocate_port()
        self.endpoint = f"http://{HOST}:{port}/{ACCOUNT}"
        credential = {"account_name": ACCOUNT, "account_key": KEY}
        self.client = ContainerClient(self.endpoint, CONTAINER, credential=credential, retry_total=0)
        command = [str(program), "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        command += [f"--blobHost={HOST}", f"--blobPort={port}", f"--location={self.directory}"]
        self.process = Process(command, self.directory / "azurite.log", env={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"})

    def _set_up(self) -> None:
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(self._has_container, "Azurite to create the container")

    def get_file_store(self, prefix: str) -> AzureFileStore:
        return AzureFileStore(self, prefix)

    def _has_container(self) -> bool:
        try:
            if not self.client.exists():
                self.client.create_container()
        except AzureError:
            return False
        return True


@dataclass(frozen=True)
class AzureFileStore(FileStore):
    server: Azure
    prefix: str

    @property
    def url(self) -> str:
        return f"az://{ACCOUNT}:{quote(KEY, safe='')}@{CONTAINER}/{self.prefix}?endpoint={self.server.endpoint}"

    def _put(self, name: str, content: bytes) -> None:
        self.server.client.upload_blob(f"{self.prefix}/{name}", content, overwrite=True)

    def _list_all_names(self) -> list[str]:
        root = f"{self.prefix}/"
        return [name.removeprefix(root) for name in self.server.client.list_blob_names(name_starts_with=root)]

    def get(self, name: str) -> bytes:
        return self.server.client.download_blob(f"{self.prefix}/{name}").readall()

    def delete(self, name: str) -> None:
        self.server.client.delete_blob(f"{self.prefix}/{name}")
