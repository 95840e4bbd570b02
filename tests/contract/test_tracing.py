"""The server and the CLI export spans over OTLP, and only if the OTEL_* variables request it."""

import os
import sys

import pytest
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import mefa
from mefa._common.tracing import export_spans
from mefa._transport.connection import Connection, open_channel
from mefa.v1.fingerprints_pb2 import DownloadReleaseRequest
from tests.support.data import make_customers
from tests.support.otlp import receive_spans
from tests.support.servers import Server, run_cli, wait_until

PRIVATE_TEXT = "private-value"


@pytest.fixture(autouse=True)
def _clear_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def receiver():
    with receive_spans() as running:
        yield running


@pytest.fixture
def instrumented_application(monkeypatch):
    """Instrument gRPC as an application does, and yield its tracer and its exporter."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `set_tracer_provider` cannot be undone.
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    GrpcInstrumentorClient().instrument()
    yield provider.get_tracer("application"), exporter
    GrpcInstrumentorClient().uninstrument()


def get_method_names(spans):
    return {span.name.rpartition("/")[2] for span in spans}


@pytest.mark.slow
def test_traces_continue_into_the_server_and_contain_no_private_data(
    tmp_path, receiver, instrumented_application
):
    tracer, application_exporter = instrumented_application
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    table = make_customers(500, seed=0).assign(region=PRIVATE_TEXT)
    with Server(tmp_path / "store", backends=variables) as server:
        with tracer.start_as_current_span("request") as root, server.create_client() as client:
            dataset = client.seal(table, label="plan")  # This and the release use sandboxes.
            assert len(dataset.release()) > 0
            with pytest.raises(mefa.MefaError, match=PRIVATE_TEXT):
                client.seal(table, label=PRIVATE_TEXT)
        variables |= {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
        run_cli("list", "datasets", env=variables)
        run_cli("health", env=variables)
        assert server.stop() == 0

    server_spans, cli_spans = receiver.list_spans("mefa-server"), receiver.list_spans("mefa-cli")
    trace_id = root.get_span_context().trace_id.to_bytes(16)
    continued_spans = [span for span in server_spans if span.trace_id == trace_id]
    assert get_method_names(continued_spans) >= {"SealDataset", "DownloadRelease"}
    client_spans = application_exporter.get_finished_spans()
    assert get_method_names(client_spans) >= {"SealDataset", "DownloadRelease"}
    client_span_ids = {span.context.span_id.to_bytes(8) for span in client_spans}
    assert {span.parent_span_id for span in continued_spans} <= client_span_ids
    assert any(
        attribute.key == "rpc.grpc.status_code" and attribute.value.int_value == 3
        for span in continued_spans
        for attribute in span.attributes
    )

    assert get_method_names(cli_spans) == {"mefa list", "ListDatasets"}
    (cli_trace_id,) = {span.trace_id for span in cli_spans}
    assert cli_trace_id in {span.trace_id for span in server_spans}
    assert "Check" not in get_method_names(server_spans)

    assert not any(span.events or span.status.message for span in server_spans + cli_spans)
    exported = str(receiver.requests) + "".join(span.to_json() for span in client_spans)
    assert PRIVATE_TEXT not in exported
    assert server.token[-64:] not in exported


@pytest.mark.slow
def test_an_instrumented_server_stream_is_cancellable(server, instrumented_application):
    _, exporter = instrumented_application
    channel = open_channel(server.address, None, None, None)
    connection = Connection(channel, server.address, server.token, 60, 60)
    rpc = connection.fingerprints.DownloadRelease(DownloadReleaseRequest())
    rpc.cancel()
    assert rpc.done()
    (span,) = wait_until(exporter.get_finished_spans)
    assert not span.events
    connection.close()


@pytest.mark.slow
def test_without_the_variables_neither_the_cli_nor_its_server_imports_opentelemetry(tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise SystemExit('imported opentelemetry')")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with Server(tmp_path / "store", backends=variables) as server:
        variables |= {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
        assert run_cli("list", "datasets", env=variables, check=False).returncode == 0


@pytest.mark.parametrize(
    ("variables", "expected_warning"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "must be grpc, got 'http/protobuf'"),
        ({}, "pip install 'mefa[otel]'"),
    ],
)
def test_tracing_is_off_if_it_is_disabled_or_unavailable(
    monkeypatch, receiver, variables, expected_warning
):
    monkeypatch.delitem(sys.modules, "mefa._common.span_export", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    for name, value in (variables | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}).items():
        monkeypatch.setenv(name, value)
    warnings = []
    with export_spans("test", warnings.append) as provider:
        assert provider is None
    assert [expected_warning in each for each in warnings] == ([True] if expected_warning else [])
