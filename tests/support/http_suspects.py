"""A loopback HTTP server with configurable responses, and helpers for model protocols."""

import itertools
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np

V2, V1 = "/v2/models/m/infer", "/v1/models/m:predict"


def build_tensor(name, data, datatype="FP32"):
    """Return an output tensor of the Open Inference protocol."""
    data = np.asarray(data)
    return {"name": name, "shape": list(data.shape), "datatype": datatype, "data": data.tolist()}


def decode_v2_rows(body):
    return np.reshape(body["inputs"][0]["data"], body["inputs"][0]["shape"])


@contextmanager
def serve_http(respond, metadata=None, tls=None):
    """`respond(body, headers)` returns an answer, or a status with its headers and an answer.

    Bodies are JSON, or else bytes. `metadata` is the answer to any GET, or a function of its path.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply((metadata(self.path) if callable(metadata) else metadata) or (404, {}, {}))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_json = self.headers["Content-Type"] == "application/json"
            self.reply(respond(json.loads(body) if is_json else body, self.headers))

        def reply(self, answer):
            status, headers, answer = answer if isinstance(answer, tuple) else (200, {}, answer)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            with suppress(ConnectionError):  # the client has timed out
                self.send_response(status)
                for header in {**headers, "Content-Length": len(content)}.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def build_v2_metadata(*inputs, config=None):
    described = [dict(zip(("name", "datatype", "shape"), each, strict=True)) for each in inputs]
    return {
        "/v2/models/m": {"inputs": described, "outputs": [{"name": "p"}]},
        "/v2/models/m/config": config,
    }.get


def build_tf_serving_metadata(inputs, outputs=(("p", "DT_FLOAT", [-1]),)):
    def describe_tensors(tensors):
        return {
            name: {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(n)} for n in shape]}}
            for name, dtype, shape in tensors
        }

    default = {
        "serving_default": {
            "inputs": describe_tensors(inputs),
            "outputs": describe_tensors(outputs),
        }
    }
    return {
        "/v1/models/m/metadata": {"metadata": {"signature_def": {"signature_def": default}}}
    }.get


class RenewingAuth(httpx.Auth):
    """Sends a token, and retries once with the next token after HTTP 401."""

    def __init__(self):
        self.tokens = (f"token-secret-{n}" for n in itertools.count())
        self.token = next(self.tokens)

    def auth_flow(self, request):
        request.headers["X-Token"] = self.token
        if (yield request).status_code == 401:
            request.headers["X-Token"] = self.token = next(self.tokens)
            yield request
