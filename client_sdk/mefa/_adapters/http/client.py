"""Send requests to an HTTP endpoint, with TLS and secret redaction, and classify its errors.

This module is independent of the wire format, which the `protocols` package defines.
"""

import email.utils
import json
import math
import ssl
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from mefa._adapters.http.protocols.base import RequestBody
from mefa._adapters.interface import TransientError
from mefa._adapters.remote.sender import FailureKind, RequestSender, attach_summary, redact_values
from mefa._io.files import FilePath
from mefa.errors import InvalidInputError, SuspectError

type Verify = bool | FilePath | ssl.SSLContext
# This is one file with the certificate and its key, or (certificate, key[, key password]).
type Cert = FilePath | tuple[FilePath, FilePath] | tuple[FilePath, FilePath, str]

_NON_SECRET_HEADERS = {
    "accept", "accept-encoding", "connection", "content-length", "content-type", "host",
    "user-agent",
}  # fmt: skip

_FAILURE_KINDS = {
    **dict.fromkeys((400, 422), FailureKind.REJECTED),
    413: FailureKind.TOO_LARGE,
    # SageMaker reports every model error as 424.
    **dict.fromkeys((424, 500), FailureKind.MODEL_FAULT),
    **dict.fromkeys((429, 529), FailureKind.THROTTLED),
    **dict.fromkeys((408, 409, 425, 502, 503, 504, 507, 520, 524), FailureKind.TRANSIENT),
}
# These servers give a status another meaning, which a string in the response body identifies.
_FAILURE_KINDS_BY_BODY = {
    (400, b"--http-max-input-size"): FailureKind.TOO_LARGE,  # This is Triton's size limit.
    (503, b'"InternalServerException"'): FailureKind.MODEL_FAULT,  # A TorchServe handler failed.
}


def create_ssl_context(verify: Verify, cert: Cert | None) -> ssl.SSLContext:
    """Return a context that trusts `verify` and presents the client certificate `cert`.

    httpx deprecates passing these options as paths, so they are loaded here.

    Raises:
        InvalidInputError: `verify` or `cert` cannot be loaded.
    """
    context = _create_verifying_context(verify)
    if cert is not None:
        try:
            context.load_cert_chain(*(cert if isinstance(cert, tuple) else (cert,)))
        except (OSError, TypeError, ValueError) as error:
            raise InvalidInputError(
                f"Cannot load `cert` ({error}). Give a PEM file with a certificate and its key, "
                "or (certificate, key), or (certificate, key, password)."
            ) from None
    return context


def _create_verifying_context(verify: Verify) -> ssl.SSLContext:
    if isinstance(verify, bool | ssl.SSLContext):
        return httpx.create_ssl_context(verify)
    try:
        if (path := Path(verify).expanduser()).is_dir():
            return ssl.create_default_context(capath=path)
        return ssl.create_default_context(cafile=path)
    except (OSError, TypeError) as error:
        raise InvalidInputError(
            f"Cannot load `verify` ({error}). Pass a PEM file or a directory of certificate "
            "authorities, an SSLContext, True or False."
        ) from None


def redact_secrets(text: str, request: httpx.Request, passwords: Iterable[str]) -> str:
    """Replace `passwords` and the header and query values of `request` in `text` with "***".

    `request` must be the request that was sent, so that it includes whatever `auth` added.
    """
    headers = [value for name, value in request.headers.items() if name not in _NON_SECRET_HEADERS]
    url = request.url
    return redact_values(
        text, [*headers, *passwords, url.password, url.query.decode(), *url.params.values()]
    )


class HttpSender(RequestSender):
    """Sends requests over HTTP with `client`, which it closes."""

    def __init__(
        self,
        client: httpx.Client,
        url: httpx.URL,
        *,
        name: str,
        passwords: Sequence[str],
        rate: float | None,
        retries: int,
    ) -> None:
        super().__init__(name, url.path, rate, retries)
        self.client, self._url = client, url
        self._passwords = passwords  # A request holds these only in encoded form.
        weakref.finalize(self, client.close)

    def post(self, body: RequestBody) -> bytes:
        url = self._url.copy_with(path=body.path) if body.path else self._url
        response = self._send("POST", url, body)
        if not response.is_success:
            raise self._convert_error_response(response)
        return response.content

    def fetch_metadata(self, path: str) -> Any:
        response = self._send("GET", self._url.copy_with(path=path), None)
        if response.is_success:
            with suppress(ValueError, RecursionError):  # A gateway may serve a page at every path.
                return json.loads(response.content)
        elif isinstance(error := self._convert_error_response(response), TransientError):
            raise error
        return None

    def close(self) -> None:
        self.client.close()

    def _send(self, method: str, url: httpx.URL, body: RequestBody | None) -> httpx.Response:
        self.rate_limiter.acquire_slot()
        content, headers = body[:2] if body else (None, None)
        try:
            return self.client.request(method, url, content=content, headers=headers)
        except httpx.LocalProtocolError:  # Its message would quote the header.
            raise InvalidInputError("One of the endpoint's headers is malformed.") from None
        except httpx.RequestError as error:
            raise self._convert_request_error(error) from None
        except Exception as error:  # This comes from `auth`, and may contain a secret.
            failure = SuspectError(
                f"Preparing a request to {self.name} raised {type(error).__name__}. Check `auth`."
            )
            raise attach_summary(failure, "request preparation failed") from error

    def _convert_request_error(self, error: httpx.RequestError) -> Exception:
        summary = type(error).__name__
        details = redact_secrets(str(error), error.request, self._passwords)
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return self._create_certificate_error(f"{summary} {details}")
        return self._create_status_error(FailureKind.TRANSIENT, summary, details)

    def _convert_error_response(self, response: httpx.Response) -> Exception:
        return self._create_status_error(
            _classify_response(response),
            f"HTTP {response.status_code}",
            redact_secrets(response.text, response.request, self._passwords),
            _parse_retry_after(response.headers),
        )


def _classify_response(response: httpx.Response) -> FailureKind:
    for (status, marker), kind in _FAILURE_KINDS_BY_BODY.items():
        if response.status_code == status and marker in response.content:
            return kind
    return _FAILURE_KINDS.get(response.status_code, FailureKind.PERMANENT)


def _parse_retry_after(headers: httpx.Headers) -> float | None:
    """Return the delay in seconds that retry-after-ms or else Retry-After specifies, or None."""
    for name, units_per_second in (("retry-after-ms", 1_000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (delay := float(headers.get(name, ""))) < math.inf:
                return delay / units_per_second
    with suppress(ValueError, OverflowError):
        retry_time = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        return max(retry_time.timestamp() - time.time(), 0.0)
    return None
