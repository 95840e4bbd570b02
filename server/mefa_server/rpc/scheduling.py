"""Shares the server among tenants, by fair scheduling, concurrency limits and batching."""

import asyncio
import gc
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from mefa_server import limits
from mefa_server.errors import BusyError, RequestLimitError, UnauthenticatedError
from mefa_server.storage.credentials import Caller

_MAX_THREADS_PER_TENANT = 4
_LOAD_WINDOW_SECONDS = 2.0  # the time constant of the moving average of a tenant's load
# After each call, a tenant is delayed by a multiple of the call's CPU time. The multiple is
# proportional to the total load of the tenants with less load, up to a maximum.
_DELAY_FACTOR_PER_LOAD, _MAX_DELAY_FACTOR = 100, 4

_MAX_UNCOLLECTED_BYTES = 8 * 2**20  # of failed calls' messages, which grow when parsed

_MAX_BATCH_SIZE = 32
# Batches run sequentially, because threads would only contend for the GIL. If a batch takes longer
# than this timeout, the next one starts anyway.
_BATCH_WAIT_TIMEOUT_SECONDS = 0.25


@dataclass
class _TenantAccount:
    """One tenant's thread slots, recent load and throttling deadline."""

    thread_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_THREADS_PER_TENANT)
    )
    throttled_until: float = 0
    _load: float = 0
    _load_time: float = 0

    def get_load(self, now: float) -> float:
        """Return the tenant's exponentially weighted share of CPU time at `now`."""
        return self._load * math.exp((self._load_time - now) / _LOAD_WINDOW_SECONDS)

    def charge_cpu_time(self, cpu_seconds: float, now: float) -> None:
        """Add `cpu_seconds` to the load at `now`."""
        self._load, self._load_time = self.get_load(now) + cpu_seconds / _LOAD_WINDOW_SECONDS, now


class TenantScheduler:
    """Runs blocking work in threads, and throttles tenants in favor of those with less load."""

    def __init__(self) -> None:
        self._accounts = defaultdict[str, _TenantAccount](_TenantAccount)

    async def run_blocking[T](self, tenant: str, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work(*arguments)` in a thread, and charge its CPU time to `tenant`.

        The call queues only behind the same tenant's work.
        """
        account, cpu_seconds = self._accounts[tenant], 0.0

        def run_timed() -> T:
            nonlocal cpu_seconds
            start_time = time.thread_time()
            try:
                return work(*arguments)
            finally:
                cpu_seconds = time.thread_time() - start_time

        async with account.thread_slots:
            while (delay := account.throttled_until - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            try:
                return await run_shielded(run_timed)
            finally:
                self._charge_and_throttle(account, cpu_seconds)

    def _charge_and_throttle(self, account: _TenantAccount, cpu_seconds: float) -> None:
        """Charge `cpu_seconds` to `account`, and extend its throttling deadline."""
        account.charge_cpu_time(cpu_seconds, now := time.monotonic())
        own_load = account.get_load(now)
        loads = (other.get_load(now) for other in self._accounts.values())
        lighter_load = sum(load for load in loads if load < own_load)
        delay = cpu_seconds * min(_DELAY_FACTOR_PER_LOAD * lighter_load, _MAX_DELAY_FACTOR)
        account.throttled_until = max(account.throttled_until, now) + delay


async def run_shielded[T](work: Callable[[], T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Run `work` in a thread. On cancellation, call `on_cancel` and wait for the thread.

    Without the wait, a cancelled caller would release its concurrency slot too early.
    """
    future = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


class ConcurrencyLimiter:
    """Limits the open calls of each tenant and token, and aborts those of revoked tokens."""

    def __init__(self, call_type: str) -> None:
        self._call_type = call_type
        self._usage_by_tenant = Counter[str]()
        self._scopes_by_caller = defaultdict[Caller, set[asyncio.Timeout]](set)

    def __len__(self) -> int:
        return sum(list(self._usage_by_tenant.values()))  # Copy: another thread reads the metrics.

    @property
    def callers(self) -> set[Caller]:
        """The callers that have at least one open call."""
        return {caller for caller, calls in self._scopes_by_caller.items() if calls}

    @asynccontextmanager
    async def acquire_slot(self, caller: Caller) -> AsyncIterator[None]:
        """Hold one of the `limits.MAX_OPEN_STREAMS` slots for `caller` during the block.

        A tenant must leave as many slots free as it holds, and a token must additionally leave as
        many free as the token holds.

        Raises:
            RequestLimitError: `caller` has used its share of the slots.
            UnauthenticatedError: The token was revoked during the block.
        """
        caller_scopes = self._scopes_by_caller[caller]
        if (
            len(self) + self._usage_by_tenant[caller.tenant] + len(caller_scopes)
            >= limits.MAX_OPEN_STREAMS
        ):
            raise RequestLimitError(
                f"This token has {len(caller_scopes):,} open {self._call_type}, which is its "
                "share of the server's limit. Close some, or try later."
            )
        scope = asyncio.timeout(None)
        self._usage_by_tenant[caller.tenant] += 1
        try:
            async with scope:
                caller_scopes.add(scope)
                yield
        except TimeoutError:
            if scope.expired():
                raise UnauthenticatedError("The token is revoked. Ask for a new one.") from None
            raise
        finally:
            caller_scopes.discard(scope)
            self._usage_by_tenant[caller.tenant] -= 1

    def abort_calls(self, revoked: Iterable[Caller]) -> None:
        """Abort all open calls of the `revoked` callers."""
        for caller in revoked:
            for scope in (each for each in self._scopes_by_caller[caller] if not each.expired()):
                scope.reschedule(0)


class BacklogLimiter:
    """Limits the bytes of each tenant's messages that are received but not yet processed."""

    def __init__(self) -> None:
        self._usage_by_tenant, self._failed_bytes = Counter[str](), 0

    @contextmanager
    def reserve_bytes(self, tenant: str, message: bytes) -> Iterator[None]:
        """Count `message` during the block, or raise BusyError if `tenant` has no capacity."""
        if self._usage_by_tenant[tenant] + (size := len(message)) > limits.MAX_PENDING_BYTES:
            raise BusyError(
                f"Over {limits.MAX_PENDING_BYTES:,} bytes of this tenant's messages are waiting. "
                "Send this one again, and fewer at once."
            )
        self._usage_by_tenant[tenant] += size
        try:
            yield
        except BaseException:
            # A traceback keeps the message in a reference cycle, and the garbage collector is
            # triggered by object counts, not by bytes.
            self._failed_bytes += size
            if self._failed_bytes > _MAX_UNCOLLECTED_BYTES:
                self._failed_bytes = 0
                asyncio.get_running_loop().call_soon(gc.collect)
            raise
        finally:
            self._usage_by_tenant[tenant] -= size


class Batcher[Item, Result]:
    """Groups pending items into batches for `process_batch`.

    `process_batch` returns one result or exception for each item, in the same order.
    """

    def __init__(
        self, process_batch: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]
    ) -> None:
        self._process_batch = process_batch
        self._pending: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._drain_task: asyncio.Task[None] | None = None
        # The event loop keeps only weak references to its tasks.
        self._batch_tasks: set[asyncio.Task[None]] = set()

    async def submit(self, item: Item) -> Result:
        """Add `item` to the next batch, and return its result or raise its exception."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append(entry := (item, future))
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # The caller keeps its concurrency slot for as long as its item is queued or running.
            if any(queued is entry for queued in self._pending):
                self._pending = deque(queued for queued in self._pending if queued is not entry)
            else:
                await asyncio.gather(future, return_exceptions=True)
            raise

    async def _drain_queue(self) -> None:
        while self._pending:
            batch = [
                self._pending.popleft() for _ in range(min(len(self._pending), _MAX_BATCH_SIZE))
            ]
            self._batch_tasks.add(task := asyncio.create_task(self._run_batch(batch)))
            task.add_done_callback(self._batch_tasks.discard)
            await asyncio.wait([task], timeout=_BATCH_WAIT_TIMEOUT_SECONDS)

    async def _run_batch(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            outcomes = await self._process_batch([item for item, _ in batch])
        except Exception as error:
            outcomes = [error] * len(batch)
        for (_, future), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
