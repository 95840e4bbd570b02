"""An OTLP/gRPC receiver on loopback, built on OpenTelemetry's own service definition."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class SpanReceiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, url):
        self.url, self.requests = url, []

    def Export(self, request, context):  # noqa: N802
        self.requests.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def list_spans(self, service_name):
        return [
            span
            for request in self.requests
            for group in request.resource_spans
            for attribute in group.resource.attributes
            if (attribute.key, attribute.value.string_value) == ("service.name", service_name)
            for scope in group.scope_spans
            for span in scope.spans
        ]


@contextmanager
def receive_spans():
    server = grpc.server(ThreadPoolExecutor(2))
    receiver = SpanReceiver(f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    server.start()
    try:
        yield receiver
    finally:
        server.stop(None).wait()
