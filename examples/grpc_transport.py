"""A gRPC service as a transport. Its messages stay under gRPC's default cap of 4 MB.

Requests are tensorpost messages too, so it needs no .proto file. It needs `pip install grpcio`.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

import tensorpost as tp

PIECE_SIZE = 1 << 20


class GrpcProvider(tp.Provider):
    """Adds the service to a `grpc.server`."""

    def __init__(self, server: grpc.Server) -> None:
        self._bodies: dict[str, tp.Buffer] = {}
        methods = {"Read": grpc.unary_stream_rpc_method_handler(self._read, tp.decode)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bodies", methods)])

    def offer(self, ref: str, body: tp.Buffer, receivers: int | None) -> None:
        if receivers is not None:
            raise tp.EncodeError("this provider cannot count receivers; call release instead")
        self._bodies[ref] = body

    def withdraw(self, ref: str) -> None:
        self._bodies.pop(ref, None)

    def _read(self, request: tuple[str, int, int], context: Any) -> Iterator[bytes]:
        ref, start, stop = request
        body = self._bodies.get(ref) or context.abort(
            grpc.StatusCode.NOT_FOUND, "no such reference"
        )
        for offset in range(start, min(stop, body.size), PIECE_SIZE):
            yield bytes(body.read(offset, min(PIECE_SIZE, stop - offset)))


class GrpcSource(tp.Source):
    def __init__(self, channel: grpc.Channel) -> None:
        self._read = channel.unary_stream("/Bodies/Read", request_serializer=tp.encode)

    def open(self, ref: str, start: int, stop: int) -> GrpcStream:
        return GrpcStream(self._read((ref, start, stop)))


class GrpcStream:
    def __init__(self, call: Any) -> None:
        self._call, self._piece = call, io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        if n := self._piece.readinto(buffer):
            return n
        try:
            self._piece = io.BytesIO(next(self._call, b""))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise tp.ExpiredError("the server does not have the reference") from None
            raise ConnectionError(error.code().name) from error  # which is retried
        return self._piece.readinto(buffer)

    def close(self) -> None:
        self._call.cancel()


def main() -> None:
    import sys

    from demo import DEFAULT_MODEL, find_weights, fingerprint

    from tensorpost.testing import assert_transport

    server = grpc.server(ThreadPoolExecutor(8))
    provider, port = GrpcProvider(server), server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        source = GrpcSource(channel)
        assert_transport(provider, source)
        weights = find_weights(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL)
        message = tp.encode(weights, provider=provider)
        assert fingerprint(tp.decode(message, source=source)) == fingerprint(weights)
        print(f"the contract holds, and {tp.inspect(message)['nbytes'] / 1e6:,.0f} MB came whole")
    server.stop(0).wait()


if __name__ == "__main__":
    main()
