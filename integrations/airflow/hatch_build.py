"""Compiles proto/coordinator.proto into a descriptor set in the wheel, so that no generated code is committed."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

DESCRIPTOR_PATH = "src/tailrace_airflow/contract.binpb"


class DescriptorSetBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source distribution contains its own copy of the proto directory.
        proto_directory = root / "proto" if (root / "proto").is_dir() else root.parents[1] / "proto"
        options = [f"--proto_path={proto_directory}", f"--descriptor_set_out={root / DESCRIPTOR_PATH}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, "coordinator.proto"], check=True)
        build_data["artifacts"].append(f"/{DESCRIPTOR_PATH}")
