"""Runs a job's model fits in parallel, in local processes or on a Dask cluster."""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any

from mefa_server.errors import PreconditionError
from mefa_server.faults import relay_errors

_SCHEDULER_TIMEOUT_SECONDS = 30  # allows for a scheduler restart

_bound_work: list[Callable[[Any], Any]] = []  # one function in a local worker, otherwise empty


@dataclass(frozen=True)
class WorkerConfig:
    """The location and the parallelism of a job's fits."""

    count: int  # the number of local processes
    dask: str = ""  # the address of a Dask scheduler to use instead of local processes


def map_unordered[Shared, Item, Result](
    workers: WorkerConfig,
    work: Callable[[Shared, Item], Result],
    shared: Shared,
    items: Mapping[int, Item],
) -> Iterator[tuple[int, Result]]:
    """Yield each key of `items` with `work(shared, item)`, in order of completion."""
    if not items:
        return
    if workers.dask:
        yield from _map_on_cluster(workers.dask, work, shared, items)
        return
    # Forked workers inherit `shared` without a copy.
    executor = ProcessPoolExecutor(
        min(workers.count, len(items)),
        multiprocessing.get_context("fork"),
        initializer=_initialize_worker,
        initargs=(partial(work, shared),),
    )
    try:
        keys = {executor.submit(_call_bound_work, item): key for key, item in items.items()}
        for future in as_completed(keys):
            yield keys[future], future.result()
    except BaseException:
        executor.shutdown(wait=False, cancel_futures=True)  # The supervisor kills the workers.
        raise
    executor.shutdown()


def _initialize_worker(work: Callable[[Any], Any]) -> None:
    _bound_work.append(work)


def _call_bound_work(item: Any) -> Any:
    with relay_errors():
        return _bound_work[0](item)


def _map_on_cluster[Shared, Item, Result](
    address: str, work: Callable[[Shared, Item], Result], shared: Shared, items: Mapping[int, Item]
) -> Iterator[tuple[int, Result]]:
    """Yield each key of `items` with `work(shared, item)`, in order of completion.

    The Dask workers must have the server's version of MeFA. If the connection to the scheduler at
    `address` is lost and restored, the remaining items are resubmitted.

    Raises:
        BrokenExecutor: A task repeatedly killed its worker.
        PreconditionError: Two consecutive connection failures occurred with no result in between.
    """
    import distributed  # This needs mefa[cluster].

    pending, failure_count = dict(items), 0
    while pending:
        try:
            for key, result in _submit_and_collect(address, work, shared, dict(pending)):
                del pending[key]
                failure_count = 0
                yield key, result
        except distributed.KilledWorker as error:
            raise BrokenExecutor from error
        except OSError, distributed.CancelledError, distributed.client.ClosedClientError:
            if (failure_count := failure_count + 1) > 1:
                raise PreconditionError(
                    "The server cannot reach its Dask scheduler. Its operator must start that, or "
                    "leave out --dask. Then start the job again."
                ) from None


def _submit_and_collect[Shared, Item, Result](
    address: str, work: Callable[[Shared, Item], Result], shared: Shared, items: Mapping[int, Item]
) -> Iterator[tuple[int, Result]]:
    import distributed

    with distributed.Client(
        address, set_as_default=False, timeout=_SCHEDULER_TIMEOUT_SECONDS / 2
    ) as client:
        # A task, unlike scattered data, is recomputed when the worker that holds it dies.
        shared_future = client.submit(_OpaqueValue.unwrap, _OpaqueValue(shared), pure=False)
        keys = {
            client.submit(
                _run_single_threaded, work, shared_future, _OpaqueValue(item), pure=False
            ): key
            for key, item in items.items()
        }
        for future in distributed.as_completed(list(keys), loop=client.loop):
            yield keys[future], future.result()


class _OpaqueValue:
    """A wrapper that prevents Dask from interpreting tuples and lists as task graphs."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def unwrap(self) -> Any:
        return self.value


def _run_single_threaded(work: Callable[[Any, Any], Any], shared: Any, item: _OpaqueValue) -> Any:
    from threadpoolctl import threadpool_limits  # An authentication-only server lacks it.

    with threadpool_limits(1), relay_errors():
        return work(shared, item.unwrap())
