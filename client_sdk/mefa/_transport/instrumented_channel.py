"""Keeps server streams cancellable under OpenTelemetry's gRPC instrumentation.

The instrumentation wraps a unary-stream call in a generator, which has no `cancel` method and
copies the server's error message into the span. It does neither to a stream-stream call, and the
two kinds are identical on the wire.
"""

import sys
from collections.abc import Callable
from typing import Any, cast

import grpc


class _StreamingRequestChannel:
    """A proxy for a channel that makes each unary-stream call as a stream-stream call."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method: Any = self._channel.stream_stream(*args, **kwargs)
        return lambda request, **options: method(iter([request]), **options)


def adapt_instrumented_channel(channel: grpc.Channel) -> grpc.Channel:
    """Return the channel on which to create stubs, which is `channel` unless it may be traced."""
    if "opentelemetry.instrumentation.grpc" not in sys.modules:
        return channel
    return cast("grpc.Channel", _StreamingRequestChannel(channel))
