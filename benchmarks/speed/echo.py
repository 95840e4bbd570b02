"""A bare grpc.aio server that sends each `Authenticate` message back: the transport alone."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from mefa.v1.authentication_pb2 import AuthenticateRequest


async def _echo(requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
    async for request in requests:
        yield request


async def _serve() -> None:
    server = grpc.aio.server()
    handler: Any = grpc.stream_stream_rpc_method_handler(
        _echo, AuthenticateRequest.FromString, AuthenticateRequest.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(
        "mefa.v1.AuthenticationService", {"Authenticate": handler}
    )
    server.add_generic_rpc_handlers([service])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve())
