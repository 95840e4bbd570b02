"""Define the interface of an endpoint's transport, with its rate limit, retries and errors."""

import random
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

from mefa._adapters.http.protocols.base import RequestBody
from mefa._adapters.interface import (
    ModelFaultError,
    OutageError,
    RejectedError,
    TooLargeError,
    TransientError,
)
from mefa._common.cancellation import raise_if_cancelled, sleep
from mefa.errors import SuspectError

_MIN_SECRET_LENGTH = 4  # Redacting shorter values, such as the 1 in v=1, would garble the message.
_MAX_QUOTED_CHARACTERS = 300  # An error's body can be a whole web page.

# The delay doubles, so the six default retries outlast a 15-second outage.
_INITIAL_BACKOFF_SECONDS = 0.25
# After throttling it triples up to this period, so they outlast a per-minute quota.
_QUOTA_PERIOD_SECONDS = 60.0
# Beyond this delay, resuming later is better than appearing to hang.
_MAX_BACKOFF_SECONDS = 3_600.0
# Jitter only lengthens a delay, so that no retry precedes the time that the server specified.
_MAX_JITTER_FRACTION, _MAX_JITTER_SECONDS = 0.25, 5.0


class FailureKind(Enum):
    """The meaning of an error status, which determines how the request is retried."""

    TRANSIENT = auto()
    THROTTLED = auto()
    MODEL_FAULT = auto()
    REJECTED = auto()
    TOO_LARGE = auto()
    PERMANENT = auto()


class RetryableRequestError(TransientError):
    """A request failed with a status or a connection error that a retry may resolve."""

    def __init__(
        self, cause: str, retry_after: float | None, summary: str, kind: FailureKind
    ) -> None:
        super().__init__(cause, retry_after)
        self.summary, self.kind = summary, kind


class _ModelFaultStatusError(RetryableRequestError, ModelFaultError):
    """The status of a response means that the model raised an error."""


_RETRYABLE_ERRORS = {
    FailureKind.TRANSIENT: RetryableRequestError,
    FailureKind.THROTTLED: RetryableRequestError,
    FailureKind.MODEL_FAULT: _ModelFaultStatusError,
}
_FINAL_ERRORS: dict[FailureKind, type[SuspectError]] = {
    FailureKind.REJECTED: RejectedError,
    FailureKind.TOO_LARGE: TooLargeError,
    FailureKind.PERMANENT: SuspectError,
}


def attach_summary(error: SuspectError, summary: str) -> SuspectError:
    """Set `error.summary`, which must be built from constants and status codes, and return it."""
    error.summary = summary
    return error


def redact_values(text: str, values: Iterable[str]) -> str:
    """Replace each of `values`, and each of their delimited parts, in `text` with "***"."""
    values = list(values)
    secrets = {*values, *re.split(r"""[\s=&,;"']""", " ".join(values))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _MIN_SECRET_LENGTH else text
    return text


class RateLimiter:
    """Limits all threads together to `rate` requests per second, or not at all if it is None."""

    def __init__(self, rate: float | None) -> None:
        self._interval = 1 / rate if rate else 0.0
        self._lock, self._next_request_time = threading.Lock(), 0.0

    def acquire_slot(self) -> None:
        """Block until the next request may be sent, or raise `OperationCancelled`."""
        while True:
            raise_if_cancelled()
            with self._lock:
                if (delay := self._next_request_time - time.monotonic()) <= 0:
                    self._next_request_time = time.monotonic() + self._interval
                    return
            sleep(delay)

    def delay_requests(self, seconds: float) -> None:
        """Delay every thread's next request by `seconds`, since a rate limit applies to all."""
        with self._lock:
            self._next_request_time = max(self._next_request_time, time.monotonic() + seconds)


class RequestSender(ABC):
    """Sends rate-limited requests to one endpoint, and raises errors with secrets redacted.

    A subclass calls `rate_limiter.acquire_slot` before each request.

    Attributes:
        name: The sanitized URL.
        path: The path of the URL.
        retries: The maximum number of retries of a request.
    """

    def __init__(self, name: str, path: str, rate: float | None, retries: int) -> None:
        self.name, self.path, self.retries = name, path, retries
        self.rate_limiter = RateLimiter(rate)

    @abstractmethod
    def post(self, body: RequestBody) -> bytes:
        """Send one inference request and return the response body.

        Raises:
            TransientError: A retry may succeed.
            RejectedError: The endpoint rejects the content of the request.
            SuspectError: The request failed for another reason.
        """

    @abstractmethod
    def fetch_metadata(self, path: str) -> Any:
        """Return the metadata at `path` as a JSON value, or None if the endpoint serves none.

        Raises:
            TransientError: A retry may succeed.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""

    def call_with_retries[Result](self, action: Callable[[], Result], hint: str = "") -> Result:
        """Call `action`, and retry it with exponential backoff after each `TransientError`.

        Args:
            action: The function that sends the request.
            hint: The text to append to the final error message.

        Raises:
            SuspectError: The retries are exhausted, or the delay would exceed an hour. This is an
                `OutageError` unless the last failure was a `ModelFaultError`.
        """
        for attempt in range(self.retries + 1):
            try:
                return action()
            except TransientError as failure:
                delay = _compute_backoff(failure, attempt)
                if attempt == self.retries or delay > _MAX_BACKOFF_SECONDS:
                    error_type = (
                        SuspectError if isinstance(failure, ModelFaultError) else OutageError
                    )
                    error = error_type(
                        f"{self.name} still fails after {attempt + 1} tries: {failure}. The "
                        f"answers so far are kept; resume the audit when it is back.{hint}"
                    )
                    summary = getattr(failure, "summary", "incomplete response")
                    raise attach_summary(error, summary) from None
                max_jitter = min(delay * _MAX_JITTER_FRACTION, _MAX_JITTER_SECONDS)
                self.rate_limiter.delay_requests(delay + random.uniform(0, max_jitter))
        raise AssertionError("unreachable")

    def _create_status_error(
        self, kind: FailureKind, summary: str, details: str, retry_after: float | None = None
    ) -> Exception:
        """Return the error for the status `summary`. `details` must already be redacted."""
        cause = f"{summary} {details[:_MAX_QUOTED_CHARACTERS]}"
        if kind in _RETRYABLE_ERRORS:
            return _RETRYABLE_ERRORS[kind](cause, retry_after, summary, kind)
        message = f"{self.name} answered {cause}. Check the URL, the credentials and the protocol."
        return attach_summary(_FINAL_ERRORS[kind](message), summary)

    def _create_certificate_error(self, cause: str) -> SuspectError:
        error = SuspectError(
            f"The certificate of {self.name} is not trusted: {cause}. If a private authority "
            "signed it, give that authority's file as `verify`."
        )
        return attach_summary(error, "untrusted certificate")


def _compute_backoff(failure: TransientError, attempt: int) -> float:
    """Return the delay in seconds, without jitter, after the zero-based `attempt` has failed."""
    if failure.retry_after is not None:
        return failure.retry_after
    if isinstance(failure, RetryableRequestError) and failure.kind is FailureKind.THROTTLED:
        max_factor = _QUOTA_PERIOD_SECONDS / _INITIAL_BACKOFF_SECONDS
        return _INITIAL_BACKOFF_SECONDS * float(min(3**attempt, max_factor))
    return _INITIAL_BACKOFF_SECONDS * 2.0**attempt
