"""Runs each gRPC call on a background thread, so that an interrupt cannot corrupt it.

Python raises `KeyboardInterrupt` between any two instructions of the main thread. Within gRPC's
code, that can leave a lock held forever or a call open, so the caller's thread runs none of that
code. It uses only `SimpleQueue` and `_thread.start_new_thread`, whose operations are single C
calls.
"""

import _thread
import _warnings
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from mefa._common.cancellation import OperationCancelled, call_on_cancel, raise_if_cancelled
from mefa._common.conventions import ERROR_DOMAIN

_PREFETCHED_RESPONSES = 2
_UNARY_RESPONSE_TYPES = (grpc.UnaryUnaryMultiCallable, grpc.StreamUnaryMultiCallable)


class CallError(Exception):
    """A call ended with the gRPC status `code`. Unlike gRPC's errors, it holds no lock."""

    def __init__(self, code: grpc.StatusCode, details: str, reason: str = "") -> None:
        super().__init__(details)
        self.code, self.details, self.reason = code, details, reason


def _read_reason(error: Any) -> str:
    """Return the reason in the `google.rpc.ErrorInfo` of a failed call, or "" if it has none."""
    info = ErrorInfo()
    with suppress(ValueError):  # A proxy has changed the status, but not its details.
        status = rpc_status.from_call(error)
        for detail in status.details if status else ():
            if detail.Unpack(info) and info.domain == ERROR_DOMAIN:
                return str(info.reason)
    return ""


def release_warnings_lock() -> None:
    """Release the lock of the `warnings` module, if an interrupt left it with this thread.

    Python acquires and releases that reentrant lock in Python code, which pandas and scikit-learn
    run constantly. After such an interrupt this thread continues normally, and any other thread
    that uses those libraries blocks forever. Call this before waiting for one.
    """
    with suppress(RuntimeError):  # The lock is not held.
        while True:
            _warnings._release_lock()  # type: ignore[attr-defined]


class BackgroundCall:
    """An iterator over one call's responses. The call starts when the first is requested."""

    def __init__(self, method: Any, request: Any, metadata: Any, timeout: float) -> None:
        """Prepare a call. `timeout` is the maximum idle time, in seconds, before a response."""
        self._method, self._request, self._metadata = method, request, metadata
        self._timeout, self._last_activity = timeout, 0.0
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_PREFETCHED_RESPONSES):
            self._permits.put(None)
        self._lock = threading.Lock()  # taken only on background threads
        self._rpc: Any = None
        self._is_started = self._is_cancelled = self._is_done = False

    def run[T](self, consumer: Callable[[Self], T]) -> T:
        """Return `consumer(self)`, and cancel the call if it is still open afterwards."""
        try:
            return consumer(self)
        finally:
            # No Python function is entered here, as a second interrupt could stop it.
            if not self._is_done:
                _thread.start_new_thread(self._cancel, ())

    def cancel(self) -> None:
        """Cancel the call, without waiting for it to end."""
        _thread.start_new_thread(self._cancel, ())

    def record_activity(self) -> None:
        """Restart the idle timeout."""
        self._last_activity = time.monotonic()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise_if_cancelled()
        if not self._is_started:
            self._is_started = True
            release_warnings_lock()  # An upload's requests are built on another thread.
            # gRPC's interceptors read the caller's context, as for the current tracing span.
            _thread.start_new_thread(contextvars.copy_context().run, (self._receive_all,))
        with call_on_cancel(lambda: self._outcomes.put(OperationCancelled())):
            outcome = self._wait_for_outcome()
        if isinstance(outcome, BaseException):
            self._outcomes.put(outcome)  # for a caller that iterates again
            raise outcome
        self._permits.put(None)
        return outcome

    def _wait_for_outcome(self) -> Any:
        self.record_activity()
        while (remaining := self._last_activity + self._timeout - time.monotonic()) > 0:
            try:
                return self._outcomes.get(timeout=remaining)
            except queue.Empty:
                continue
        return CallError(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline exceeded")

    def _receive_all(self) -> None:
        try:
            outcome = self._receive_responses()
        except grpc.RpcError as error:
            outcome = CallError(error.code(), error.details() or "", _read_reason(error))
        except Exception as error:
            outcome = error
        with self._lock:
            self._rpc, self._is_done = None, True
        self._outcomes.put(outcome)

    def _receive_responses(self) -> Any:
        """Return a unary response, or enqueue streamed responses and return `StopIteration`."""
        is_unary = isinstance(self._method, _UNARY_RESPONSE_TYPES)
        # A streaming call can last indefinitely, so only its idle time is limited.
        deadline = self._timeout if isinstance(self._method, grpc.UnaryUnaryMultiCallable) else None
        start = self._method.future if is_unary else self._method
        with self._lock:
            if self._is_cancelled:
                return StopIteration()
            self._rpc = start(self._request, timeout=deadline, metadata=self._metadata)
        if is_unary:
            return self._rpc.result()
        for response in self._rpc:
            self._outcomes.put(response)
            if not self._is_cancelled:
                self._permits.get()
        return StopIteration()

    def _cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._rpc is not None:
                self._rpc.cancel()
        self._permits.put(None)
