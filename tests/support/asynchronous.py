"""Helpers for tests of `AsyncClient`."""

import asyncio
import functools
import threading

import pytest

import mefa

MAX_WAIT_SECONDS = 60  # Only a failing test waits this long.


def run_in_event_loop(test):
    """Decorate an `async def` test, so that pytest runs it in a new event loop."""

    @functools.wraps(test)
    def run_test(*args, **keywords):
        asyncio.run(asyncio.wait_for(test(*args, **keywords), 2 * MAX_WAIT_SECONDS))

    return run_test


def create_async_client(server, **options):
    return mefa.AsyncClient(server.address, **{"token": server.token} | options)


def make_async(function):
    """Return an `async def` function that yields to the event loop, and then calls `function`."""

    async def call_async(*arguments):
        await asyncio.sleep(0)
        return function(*arguments)

    return call_async


async def wait_for_event(event):
    """Wait for a `threading.Event` without blocking the event loop."""
    assert await asyncio.to_thread(event.wait, MAX_WAIT_SECONDS)


async def cancel_task(task):
    """Cancel `task`, and wait until the cancellation has propagated."""
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def join_operation_threads():
    """Wait until no thread of an `AsyncClient` remains, so that nothing more can be sent."""
    for thread in threading.enumerate():
        if thread.name == "mefa-operation":
            await asyncio.to_thread(thread.join, MAX_WAIT_SECONDS)
            assert not thread.is_alive()
