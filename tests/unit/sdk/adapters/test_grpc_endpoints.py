"""TLS, errors and options of gRPC endpoints. contract/test_peers.py checks the wire format."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import trustme

import mefa
from mefa import Endpoint
from mefa._adapters.grpc import messages
from mefa._common.cancellation import CancellationToken, OperationCancelled
from mefa.cli.options import load_suspect

RECORDS = np.arange(8.0)[:, None]
ANSWERS = RECORDS.ravel().tolist()


def echo_input(request, context):
    [tensor] = request.inputs
    return messages.InferResponse(outputs=[tensor], raw_output_contents=request.raw_input_contents)


@contextmanager
def serve_grpc(infer=echo_input, credentials=None, options=(), **constant_responses):
    """Yield the URL of a loopback server. `constant_responses` has the other methods by name."""
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(lambda *_, each=each: each.SerializeToString())
        for name, each in constant_responses.items()
    }
    handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(
        infer, messages.InferRequest.FromString, messages.InferResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [service], options=options)
    if credentials:
        url = f"grpcs://127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}/m"
    else:
        url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}/m"
    server.start()
    try:
        yield url
    finally:
        server.stop(0).wait()


def test_the_cli_sends_the_name_the_version_and_the_headers():
    def infer(request, context):
        assert (request.model_name, request.model_version) == ("m", "3")
        assert dict(context.invocation_metadata())["x-key"] == "secret"
        return echo_input(request, context)

    with serve_grpc(infer) as url:
        settings = {"headers": {"X-Key": "secret"}, "retries": 0}
        with load_suspect(f"{url}/versions/3", settings) as endpoint:
            assert endpoint(RECORDS) == ANSWERS
        with pytest.raises(mefa.SuspectError, match="is closed"):
            endpoint(RECORDS)


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "INT8", "UINT64"])
def test_a_declared_datatype_and_tritons_batch_limit_are_used(datatype):
    def infer(request, context):
        assert (request.inputs[0].datatype, request.inputs[0].shape) == (datatype, [4, 1])
        return echo_input(request, context)

    declared = [{"name": "x", "datatype": datatype, "shape": [-1, 1]}]
    with serve_grpc(
        infer,
        ModelMetadata=messages.MetadataResponse(inputs=declared, outputs=declared),
        ModelConfig=messages.ConfigResponse(config={"max_batch_size": 4}),
    ) as url:
        assert Endpoint(url, retries=0)(RECORDS) == ANSWERS


def test_a_batch_above_the_servers_message_limit_is_split():
    records = np.arange(800.0).reshape(8, 100)
    with serve_grpc(options=[("grpc.max_receive_message_length", 2_000)]) as url:
        assert Endpoint(url, retries=0)(records) == records.tolist()


@pytest.mark.parametrize("status", ["INVALID_ARGUMENT", "INTERNAL"])
def test_a_refused_record_is_reported_without_secrets_or_skipped(status):
    def infer(request, context):
        if 5 in request.inputs[0].contents.fp64_contents:
            context.abort(grpc.StatusCode[status], "bad record for the token hunter2")
        return echo_input(request, context)

    options = {"headers": {"authorization": "Bearer hunter2"}, "retries": 0}
    with serve_grpc(infer) as url:
        with pytest.raises(mefa.SuspectError, match=r"for the token \*\*\*") as caught:
            Endpoint(url, **options)(RECORDS)
        endpoint = Endpoint(url, skip_refused=True, **options)
        assert endpoint(RECORDS[:1]) == ANSWERS[:1]
        assert endpoint(RECORDS) == [*ANSWERS[:5], None, *ANSWERS[6:]]
    assert caught.value.summary == f"gRPC {status}"


def test_an_outage_is_retried_and_then_reported():
    statuses = [grpc.StatusCode.UNAVAILABLE] * 2

    def infer(request, context):
        return context.abort(statuses.pop(), "") if statuses else echo_input(request, context)

    with serve_grpc(infer) as url:
        with pytest.raises(mefa.SuspectError, match="still fails") as caught:
            Endpoint(url, retries=0)(RECORDS)
        assert Endpoint(url)(RECORDS) == ANSWERS
    assert caught.value.summary == "gRPC UNAVAILABLE"


def test_mutual_tls_needs_a_trusted_authority_and_a_client_certificate(tmp_path):
    authority = trustme.CA()
    server_cert, client_cert = map(authority.issue_cert, ("127.0.0.1", "client.test"))
    (directory := tmp_path / "authorities").mkdir()
    authority.cert_pem.write_to_path(ca_path := directory / "ca.pem")
    client_cert.private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "client.pem")
    key_pair = server_cert.private_key_pem.bytes(), server_cert.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([key_pair], authority.cert_pem.bytes(), True)
    with serve_grpc(credentials=credentials) as url:
        for verify in (ca_path, directory):
            assert Endpoint(url, verify=verify, cert=cert)(RECORDS) == ANSWERS
        with pytest.raises(mefa.SuspectError, match="still fails"):
            Endpoint(url, verify=ca_path, retries=0)(RECORDS)
        with pytest.raises(mefa.SuspectError, match="is not trusted") as caught:
            Endpoint(url, cert=cert, retries=0)(RECORDS)
    assert caught.value.summary == "untrusted certificate"


def test_cancellation_ends_a_call_in_progress():
    token, has_returned = CancellationToken(), threading.Event()

    def infer(request, context):
        token.cancel()
        has_returned.wait(60)
        return echo_input(request, context)

    with serve_grpc(infer) as url:
        with token.activate(), pytest.raises(OperationCancelled):
            Endpoint(url)(RECORDS)
        has_returned.set()


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("grpc://127.0.0.1:1", {}, "HOST:PORT/MODEL"),
        ("grpc://127.0.0.1:1/v2/models/m/infer", {}, "HOST:PORT/MODEL"),
        ("grpc://user:password@127.0.0.1:1/m", {}, "no user or query"),
        ("grpc://127.0.0.1:1/m?version=2", {}, "no user or query"),
        ("grpc://127.0.0.1:1/m", {"auth": ("user", "password")}, "no `auth`"),
        ("grpc://127.0.0.1:1/m", {"template": '"{{rows}}"'}, "no `template`"),
        ("grpc://127.0.0.1:1/m", {"model": "other"}, "no `model`"),
        ("grpc://127.0.0.1:1/m", {"protocol": "mlflow"}, "must be 'open-inference'"),
        ("grpc://127.0.0.1:1/m", {"headers": {"key": "a\nb"}}, "printable ASCII"),
        ("grpc://127.0.0.1:1/m", {"verify": False}, "need TLS"),
        ("grpcs://127.0.0.1:1/m", {"verify": False}, "skip verification"),
        (
            "grpcs://127.0.0.1:1/m",
            {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
            "SSLContext",
        ),
    ],
)
def test_an_option_that_cannot_apply_is_refused(url, options, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        Endpoint(url, **options)
