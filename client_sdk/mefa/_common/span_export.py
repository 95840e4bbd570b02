"""Exports spans over OTLP without their error messages. This module needs the `otel` extra."""

from collections.abc import Sequence

import opentelemetry.instrumentation.grpc  # noqa: F401  A partly installed extra must fail here.
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import Status


def _redact_span(span: ReadableSpan) -> ReadableSpan:
    """Return a copy of `span` without events and without a status description.

    The instrumentation writes error messages to both, and a message can quote a record.
    """
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=span.attributes,
        kind=span.kind,
        status=Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


class _RedactingExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_redact_span(span) for span in spans])


def create_tracer_provider(service_name: str) -> TracerProvider:
    """Return a provider that the OTEL_* variables configure. They override `service_name`."""
    resource = Resource.create({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_RedactingExporter()))
    return provider
