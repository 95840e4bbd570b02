"""Runs blocking SDK calls on threads, and connects them to asyncio's cancellation.

Each call has its own thread, because it can last for hours and would starve a bounded pool.
"""

import asyncio
import contextvars
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mefa._adapters.user_functions import awaitable_resolver, close_coroutine
from mefa._common.cancellation import CancellationToken, OperationCancelled, raise_if_cancelled
from mefa.errors import CancelledError, SuspectError, UnavailableError

# A cancelled call waits this long for its thread to cancel a job or delete a partial file. The
# limit exists because a thread cannot be interrupted within a blocking suspect.
_CLEANUP_TIMEOUT_SECONDS = 1.0


class Operation[T]:
    """One blocking call, which starts on a new thread on construction."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._loop, self._caller_context = asyncio.get_running_loop(), contextvars.copy_context()
        self._token = CancellationToken()
        self._finished, self._finished_or_cancelled = asyncio.Event(), asyncio.Event()
        self._user_tasks: set[asyncio.Task[Any]] = set()  # accessed only on the event loop
        self._outcome: tuple[T] | BaseException = OperationCancelled()
        self.thread = threading.Thread(
            target=self._run_function,
            args=(function,),
            name="mefa-operation",
            daemon=True,  # A blocked suspect must not prevent the interpreter from exiting.
            context=self._caller_context.copy(),
        )
        self.thread.start()

    @property
    def is_running(self) -> bool:
        """Whether the call has yet to return or raise. It can be true after a cancellation."""
        return not self._finished.is_set()

    def cancel(self) -> None:
        """Cancel the call, without waiting for its thread."""
        self._token.cancel()
        self._call_on_loop(self._finished_or_cancelled.set)

    async def wait_for_result(self) -> T:
        """Return the result of the call, or raise its exception. Cancelling this cancels the call.

        Raises:
            CancelledError: `cancel` stopped the call.
        """
        try:
            await self._finished_or_cancelled.wait()
        except asyncio.CancelledError:
            self.cancel()
            await self._wait_for_cleanup()
            raise
        await self._wait_for_cleanup()
        if isinstance(outcome := self._outcome, tuple):
            return outcome[0]
        if not self._token.is_cancelled:
            raise outcome
        error = CancelledError("The call was cancelled, because its client was closed.")
        error.audit_id = getattr(outcome, "audit_id", None)
        raise error

    async def _wait_for_cleanup(self) -> None:
        for task in self._user_tasks:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
                await self._finished.wait()

    def _run_function(self, function: Callable[[], T]) -> None:
        try:
            with self._token.activate(), awaitable_resolver.set(self._resolve_awaitable):
                self._outcome = (function(),)
        except BaseException as error:
            self._outcome = error
        self._call_on_loop(self._finished.set)
        self._call_on_loop(self._finished_or_cancelled.set)

    def _call_on_loop(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop is closed, so no task is waiting.
            self._loop.call_soon_threadsafe(callback)

    def _resolve_awaitable(self, awaitable: Awaitable[Any]) -> Any:
        """Block this thread until the caller's loop has awaited `awaitable`. Return its result."""
        finished_tasks: queue.SimpleQueue[asyncio.Task[Any]] = queue.SimpleQueue()

        async def await_unless_cancelled() -> Any:
            # This check runs on the loop, so no cancellation can occur between it and the call.
            return None if self._token.is_cancelled else await awaitable

        def start_task() -> None:
            task = self._loop.create_task(
                await_unless_cancelled(), context=self._caller_context.copy()
            )
            self._user_tasks.add(task)
            task.add_done_callback(self._user_tasks.discard)
            task.add_done_callback(finished_tasks.put)

        try:
            self._loop.call_soon_threadsafe(start_task)
            return finished_tasks.get().result()
        except asyncio.CancelledError as error:
            raise SuspectError("The suspect or `train` raised asyncio.CancelledError.") from error
        finally:
            close_coroutine(awaitable)
            raise_if_cancelled()


class OperationRunner:
    """Runs the blocking calls of one client and of its views, and cancels them when it closes."""

    def __init__(self) -> None:
        self._operations: list[Operation[Any]] = []
        self._is_closed = False

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, which runs on a new thread in a copy of the current context.

        Raises:
            UnavailableError: The runner is closed.
            CancelledError: The runner was closed during the call.
        """
        if self._is_closed:
            raise UnavailableError("The client is closed. Open a new one.")
        operation = Operation(function)
        self._operations.append(operation)
        try:
            return await operation.wait_for_result()
        finally:
            # A cancelled operation stays listed during its cleanup, which `close` waits for.
            self._operations = [each for each in self._operations if each.is_running]

    async def close(self, release_resources: Callable[[], object]) -> None:
        """Cancel every operation, wait for their cleanup, and then call `release_resources`.

        If this coroutine is cancelled, those steps still complete in the background.
        """
        self._is_closed = True
        operations, self._operations = self._operations, []
        for operation in operations:
            operation.cancel()

        def join_and_release() -> None:
            deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
            for operation in operations:
                operation.thread.join(deadline - time.monotonic())
            release_resources()

        await Operation(join_and_release).wait_for_result()
