"""Decides, from the standard OTEL_* variables, whether the CLI or the server exports spans.

This module imports OpenTelemetry only if those variables request an export.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


def _get_otlp_setting(name: str) -> str:
    """Return the OTLP exporter's setting `name`. The variable for traces takes precedence."""
    general_value = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general_value


def _is_export_requested() -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters := os.environ.get("OTEL_TRACES_EXPORTER"):
        return "otlp" in exporters.lower().replace(" ", "").split(",")
    return bool(_get_otlp_setting("ENDPOINT"))


@contextmanager
def export_spans(service_name: str, warn: Callable[[str], None]) -> Iterator[TracerProvider | None]:
    """Yield a provider that exports over OTLP, or None if tracing is off, and flush it on exit.

    The exporter opens a gRPC channel, so a process must not fork inside this context.

    Args:
        service_name: The `service.name` of the spans, unless the environment sets one.
        warn: Receives the reason if the requested export is impossible. That is not an error,
            because a platform often sets the OTEL_* variables for every program that it runs.
    """
    provider = None
    if _is_export_requested():
        if (protocol := _get_otlp_setting("PROTOCOL")) not in ("", "grpc"):
            warn(f"Tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL must be grpc, got {protocol!r:.40}.")
        else:
            try:
                from mefa._common.span_export import create_tracer_provider
            except ModuleNotFoundError:
                warn("Tracing is off: it needs `pip install 'mefa[otel]'`.")
            else:
                provider = create_tracer_provider(service_name)
    try:
        yield provider
    finally:
        if provider:
            provider.shutdown()
