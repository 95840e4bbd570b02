"""Call the user's suspects and training functions, which may be asynchronous.

The SDK's logic is blocking. Under `AsyncClient` it runs on a thread, whose context has a function
that awaits a value on the caller's event loop.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from mefa._common.cancellation import raise_if_cancelled
from mefa.errors import InvalidInputError

# The function blocks until its argument has been awaited, and returns the result.
awaitable_resolver = ContextVar[Callable[[Awaitable[Any]], Any]]("awaitable_resolver")

_ASYNC_CLIENT_REQUIRED = (
    "The suspect or `train` is asynchronous, and `mefa.Client` cannot await it. Use "
    "`mefa.AsyncClient`, as in `await client.audit(fingerprint, suspect)`, or pass a blocking "
    "function."
)


def call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, after awaiting it if it is awaitable.

    Raises:
        OperationCancelled: The operation is cancelled, so `function` must receive no records.
        InvalidInputError: The result is awaitable, and the caller is not an `AsyncClient`.
    """
    raise_if_cancelled()
    if not inspect.isawaitable(result := function(*arguments)):
        return result
    if resolve_awaitable := awaitable_resolver.get(None):
        return resolve_awaitable(result)
    close_coroutine(result)
    raise InvalidInputError(_ASYNC_CLIENT_REQUIRED)


def check_async_support(function: object) -> None:
    """Raise `InvalidInputError` if `function` is `async def`, and nothing can await its result.

    Call it before creating an audit, whose first queries count as disclosed.
    """
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    if is_async and awaitable_resolver.get(None) is None:
        raise InvalidInputError(_ASYNC_CLIENT_REQUIRED)


def close_coroutine(awaitable: Awaitable[Any]) -> None:
    """Close `awaitable` if it is a coroutine, so that it is not reported as never awaited."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
