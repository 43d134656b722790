"""A temporary S3 server: SeaweedFS, with one private bucket and one that allows anonymous reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.conda import install_program
from harness.file_store import FileStore
from harness.ports import HOST, allocate_port
from harness.process import Process
from harness.server import ProcessServer

SEAWEEDFS = "seaweedfs=4.18"
ACCESS_KEY = "harness"
# Like real keys, it contains characters that must be escaped in a URL.
SECRET_KEY = "harness/s3cret+key"
REGION = "us-east-1"
PRIVATE_BUCKET = "lake"
PUBLIC_BUCKET = "open"

_IDENTITIES = [
    {
        "name": "harness",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    },
    {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
]


class S3(ProcessServer):
    """Share one instance between tests, since SeaweedFS takes 15 seconds to accept its first write."""

    def __init__(self) -> None:
        weed = install_program(SEAWEEDFS, "weed")
        super().__init__()
        self.port = allocate_port()
        self.endpoint = f"http://{HOST}:{self.port}"
        self.client: Any = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"),
        )
        identities = self.directory / "identities.json"
        identities.write_text(json.dumps({"identities": _IDENTITIES}))
        options: dict[str, object] = {
            "dir": self.directory,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            # Without this, a single master waits for an election.
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "filer.localSocket": self.directory / "filer.sock",
            "s3": "true",
            "s3.config": identities,
            "s3.localSocket": self.directory / "s3.sock",
            "s3.port": self.port,
            "s3.port.grpc": allocate_port(),
            "s3.port.iceberg": 0,
        }
        for part in ("master", "volume", "filer"):
            options |= {f"{part}.port": allocate_port(), f"{part}.port.grpc": allocate_port()}
        # No option moves these sockets into `directory`.
        self._sockets = [
            Path(f"/tmp/seaweedfs-{part}-grpc-{options[f'{part}.port.grpc']}.sock")
            for part in ("master", "volume", "filer", "s3")
        ]
        command = [weed, f"-logdir={self.directory}", "server", *(f"-{key}={value}" for key, value in options.items())]
        self.process = Process([str(part) for part in command], self.directory / "seaweedfs.log")

    def _set_up(self) -> None:
        self.start()

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(self._accepts_writes, "SeaweedFS to accept a write")

    def kill(self) -> None:
        super().kill()
        for socket in self._sockets:
            socket.unlink(missing_ok=True)

    def get_file_store(self, prefix: str, bucket: str = PRIVATE_BUCKET) -> S3FileStore:
        return S3FileStore(self, bucket, prefix)

    def _accepts_writes(self) -> bool:
        try:
            existing = {bucket["Name"] for bucket in self.client.list_buckets().get("Buckets", [])}
            for bucket in (PRIVATE_BUCKET, PUBLIC_BUCKET):
                if bucket not in existing:
                    self.client.create_bucket(Bucket=bucket)
                self.client.put_object(Bucket=bucket, Key="ready", Body=b"ready")
        except BotoCoreError, ClientError:
            return False
        return True


@dataclass(frozen=True)
class S3FileStore(FileStore):
    server: S3
    bucket: str
    prefix: str

    @property
    def url(self) -> str:
        return self.build_url()

    @property
    def anonymous_url(self) -> str:
        return f"s3://{self._build_location(self.server.port)}&anonymous=true"

    def build_url(self, *, port: int | None = None, secret: str = SECRET_KEY) -> str:
        return f"s3://{ACCESS_KEY}:{quote(secret, safe='')}@{self._build_location(port or self.server.port)}"

    def _build_location(self, port: int) -> str:
        return f"{self.bucket}/{self.prefix}?endpoint=http://{HOST}:{port}&region={REGION}"

    def _put(self, name: str, content: bytes) -> None:
        self.server.client.put_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}", Body=content)

    def _list_all_names(self) -> list[str]:
        root = f"{self.prefix}/"
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=root)
        return [item["Key"].removeprefix(root) for page in pages for item in page.get("Contents", [])]

    def get(self, name: str) -> bytes:
        return bytes(self.server.client.get_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}")["Body"].read())

    def delete(self, name: str) -> None:
        self.server.client.delete_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}")
