"""Defines the resources and lists that `AsyncClient` returns.

Each view is a subclass of the blocking one, so that it has the same properties and either client
accepts it. It overrides the members that call the server, and runs them on the blocking view.
"""

import itertools
import operator
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from mefa._async.operations import OperationRunner
from mefa._async.signatures import AsyncMethod, Method, copy_metadata
from mefa._resources.audit import AuditResult
from mefa._resources.base import Resource
from mefa._resources.dataset import Dataset, Delivery
from mefa._resources.evaluation import Evaluation
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._resources.lists import PagedList, ResourceList

_ITEMS_PER_THREAD = 100  # Iteration fetches this many items at a time.


def wrap_method[**P, R](method: Method[P, R]) -> AsyncMethod[P, R]:
    """Return a coroutine method that runs the blocking `method` on a thread.

    Its class must have a `_runner`, and a `_blocking` object on which `method` is called. Resources
    in the result are converted to asynchronous views.
    """

    async def call_method(self: Any, /, *args: P.args, **keywords: P.kwargs) -> Any:
        result = await self._runner.run_blocking(partial(method, self._blocking, *args, **keywords))
        return convert_to_async(self._runner, result)

    return copy_metadata(method, call_method)


def convert_to_async(runner: OperationRunner, value: Any) -> Any:
    """Return the asynchronous view of a resource, or of each in a list, or else `value` itself."""
    if isinstance(value, ResourceList):
        return ResourceList(convert_to_async(runner, item) for item in value)
    view_class = _ASYNC_VIEW_CLASSES.get(type(value))
    return view_class(runner, value) if view_class else value


class AsyncPagedList[T]:
    """A list on the server, which is requested each time that it is awaited or iterated.

    `async for item in items` fetches pages on demand, and `await items` returns a `list` of all
    the items. Either raises `MefaError` if a request fails.
    """

    def __init__(self, runner: OperationRunner, open_list: Callable[[], PagedList[Any]]) -> None:
        """Wrap the blocking function `open_list`, which `runner` calls on a thread."""
        self._runner, self._open_list = runner, open_list

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._fetch_all().__await__()

    async def __aiter__(self) -> AsyncGenerator[T]:
        items = await self._runner.run_blocking(self._open_list)
        for start in itertools.count(step=_ITEMS_PER_THREAD):
            fetch_batch = partial(operator.getitem, items, slice(start, start + _ITEMS_PER_THREAD))
            batch = await self._runner.run_blocking(fetch_batch)
            for item in batch:
                yield convert_to_async(self._runner, item)
            if len(batch) < _ITEMS_PER_THREAD:
                return

    async def _fetch_all(self) -> list[T]:
        items = [item async for item in self]
        return ResourceList(items) if items and isinstance(items[0], Resource) else items


class AsyncView:
    """The base class of the views whose methods are coroutines if they call the server."""

    def __init__(self, runner: OperationRunner, view: Resource[Any]) -> None:
        """Wrap the blocking `view`, whose methods `runner` calls on threads."""
        self._runner, self._blocking = runner, view

    if not TYPE_CHECKING:  # Type checkers use the generic attribute of `Resource`.

        @property
        def message(self):
            """The protobuf message, with every field."""
            return self._blocking.message


class AsyncDataset(AsyncView, Dataset):
    """A `Dataset` whose `release`, `save_release`, `export` and `deliveries` are awaited."""

    release = wrap_method(Dataset.release)
    save_release = wrap_method(Dataset.save_release)  # type: ignore[assignment]
    export = wrap_method(Dataset.export)  # type: ignore[assignment]

    @property
    def deliveries(self) -> AsyncPagedList[Delivery]:  # type: ignore[override]
        """The downloaded releases of this version, oldest first."""
        return AsyncPagedList(self._runner, partial(getattr, self._blocking, "deliveries"))


class AsyncFingerprint(AsyncView, Fingerprint):
    """A `Fingerprint` whose `download` is awaited."""

    download = wrap_method(Fingerprint.download)  # type: ignore[assignment]


class AsyncAuditResult(AsyncView, AuditResult):
    """An `AuditResult` whose `save_report` and `save_evidence` are awaited."""

    save_report = wrap_method(AuditResult.save_report)  # type: ignore[assignment]
    save_evidence = wrap_method(AuditResult.save_evidence)  # type: ignore[assignment]


class AsyncEvaluation(AsyncView, Evaluation):
    """An `Evaluation` whose `save_report` and `download` are awaited."""

    save_report = wrap_method(Evaluation.save_report)  # type: ignore[assignment]
    download = wrap_method(Evaluation.download)  # type: ignore[assignment]


class AsyncJob[T](AsyncView, Job[T]):
    """A `Job` whose `result` and `cancel` are awaited. Cancelling `result` cancels the job."""

    result = wrap_method(Job[T].result)  # type: ignore[assignment]
    cancel = wrap_method(Job.cancel)  # type: ignore[assignment]


_ASYNC_VIEW_CLASSES: dict[type, type[AsyncView]] = {
    Dataset: AsyncDataset,
    Fingerprint: AsyncFingerprint,
    AuditResult: AsyncAuditResult,
    Evaluation: AsyncEvaluation,
    Job: AsyncJob,
}
