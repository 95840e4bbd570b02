"""Send requests to an Open Inference server over gRPC, and classify its errors."""

import re
import ssl
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
import httpx
from google.protobuf.message import DecodeError

from mefa._adapters.grpc.messages import (
    ConfigResponse,
    InferRequest,
    MetadataResponse,
    ModelRequest,
)
from mefa._adapters.http.client import Cert, Verify
from mefa._adapters.http.protocols.base import RequestBody
from mefa._adapters.interface import TransientError
from mefa._adapters.remote.sender import FailureKind, RequestSender, attach_summary, redact_values
from mefa._common.cancellation import OperationCancelled, call_on_cancel
from mefa._io.files import FilePath
from mefa.errors import InvalidInputError, SuspectError

_SERVICE_PATH = "/inference.GRPCInferenceService"
_URL_FORMAT = "grpc://HOST:PORT/MODEL or grpc://HOST:PORT/MODEL/versions/VERSION"
_MODEL_PATH = re.compile(r"/(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?/?")
_METADATA_KEY, _METADATA_VALUE = re.compile(r"[0-9a-z_.-]+(?<!-bin)"), re.compile(r"[ -~]*")
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Calls fail at once between two connection attempts, which by default grow to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)

_FAILURE_KINDS = {
    # MLServer converts HTTP 422 to FAILED_PRECONDITION.
    **dict.fromkeys(
        ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), FailureKind.REJECTED
    ),
    **dict.fromkeys(("INTERNAL", "UNKNOWN"), FailureKind.MODEL_FAULT),
    **dict.fromkeys(
        ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED"), FailureKind.TRANSIENT
    ),
    "RESOURCE_EXHAUSTED": FailureKind.THROTTLED,
}
# gRPC has no status code of its own for either failure.
_SIZE_LIMIT_DETAILS = re.compile(r"larger than max|exceeds maximum size")
_CERTIFICATE_DETAILS = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate", re.IGNORECASE
)


def create_channel(url: httpx.URL, verify: Verify, cert: Cert | None) -> grpc.Channel:
    """Return a channel to the host of `url`, which connects at its first call.

    Raises:
        InvalidInputError: `url`, `verify` or `cert` has a form that gRPC does not support.
    """
    if url.userinfo or url.query or url.fragment:
        raise InvalidInputError(
            f"A gRPC URL must be {_URL_FORMAT}, with no user or query. Put a token in `headers`."
        )
    target = f"dns:///{url.netloc.decode()}"
    if url.scheme == "grpcs":
        return grpc.secure_channel(target, _load_credentials(verify, cert), _CHANNEL_OPTIONS)
    if verify is not True or cert is not None:
        raise InvalidInputError("`verify` and `cert` need TLS. Start the URL with grpcs://.")
    return grpc.insecure_channel(target, _CHANNEL_OPTIONS)


def _load_credentials(verify: Verify, cert: Cert | None) -> grpc.ChannelCredentials:
    if verify is False or isinstance(verify, ssl.SSLContext):
        raise InvalidInputError(
            "For a gRPC endpoint, `verify` must be True or a file or directory of certificate "
            "authorities, since gRPC can neither skip verification nor use an SSLContext."
        )
    if isinstance(cert, tuple) and len(cert) > 2:
        raise InvalidInputError("For a gRPC endpoint, `cert` takes no password. Decrypt the key.")
    authorities = None if verify is True else _read_pem_files(verify)
    if cert is None:
        return grpc.ssl_channel_credentials(authorities)
    chain, key = (cert[0], cert[-1]) if isinstance(cert, tuple) else (cert, cert)
    return grpc.ssl_channel_credentials(authorities, _read_pem_files(key), _read_pem_files(chain))


def _read_pem_files(location: FilePath) -> bytes:
    """Return the content of a file, or the concatenated files of a directory."""
    path = Path(location).expanduser()
    try:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        return b"\n".join(file.read_bytes() for file in files)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path} ({error}).") from None


class GrpcSender(RequestSender):
    """Sends requests for the model that `path` names over `channel`, which it closes."""

    def __init__(
        self,
        channel: grpc.Channel,
        path: str,
        *,
        name: str,
        metadata: Sequence[tuple[str, str]],
        timeout: float,
        rate: float | None,
        retries: int,
    ) -> None:
        super().__init__(name, "", rate, retries)
        self._channel, self._metadata, self._timeout = channel, tuple(metadata), timeout
        self._finalizer = weakref.finalize(self, channel.close)
        if not (match := _MODEL_PATH.fullmatch(path)):
            raise InvalidInputError(f"A gRPC URL must be {_URL_FORMAT}, got the path {path!r}.")
        self._model = ModelRequest(name=match["name"], version=match["version"])
        if not all(
            _METADATA_KEY.fullmatch(key) and _METADATA_VALUE.fullmatch(value)
            for key, value in metadata
        ):
            raise InvalidInputError(
                "For a gRPC endpoint, the names in `headers` must consist of letters, digits and "
                '"-_." and not end in "-bin", and the values must be printable ASCII.'
            )

    def post(self, body: RequestBody) -> bytes:
        model = InferRequest(model_name=self._model.name, model_version=self._model.version)
        try:
            # A parser merges concatenated messages.
            return self._call("ModelInfer", model.SerializeToString() + body.content)
        except grpc.RpcError as error:
            raise self._convert_rpc_error(error) from None

    def fetch_metadata(self, path: str) -> Any:
        """Return the model's configuration if `path` is "/config", and otherwise its metadata."""
        method, decode = (
            ("ModelConfig", _decode_config)
            if path == "/config"
            else ("ModelMetadata", _decode_metadata)
        )
        try:
            return decode(self._call(method, self._model.SerializeToString()))
        except DecodeError:
            raise TransientError(f"its answer is not a valid {method}Response") from None
        except grpc.RpcError as error:
            failure = self._convert_rpc_error(error)
            if isinstance(failure, TransientError) or error.code() is grpc.StatusCode.UNAVAILABLE:
                raise failure from None
        return None

    def close(self) -> None:
        self._finalizer()

    def _call(self, method: str, request: bytes) -> bytes:
        self.rate_limiter.acquire_slot()
        if not self._finalizer.alive:
            raise attach_summary(SuspectError(f"{self.name} is closed."), "closed endpoint")
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"{_SERVICE_PATH}/{method}"
        )
        call = stub.future(request, timeout=self._timeout, metadata=self._metadata)
        try:
            with call_on_cancel(call.cancel):
                return call.result()
        except grpc.FutureCancelledError:
            raise OperationCancelled from None
        finally:
            call.cancel()  # This affects only a call that was interrupted.

    def _convert_rpc_error(self, error: grpc.RpcError) -> Exception:
        status, details = error.code().name, error.details() or ""
        redacted = redact_values(details, (value for _, value in self._metadata))
        if status == "UNAVAILABLE" and _CERTIFICATE_DETAILS.search(details):
            return self._create_certificate_error(redacted)
        kind = _FAILURE_KINDS.get(status, FailureKind.PERMANENT)
        if status == "RESOURCE_EXHAUSTED" and _SIZE_LIMIT_DETAILS.search(details):
            kind = FailureKind.TOO_LARGE
        return self._create_status_error(kind, f"gRPC {status}", redacted)


def _decode_metadata(content: bytes) -> dict[str, Any]:
    response = MetadataResponse.FromString(content)
    return {
        field: [
            {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            for tensor in getattr(response, field)
        ]
        for field in ("inputs", "outputs")
    }


def _decode_config(content: bytes) -> dict[str, Any]:
    config = ConfigResponse.FromString(content).config
    inputs = [{"name": tensor.name, "optional": tensor.optional} for tensor in config.input]
    return {"max_batch_size": config.max_batch_size, "input": inputs}
