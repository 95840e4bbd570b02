"""Traces a CLI command and its gRPC calls, if the OTEL_* variables request that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from mefa._common.tracing import export_spans

# These run indefinitely, so a root span would never be exported. Each call is its own trace.
_COMMANDS_WITHOUT_ROOT_SPAN = frozenset({"monitor"})


@contextmanager
def trace_command(command_name: str) -> Iterator[None]:
    """Export a span named `mefa COMMAND_NAME`, with a child span for each gRPC call."""
    with ExitStack() as stack:
        provider = stack.enter_context(
            export_spans("mefa-cli", lambda message: click.echo(f"Note: {message}", err=True))
        )
        if provider:
            from opentelemetry import trace
            from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient

            instrumentor = GrpcInstrumentorClient()  # type: ignore[no-untyped-call]
            trace.set_tracer_provider(provider)  # The instrumentor uses only the global provider.
            instrumentor.instrument()
            stack.callback(instrumentor.uninstrument)
            if command_name not in _COMMANDS_WITHOUT_ROOT_SPAN:
                tracer = provider.get_tracer("mefa")
                stack.enter_context(tracer.start_as_current_span(f"mefa {command_name}"))
        yield
