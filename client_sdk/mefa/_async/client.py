"""Defines `AsyncClient`, which derives each of its methods from that of `Client`.

The overloads in this module state which asynchronous view replaces each blocking one.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from functools import partial
from typing import Any, Literal, Protocol, Self, overload

from mefa._async.operations import Operation, OperationRunner
from mefa._async.signatures import AsyncMethod, CopyParameters, Method, copy_metadata
from mefa._async.views import (
    AsyncAuditResult,
    AsyncDataset,
    AsyncEvaluation,
    AsyncFingerprint,
    AsyncJob,
    AsyncPagedList,
    convert_to_async,
    wrap_method,
)
from mefa._client.client import Client
from mefa._resources.audit import AuditResult
from mefa._resources.base import Ref
from mefa._resources.dataset import Dataset
from mefa._resources.evaluation import Evaluation
from mefa._resources.fingerprint import Fingerprint
from mefa._resources.job import Job
from mefa._resources.lists import PagedList
from mefa.errors import MefaError


@overload
def _wrap_call[**P](method: Method[P, Dataset]) -> AsyncMethod[P, AsyncDataset]: ...
@overload
def _wrap_call[**P](method: Method[P, Fingerprint]) -> AsyncMethod[P, AsyncFingerprint]: ...
@overload
def _wrap_call[**P](method: Method[P, AuditResult]) -> AsyncMethod[P, AsyncAuditResult]: ...
@overload
def _wrap_call[**P](method: Method[P, Evaluation]) -> AsyncMethod[P, AsyncEvaluation]: ...
@overload
def _wrap_call[**P, R](method: Method[P, Job[R]]) -> AsyncMethod[P, AsyncJob[R]]: ...
@overload
def _wrap_call[**P](
    method: Method[P, list[AuditResult | MefaError]],
) -> AsyncMethod[P, list[AsyncAuditResult | MefaError]]: ...
@overload
def _wrap_call[**P, R](method: Method[P, R]) -> AsyncMethod[P, R]: ...
def _wrap_call(method: Any) -> Any:
    """Return the coroutine method for `method`."""
    return wrap_method(method)


class _JobMethod[**P, R](Protocol):
    """A coroutine method that returns its job with `wait=False`, and else the job's result."""

    @overload
    async def __call__(self, *args: P.args, **keywords: P.kwargs) -> R: ...
    @overload
    async def __call__(
        self, dataset: Ref, *, wait: Literal[False], **options: Any
    ) -> AsyncJob[R]: ...


@overload
def _wrap_job_call[**P](method: Method[P, Fingerprint]) -> _JobMethod[P, AsyncFingerprint]: ...
@overload
def _wrap_job_call[**P](method: Method[P, Evaluation]) -> _JobMethod[P, AsyncEvaluation]: ...
def _wrap_job_call(method: Any) -> Any:
    """Return the coroutine method for a `method` that is overloaded on `wait`."""
    return wrap_method(method)


type _ListMethod[**P, R] = Method[P, AsyncPagedList[R]]


@overload
def _wrap_list[**P](method: Method[P, PagedList[Dataset]]) -> _ListMethod[P, AsyncDataset]: ...
@overload
def _wrap_list[**P](
    method: Method[P, PagedList[Fingerprint]],
) -> _ListMethod[P, AsyncFingerprint]: ...
@overload
def _wrap_list[**P](
    method: Method[P, PagedList[AuditResult]],
) -> _ListMethod[P, AsyncAuditResult]: ...
@overload
def _wrap_list[**P](
    method: Method[P, PagedList[Evaluation]],
) -> _ListMethod[P, AsyncEvaluation]: ...
@overload
def _wrap_list[**P, R](method: Method[P, PagedList[Job[R]]]) -> _ListMethod[P, AsyncJob[R]]: ...
@overload
def _wrap_list[**P, R](method: Method[P, PagedList[R]]) -> _ListMethod[P, R]: ...
def _wrap_list(method: Any) -> Any:
    """Return a method that gives an `AsyncPagedList` where `method` gives a `PagedList`."""

    def create_list(self: AsyncClient, /, *args: Any, **keywords: Any) -> AsyncPagedList[Any]:
        return AsyncPagedList(self._runner, partial(method, self._blocking, *args, **keywords))

    return copy_metadata(method, create_list)


def _wrap_generator[**P](
    method: Method[P, Iterator[AuditResult]],
) -> Method[P, AsyncGenerator[AsyncAuditResult]]:
    """Return an asynchronous generator method that runs each step of `method` on a thread."""

    async def generate_results(
        self: AsyncClient, /, *args: P.args, **keywords: P.kwargs
    ) -> AsyncGenerator[AsyncAuditResult]:
        runner = self._runner
        results: Any = await runner.run_blocking(partial(method, self._blocking, *args, **keywords))
        while (result := await runner.run_blocking(lambda: next(results, None))) is not None:
            try:
                yield convert_to_async(runner, result)
            except GeneratorExit:
                await Operation(results.close).wait_for_result()  # even if `runner` is closed
                raise

    return copy_metadata(method, generate_results)


class PendingClient:
    """The result of `AsyncClient.local`. Await it, or use it in an `async with` block."""

    def __init__(self, open_client: Callable[[], Coroutine[Any, Any, AsyncClient]]) -> None:
        self._open_client = open_client

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return self._open_client().__await__()

    async def __aenter__(self) -> AsyncClient:
        self._client = await self
        return self._client

    async def __aexit__(self, *error: object) -> None:
        await self._client.close()


class AsyncClient:
    """A connection to a MeFA server, for asyncio. Use it in `async with`, or await `close`.

    It has every method of `Client`, with the same parameters and errors. They are coroutines,
    except that `watch` is an asynchronous generator and each `list_*` returns an `AsyncPagedList`.
    Suspects and `train` may be asynchronous, and then run on the caller's event loop. Blocking ones
    run on a thread.

    A cancelled call sends no further record to any suspect, and cancels the job that it waits for.
    docs/how-to/async.md gives the details.

    Example:
        async with mefa.AsyncClient("host:50051", token=token) as client:
            result = await client.audit(fingerprint, async_predict)
            await result.save_report("report.html")
    """

    @CopyParameters(Client)
    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._attach_client(Client(*args, **keywords))

    def _attach_client(self, client: Client) -> None:
        self._blocking, self._runner = client, OperationRunner()

    @classmethod
    @CopyParameters(Client.local)
    def local(cls, *args: Any, **keywords: Any) -> PendingClient:
        """Await this to get a client of `Client.local`'s server, or use it in `async with`."""

        async def open_client() -> AsyncClient:
            operation = Operation(partial(Client.local, *args, **keywords))
            client = cls.__new__(cls)
            client._attach_client(await operation.wait_for_result())
            return client

        return PendingClient(open_client)

    seal = _wrap_call(Client.seal)
    register = _wrap_call(Client.register)
    erase = _wrap_call(Client.erase)
    fingerprint = _wrap_job_call(Client.fingerprint)
    audit = _wrap_call(Client.audit)
    trace = _wrap_call(Client.trace)
    trace_file = _wrap_call(Client.trace_file)
    audit_many = _wrap_call(Client.audit_many)
    watch = _wrap_generator(Client.watch)
    write_queries = _wrap_call(Client.write_queries)
    read_answers = _wrap_call(Client.read_answers)
    evaluate_privacy = _wrap_job_call(Client.evaluate_privacy)
    evaluate_model = _wrap_call(Client.evaluate_model)
    get_dataset = _wrap_call(Client.get_dataset)
    get_fingerprint = _wrap_call(Client.get_fingerprint)
    get_audit = _wrap_call(Client.get_audit)
    get_evaluation = _wrap_call(Client.get_evaluation)
    get_job = _wrap_call(Client.get_job)
    get_monitor = _wrap_call(Client.get_monitor)
    get = _wrap_call(Client.get)
    list_datasets = _wrap_list(Client.list_datasets)
    list_fingerprints = _wrap_list(Client.list_fingerprints)
    list_audits = _wrap_list(Client.list_audits)
    list_monitors = _wrap_list(Client.list_monitors)
    list_evaluations = _wrap_list(Client.list_evaluations)
    list_jobs = _wrap_list(Client.list_jobs)
    delete = _wrap_call(Client.delete)
    public_key = _wrap_call(Client.public_key)

    async def close(self) -> None:
        """Cancel the calls in progress, close the connection and stop a local server.

        Those calls raise `CancelledError`. A remote server's jobs continue, unless one of the
        calls was waiting for them.
        """
        await self._runner.close(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
