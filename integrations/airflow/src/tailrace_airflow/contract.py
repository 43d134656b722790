"""The methods and messages of proto/coordinator.proto, loaded from the descriptor set that the build generates.

Generated classes would restrict the package to one range of protobuf versions. A descriptor set loads in all of them.
"""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "tailrace.v2"
SERVICE = f"{PACKAGE}.Coordinator"


@dataclass(frozen=True)
class Method:
    path: str
    request_class: Any
    response_class: Any


@cache
def get_method(name: str) -> Method:
    descriptor = _load_pool().FindServiceByName(SERVICE).methods_by_name[name]
    return Method(
        path=f"/{SERVICE}/{name}",
        request_class=_get_message_class(descriptor.input_type),
        response_class=_get_message_class(descriptor.output_type),
    )


@cache
def get_enum_names(enum_name: str) -> dict[int, str]:
    """Returns the `--json` spelling of each value by number, such as "per_split" for CONSISTENCY_PER_SPLIT."""
    descriptor = _load_pool().FindEnumTypeByName(f"{PACKAGE}.{enum_name}")
    prefix = re.sub(r"(?<!^)(?=[A-Z])", "_", enum_name).upper() + "_"
    return {value.number: value.name.removeprefix(prefix).lower() for value in descriptor.values}


@cache
def _load_pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    descriptor_set = files("tailrace_airflow").joinpath("contract.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


def _get_message_class(descriptor: Any) -> Any:
    if hasattr(message_factory, "GetMessageClass"):
        return message_factory.GetMessageClass(descriptor)
    return _get_legacy_factory().GetPrototype(descriptor)


@cache
def _get_legacy_factory() -> Any:
    """Returns the factory for protobuf before 4.22. It is shared, so that each message type has one class."""
    return message_factory.MessageFactory(_load_pool())
