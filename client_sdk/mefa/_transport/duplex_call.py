"""Exchanges messages one at a time on a bidirectional stream."""

import queue
from contextlib import suppress
from typing import Any, Self

from mefa._common.cancellation import raise_if_cancelled
from mefa._transport.background_call import CallError
from mefa._transport.connection import Connection


class DuplexCall:
    """A stream with one response for each request. Use it in a `with` block, or call `close`."""

    def __init__(self, connection: Connection, method: Any) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call = connection.create_call(method, iter(self._requests.get, None))

    def exchange(self, request: Any) -> Any:
        """Send `request`, and return its response or raise `CallError`."""
        raise_if_cancelled()  # The server would count the next queries as disclosed.
        self._requests.put(request)
        return next(self._call)

    def close(self, *, is_aborted: bool) -> None:
        """Cancel the stream if `is_aborted`, and otherwise wait for the server to end it."""
        self._requests.put(None)
        if is_aborted:
            self._call.cancel()
        else:
            with suppress(CallError):  # Every request has had its response.
                self._call.run(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(is_aborted=error is not None)

    def __del__(self) -> None:
        self._requests.put(None)  # An interrupt can arrive before the first line of `__exit__`.
