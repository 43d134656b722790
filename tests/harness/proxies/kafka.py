"""A loopback proxy that makes a broker's fetch responses look like those of a newly elected leader."""

import socket
import struct
from contextlib import suppress

from harness.kafka import Kafka
from harness.ports import HOST
from harness.sockets import accept_connections, read_exactly, start_daemon_thread

_FETCH_API_KEY = 1
# Metadata and FindCoordinator, whose responses have the broker's address.
_DISCOVERY_API_KEYS = (3, 10)
# These versions of the fetch response have one layout.
_FETCH_VERSIONS = range(13, 19)
# In a response for one partition: the offsets of the high watermark and of the records' length.
_HIGH_WATERMARK_INDEX = 39
_RECORDS_INDEX = 68


class LaggingLeaderProxy:
    """The first `response_count` fetch responses end at `high_watermark`, which must be where a record batch starts.

    A follower learns the high watermark one fetch late, so it answers like this just after it has become the leader.
    The topic must have one partition and no aborted transactions. Use the proxy in `with`, at `url`.
    """

    def __init__(self, kafka: Kafka, high_watermark: int, response_count: int) -> None:
        self.remaining_response_count = response_count
        self._broker_port = kafka.port
        self._high_watermark = high_watermark
        self._listener = socket.create_server((HOST, 0))
        self._port: int = self._listener.getsockname()[1]
        self.url = f"kafka://{HOST}:{self._port}"

    def _relay_requests(self, client: socket.socket) -> None:
        """Relays `client`'s requests sequentially, as the broker processes them."""
        with suppress(OSError, EOFError), client, socket.create_connection((HOST, self._broker_port)) as broker:
            while True:
                request = _read_frame(client)
                _write_frame(broker, request)
                _write_frame(client, self._rewrite_response(request, _read_frame(broker)))

    def _rewrite_response(self, request: bytes, response: bytes) -> bytes:
        api_key, api_version = struct.unpack_from(">hh", request)
        if api_key in _DISCOVERY_API_KEYS:
            return response.replace(_encode_address(self._broker_port), _encode_address(self._port))
        if api_key != _FETCH_API_KEY or not self.remaining_response_count:
            return response
        assert api_version in _FETCH_VERSIONS, f"the proxy cannot parse fetch version {api_version}"
        self.remaining_response_count -= 1
        return _lower_high_watermark(response, self._high_watermark)

    def __enter__(self) -> LaggingLeaderProxy:
        start_daemon_thread(lambda: accept_connections(self._listener, self._relay_requests))
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _lower_high_watermark(response: bytes, high_watermark: int) -> bytes:
    """Sets the high watermark and the last stable offset, and removes the record batches from that offset on."""
    length, start = _decode_varint(response, _RECORDS_INDEX)
    records_end = start + max(length - 1, 0)
    end = start
    while end < records_end:
        base_offset, batch_length = struct.unpack_from(">qi", response, end)
        if base_offset >= high_watermark:
            break
        end += struct.calcsize(">qi") + batch_length
    header = bytearray(response[:_RECORDS_INDEX])
    struct.pack_into(">qq", header, _HIGH_WATERMARK_INDEX, high_watermark, high_watermark)
    return bytes(header) + _encode_varint(end - start + 1) + response[start:end] + response[records_end:]


def _decode_varint(data: bytes, index: int) -> tuple[int, int]:
    """Returns the unsigned value at `index`, and the index after it."""
    if data[index] < 0x80:
        return data[index], index + 1
    high_bits, end = _decode_varint(data, index + 1)
    return high_bits << 7 | data[index] & 0x7F, end


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_address(port: int) -> bytes:
    return HOST.encode() + struct.pack(">i", port)


def _read_frame(connection: socket.socket) -> bytes:
    return read_exactly(connection, int.from_bytes(read_exactly(connection, 4)))


def _write_frame(connection: socket.socket, frame: bytes) -> None:
    connection.sendall(len(frame).to_bytes(4) + frame)
