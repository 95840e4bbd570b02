"""Stops blocking SDK code at the request of another thread.

An operation runs within `CancellationToken.activate`. Code that sends records to a suspect calls
`raise_if_cancelled` before each request, and code that waits uses `sleep` or `call_on_cancel`.
Outside such an operation, these functions never raise. A thread that works for an operation must
run in a copy of its `contextvars` context.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class OperationCancelled(BaseException):
    """The operation was cancelled. Like `KeyboardInterrupt`, it passes `except Exception`.

    Attributes:
        audit_id: Set if an audit was in progress, as on a `MefaError`.
    """

    audit_id: str | None = None


class CancellationToken:
    """A flag that any thread can set to cancel the operations that run under it."""

    def __init__(self) -> None:
        self._event, self._lock = threading.Event(), threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._event.is_set()

    def cancel(self) -> None:
        """Set the flag, and run the callbacks that `call_on_cancel` has registered."""
        with self._lock:
            self._event.set()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the token of the current context for the duration of the block."""
        with _current_token.set(self):
            yield

    def wait(self, timeout: float) -> bool:
        """Block for up to `timeout` seconds, and return whether the token is cancelled."""
        return self._event.wait(timeout)

    @contextmanager
    def register_callback(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is cancelled during the block."""
        with self._lock:
            if self.is_cancelled:
                raise OperationCancelled
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks = [each for each in self._callbacks if each is not callback]


_current_token = ContextVar[CancellationToken | None]("cancellation_token", default=None)


def raise_if_cancelled() -> None:
    """Raise `OperationCancelled` if the current operation has been cancelled."""
    if (token := _current_token.get()) and token.is_cancelled:
        raise OperationCancelled


def sleep(seconds: float) -> None:
    """Sleep for `seconds`, or raise `OperationCancelled` as soon as the operation is cancelled."""
    if (token := _current_token.get()) is None:
        time.sleep(seconds)
    elif token.wait(seconds):
        raise OperationCancelled


@contextmanager
def shield_from_cancellation() -> Iterator[None]:
    """Run the block without a token, so that a cancelled operation can clean up."""
    with _current_token.set(None):
        yield


@contextmanager
def call_on_cancel(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback`, on the cancelling thread, if the operation is cancelled during the block.

    Raises:
        OperationCancelled: The operation is already cancelled.
    """
    if (token := _current_token.get()) is None:
        yield
        return
    with token.register_callback(callback):
        yield
