"""Traces the server's calls with OpenTelemetry's gRPC instrumentation."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from mefa._common.tracing import export_spans

_log = logging.getLogger(__name__)


class _TracingInterceptor(grpc.aio.ServerInterceptor):
    """Applies OpenTelemetry's interceptor to the handlers that `RequestInterceptor` returns.

    OpenTelemetry expects an async generator for a response stream, but those handlers are
    coroutines that call `context.write`. It is therefore given each one as a unary handler.
    """

    def __init__(self, instrumentation: Any) -> None:
        self._instrumentation = instrumentation

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None

        async def get_unary_handler(_: grpc.HandlerCallDetails) -> Any:
            return grpc.stream_unary_rpc_method_handler(
                handler.stream_unary or handler.stream_stream
            )

        traced_handler = await self._instrumentation.intercept_service(
            get_unary_handler, handler_call_details
        )
        behavior_name = "stream_stream" if handler.response_streaming else "stream_unary"
        return handler._replace(**{behavior_name: traced_handler.stream_unary})


@contextmanager
def trace_calls() -> Iterator[list[grpc.aio.ServerInterceptor]]:
    """Yield the interceptors that precede `RequestInterceptor`: none if tracing is off.

    Enter this after the sandbox pool has forked, because the exporter starts gRPC's threads.
    """
    with export_spans("mefa-server", _log.warning) as provider:
        if provider is None:
            yield []
            return
        from opentelemetry.instrumentation.grpc import aio_server_interceptor, filters

        instrumentation = aio_server_interceptor(  # type: ignore[no-untyped-call]
            provider, filters.negate(filters.health_check())
        )
        yield [_TracingInterceptor(instrumentation)]
