"""Manages the gRPC channel to a server, with authentication, retries and error conversion."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import grpc
import tenacity

from mefa._common import cancellation
from mefa._common.conventions import is_local_address
from mefa._io.files import FilePath, read_file
from mefa._transport.background_call import BackgroundCall, CallError
from mefa._transport.instrumented_channel import adapt_instrumented_channel
from mefa.errors import AccessError, MefaError, UnavailableError, create_error_from_status
from mefa.v1 import (
    authentication_pb2_grpc,
    evaluation_pb2_grpc,
    fingerprints_pb2_grpc,
    jobs_pb2_grpc,
    monitors_pb2_grpc,
)

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 256 * 2**20),  # wide queries exceed gRPC's 4 MiB
    ("grpc.keepalive_time_ms", 30_000),  # a slow suspect leaves its stream idle
    ("grpc.http2.max_pings_without_data", 0),
    # Find a restarted server within a second. The "min" is how long a connection may take.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 20_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit another's backoff
)
_TRANSIENT_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
)
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, min=0.1, max=5)  # seconds
# This applies to calls that queue on the server, and then read or rewrite whole tables.
_LONG_TIMEOUT_SECONDS = 3_600
# If the server has never responded, a wrong address is more likely than a restart, so only this
# fraction of the reconnect timeout applies.
_INITIAL_CONNECT_TIMEOUT_FRACTION = 0.05
_READ_ONLY_PREFIXES = ("Get", "List", "Watch")  # of the RPCs that create and delete no resource


class PartialList(Protocol):
    """A list of resources whose last page has not been fetched."""

    def fetch_all(self) -> None:
        """Fetch the remaining pages."""


def open_channel(
    address: str, tls: bool | None, ca: FilePath | None, identity: tuple[FilePath, FilePath] | None
) -> grpc.Channel:
    """Open a gRPC channel to `address`.

    Args:
        address: HOST:PORT, or unix:PATH.
        tls: Whether to use TLS. None enables it with `ca`, `identity` or a non-local address.
        ca: The CA certificate file, or None for the default roots.
        identity: The client's certificate and key files, for mutual TLS.
    """
    if tls is None:
        tls = bool(ca or identity) or not is_local_address(address)
    if not tls:
        return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
    certificate, key = map(read_file, identity) if identity else (None, None)
    credentials = grpc.ssl_channel_credentials(read_file(ca) if ca else None, key, certificate)
    return grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)


class Connection:
    """The service stubs of one channel, with methods that call them and retry transient failures.

    The call methods raise `MefaError` in place of gRPC's errors.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        address: str,
        token: str,
        reconnect_timeout: float,
        timeout: float,
    ) -> None:
        if not (token.isascii() and token.isprintable()):
            raise AccessError(
                "`token` must contain only printable ASCII characters. Copy it again."
            )
        channel = adapt_instrumented_channel(channel)
        self.fingerprints = fingerprints_pb2_grpc.FingerprintServiceStub(channel)
        self.audits = authentication_pb2_grpc.AuthenticationServiceStub(channel)
        self.evaluations = evaluation_pb2_grpc.EvaluationServiceStub(channel)
        self.jobs = jobs_pb2_grpc.JobServiceStub(channel)
        self.monitors = monitors_pb2_grpc.MonitorServiceStub(channel)
        self.metadata = (("authorization", f"Bearer {token}"),)
        self._channel, self._address, self._reconnect_timeout = channel, address, reconnect_timeout
        self.timeout, self._process_id = timeout, os.getpid()
        self._has_answered = self._is_closed = False
        self._last_response_time = -math.inf
        self._read_only_methods = {
            method
            for stub in (self.fingerprints, self.audits, self.evaluations, self.jobs, self.monitors)
            for name, method in vars(stub).items()
            if name.startswith(_READ_ONLY_PREFIXES)
        }
        self._partial_lists = weakref.WeakValueDictionary[int, PartialList]()

    def record_progress(self) -> None:
        """Record that the server responded, so that a later outage gets the full retry period."""
        self._last_response_time = time.monotonic()

    def run_with_retries[T](self, attempt: Callable[[], T]) -> T:
        """Return `attempt()`, retrying while the server is unavailable. Every RPC is idempotent."""
        outage_start: float | None = None
        attempt_start = remaining_seconds = 0.0

        def run_attempt() -> T:
            nonlocal attempt_start
            if self._is_closed:
                raise UnavailableError("The client is closed. Open a new one.")
            attempt_start = time.monotonic()
            return attempt()

        def should_retry(error: BaseException) -> bool:
            nonlocal outage_start, remaining_seconds
            if not (isinstance(error, CallError) and error.code in _TRANSIENT_CODES):
                return False
            now, is_timeout = time.monotonic(), error.code == grpc.StatusCode.DEADLINE_EXCEEDED
            if now - attempt_start > self._reconnect_timeout and not is_timeout:
                self._last_response_time = now  # a call that lasted so long was being served
            if outage_start is None or outage_start < self._last_response_time:
                outage_start = max(attempt_start, self._last_response_time) if is_timeout else now
            fraction = 1 if self._has_answered else _INITIAL_CONNECT_TIMEOUT_FRACTION
            remaining_seconds = outage_start + self._reconnect_timeout * fraction - now
            return remaining_seconds > 0

        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(should_retry),
            wait=lambda state: min(_BACKOFF(state), remaining_seconds),
            sleep=cancellation.sleep,
        )
        try:
            result = retry(run_attempt)
        except CallError as error:
            raise self._convert_error(error) from None
        self._has_answered = True
        return result

    def _convert_error(self, error: CallError) -> MefaError:
        if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return UnavailableError(
                f"The server at {self._address} did not answer in time. Check its load, or raise "
                f"the client's `timeout`, which is {self.timeout:g} seconds. ({error.details})"
            )
        if error.code in _TRANSIENT_CODES:
            return UnavailableError(
                f"Cannot reach the server at {self._address}. Check that it runs, and that both "
                f"sides agree on TLS. ({error.details})"
            )
        return create_error_from_status(error.code.name, error.details, error.reason)

    def create_call(self, method: Any, request: Any, *, is_long: bool = False) -> BackgroundCall:
        """Create a call without starting it. `is_long` extends its timeout to at least an hour."""
        if method not in self._read_only_methods:
            self._complete_lists()
        timeout = max(self.timeout, _LONG_TIMEOUT_SECONDS) if is_long else self.timeout
        return BackgroundCall(method, request, self.metadata, timeout)

    def call[T](self, method: Callable[..., T], request: Any, *, is_long: bool = False) -> T:
        """Call a unary `method` with retries, and return its response."""

        def attempt() -> T:
            response: T = self.create_call(method, request, is_long=is_long).run(next)
            return response

        return self.run_with_retries(attempt)

    def upload[T](self, method: Callable[..., T], requests: Callable[[], Iterator[Any]]) -> T:
        """Stream `requests()` to `method`, and return its response. Each retry calls `requests`."""
        response: T = self.exchange(method, requests, next)
        return response

    def exchange[T](
        self,
        method: Any,
        requests: Callable[[], Iterator[Any]],
        consumer: Callable[[Iterator[Any]], T],
    ) -> T:
        """Stream `requests()` to `method`, and return `consumer(responses)`, with retries."""
        request_errors: list[MefaError] = []

        def attempt() -> T:
            def send_requests() -> Iterator[Any]:
                try:
                    for request in requests():
                        call.record_activity()
                        yield request
                except MefaError as error:
                    request_errors.append(error)  # gRPC hides it; the server rejects a short upload

            call = self.create_call(method, send_requests(), is_long=True)
            return call.run(consumer)

        try:
            return self.run_with_retries(attempt)
        except MefaError:
            if request_errors:
                raise request_errors[-1] from None
            raise

    def consume_stream[T](
        self,
        method: Callable[..., Iterator[Any]],
        request: Any,
        consumer: Callable[[Iterator[Any]], T],
    ) -> T:
        """Return `consumer(responses)` for a server stream. A retry restarts from the beginning."""
        return self.run_with_retries(
            lambda: self.create_call(method, request, is_long=True).run(consumer)
        )

    def collect_stream[T](self, method: Callable[..., Iterator[T]], request: Any) -> list[T]:
        """Return all the responses of a server-streaming `method`."""
        return self.consume_stream(method, request, list)

    def download(self, method: Callable[..., Iterator[Any]], request: Any) -> bytes:
        """Return the concatenated chunks of a server-streaming `method`."""
        return b"".join(part.chunk for part in self.collect_stream(method, request))

    def iter_pages[T](self, method: Callable[..., T], request: Any) -> Iterator[T]:
        """Yield each page of a paginated `method`, updating `request.page_token` in place."""
        while True:
            page: Any = self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def track_list(self, partial_list: PartialList) -> None:
        """Complete `partial_list` before the next write or `shut_down`, if it is still referenced.

        Its contents then do not depend on what this connection does after the list was requested.
        """
        self._partial_lists[id(partial_list)] = partial_list

    def _complete_lists(self) -> None:
        # After a failure, the list repeats the request, and raises, when the page is needed.
        for reference in self._partial_lists.valuerefs():
            if (partial_list := reference()) is not None:
                with suppress(MefaError):
                    partial_list.fetch_all()
                self._partial_lists.pop(id(partial_list), None)

    def shut_down(self) -> None:
        """Complete the tracked lists without retries, and then close the channel."""
        reconnect_timeout = self._reconnect_timeout
        try:
            if os.getpid() == self._process_id:
                self._reconnect_timeout = 0
                self._complete_lists()
        finally:
            self._reconnect_timeout = reconnect_timeout
            self.close()

    def close(self) -> None:
        """Close the channel immediately. Later calls raise `UnavailableError`."""
        self._is_closed = True
        if os.getpid() == self._process_id:  # a forked child shares its parent's socket
            self._channel.close()
