"""Generic gRPC clients that use only the health and reflection services, with no generated Tailrace code."""

from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Node
from harness.ports import HOST


class _BearerTokenInterceptor(grpc.StreamStreamClientInterceptor):
    def __init__(self, token: str) -> None:
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_stream_stream(self, continuation: Any, details: Any, requests: Any) -> Any:
        return continuation(details._replace(metadata=self._metadata), requests)


def open_channel(node: Node, token: str | None = None) -> grpc.Channel:
    """`token` is sent only on bidirectional streams, which reflection uses."""
    channel = grpc.insecure_channel(f"{HOST}:{node.port}", [("grpc.enable_http_proxy", 0)])
    return grpc.intercept_channel(channel, _BearerTokenInterceptor(token)) if token else channel


def get_health(channel: grpc.Channel) -> str:
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    return str(reply.ServingStatus.Name(reply.status))


def list_methods(channel: grpc.Channel) -> dict[str, Any]:
    """Returns each method's descriptor, by path."""
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = [pool.FindServiceByName(name) for name in database.get_services()]
    return {f"/{service.full_name}/{method.name}": method for service in services for method in service.methods}


def call_method(channel: grpc.Channel, path: str, **fields: Any) -> None:
    request = GetMessageClass(list_methods(channel)[path].input_type)(**fields)
    channel.unary_unary(path)(request.SerializeToString(), timeout=10)
