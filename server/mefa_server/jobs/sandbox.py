"""Runs file readers and writers in sandbox processes, under memory and time limits.

A file therefore cannot crash the server, exhaust its memory or hold its GIL.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any, NoReturn

import psutil

from mefa_server.errors import BusyError, InvalidInputError, LimitError
from mefa_server.faults import relay_errors
from mefa_server.jobs.supervisor import lower_priority, set_oom_score_adj
from mefa_server.storage.cleanup import redirect_temporary_files
from mefa_server.storage.store import Store, StoreLocation

_server_connections: list[Connection] = []  # one connection in a sandbox, otherwise empty

_MONITOR_INTERVAL_SECONDS = 0.01  # A process can allocate tens of megabytes in this time.
_CLEANUP_TIMEOUT_SECONDS = 1

_MAX_IDLE_SANDBOXES = 2
_MAX_IDLE_SANDBOX_BYTES = 400 * 2**20  # A larger sandbox is replaced, to release its memory.
_PROCESS_DEATH_ERRORS = (EOFError, ConnectionError, psutil.NoSuchProcess)


@dataclass(frozen=True)
class _SandboxTask:
    """A call of `work(store, *arguments, *files)`, which returns a message or yields several."""

    work: Callable[..., Any]
    arguments: tuple[Any, ...]
    file_count: int  # the number of file descriptors that follow the task


@dataclass(frozen=True)
class ResourceLimits:
    """The memory and CPU time that a step may use in addition to what is in use at its start."""

    memory_bytes: float
    cpu_seconds: float


@dataclass(frozen=True)
class _LimitsCleared:
    """The message that a step with resource limits has ended."""


@contextmanager
def limit_resources(resource_limits: ResourceLimits) -> Iterator[None]:
    """Make the server kill this sandbox if the block exceeds `resource_limits`.

    Outside a sandbox, this has no effect.
    """
    for server in _server_connections:
        server.send(resource_limits)
        server.recv()  # Wait until the server has measured the current usage.
    yield
    for server in _server_connections:
        server.send(_LimitsCleared())


def _run_fork_server(
    requests: Connection, location: StoreLocation, cleanup: Callable[[], None]
) -> None:
    """Fork a sandbox for each socket received on `requests`. Kill all when the server exits."""
    lower_priority()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Exited children do not become zombies.
    server = multiprocessing.parent_process()
    assert server is not None
    try:
        with suppress(EOFError):
            while server.sentinel not in wait([requests, server.sentinel]):
                with Connection(recv_handle(requests)) as connection:
                    if not os.fork():
                        requests.close()
                        _run_tasks(connection, location, cleanup)
    finally:
        os.killpg(0, signal.SIGKILL)


def _run_tasks(
    server: Connection, location: StoreLocation, cleanup: Callable[[], None]
) -> NoReturn:
    """Run tasks from `server` until it disconnects.

    Each task's messages are followed by None on success, or by the exception on failure.
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        set_oom_score_adj(1_000)
        _server_connections.append(server)
        server.send(os.getpid())
        stores: list[Store] = []
        while True:
            task = server.recv()
            try:
                with (
                    relay_errors(),
                    redirect_temporary_files(location.directory),
                    ExitStack() as stack,
                ):
                    handles = [recv_handle(server) for _ in range(task.file_count)]
                    files = [stack.enter_context(open(handle, "rb")) for handle in handles]
                    stores = stores or [Store(location)]
                    result = task.work(stores[0], *task.arguments, *files)
                    for message in result if isinstance(result, Iterator) else [result]:
                        server.send(message)
                server.send(None)
            except Exception as error:
                server.send(error)
            result = message = None
            cleanup()
    finally:
        os._exit(0)


class _Sandbox:
    """A handle that sends tasks to one sandbox process and enforces its resource limits."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._process = psutil.Process(self._receive_message())
        self.resource_limits: ResourceLimits | None = None  # the limits of the current step
        self.has_sent_message, self.memory_bytes = False, 0

    def run(
        self,
        task: _SandboxTask,
        files: Sequence[IO[bytes]],
        on_message: Callable[[Any], None],
        check_abort: Callable[[], None],
    ) -> Exception | None:
        """Run `task` in the sandbox, and wait for it to finish.

        Args:
            task: The task to run.
            files: The files whose descriptors are passed to the task.
            on_message: Called with each message that the task produces.
            check_abort: Called periodically. It may raise to abort the wait.

        Returns:
            The exception that the task raised, or None. In both cases the sandbox is reusable.

        Raises:
            LimitError: A step exceeded its resource limits.
            EOFError: The sandbox process died.
        """
        self.resource_limits, self.has_sent_message = None, False
        baseline, last_check_time = self._measure_usage(), time.monotonic()
        self._connection.send(task)
        for file in files:
            file.seek(0)
            send_handle(self._connection, file.fileno(), None)
        while True:
            if time.monotonic() >= last_check_time + _MONITOR_INTERVAL_SECONDS:
                self._enforce_limits(baseline, self._measure_usage())
                check_abort()
                last_check_time = time.monotonic()
            if not self._connection.poll(_MONITOR_INTERVAL_SECONDS):
                continue
            match self._receive_message():
                case None | Exception() as error:
                    self._measure_usage()
                    return error
                case ResourceLimits() as step_limits:
                    self.resource_limits, baseline = step_limits, self._measure_usage()
                    self._connection.send(None)
                case _LimitsCleared():
                    self.resource_limits = None
                case message:
                    self.has_sent_message = True
                    on_message(message)

    @property
    def has_exited(self) -> bool:
        """Whether the idle process has exited, which makes its connection readable."""
        return self._connection.poll()

    def interrupt(self) -> None:
        """Send SIGINT, and wait briefly for the process to remove its staged files."""
        with suppress(psutil.Error):
            self._process.send_signal(signal.SIGINT)
            self._process.wait(_CLEANUP_TIMEOUT_SECONDS)

    def kill(self) -> None:
        """Kill the process, and close its connection."""
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._connection.close()

    def _receive_message(self) -> Any:
        try:
            return self._connection.recv()
        except OSError:  # The connection closed in the middle of a message.
            raise EOFError from None

    def _measure_usage(self) -> ResourceLimits:
        """Update `memory_bytes`, and return the process's resident memory and total CPU time."""
        times, self.memory_bytes = self._process.cpu_times(), self._process.memory_info().rss
        return ResourceLimits(self.memory_bytes, times.user + times.system)

    def _enforce_limits(self, baseline: ResourceLimits, usage: ResourceLimits) -> None:
        if not (step_limits := self.resource_limits):
            return
        if usage.memory_bytes - baseline.memory_bytes > step_limits.memory_bytes:
            exceeded_limit = f"{step_limits.memory_bytes:,.0f} bytes of memory"
        elif usage.cpu_seconds - baseline.cpu_seconds > step_limits.cpu_seconds:
            exceeded_limit = f"{step_limits.cpu_seconds:,.0f} seconds"
        else:
            return
        raise LimitError(
            f"Reading the file takes over {exceeded_limit}, the limit for a file of its size. "
            "If it really unpacks to so much, send it as CSV or a DataFrame."
        )


class _ForkServer:
    """A process that forks sandboxes, and kills them when the server exits.

    `multiprocessing` has only one fork server per process. That one belongs to the jobs, and cannot
    fork until it has imported the training libraries. It also starts a new interpreter, whereas
    this one inherits the server's imports.
    """

    def __init__(
        self, start_method: str, location: StoreLocation, cleanup: Callable[[], None]
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._requests, child_connection = context.Pipe()
        with child_connection:
            arguments = child_connection, location, cleanup
            self._process = context.Process(target=_run_fork_server, args=arguments)
            self._process.start()

    def fork_sandbox(self) -> _Sandbox:
        """Start a sandbox process, and return its handle."""
        parent_connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            send_handle(self._requests, child_connection.fileno(), None)
        return _Sandbox(parent_connection)

    def stop(self) -> None:
        """Kill this process and all its sandboxes. A second call has no effect."""
        if not self._requests.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._requests.close()


class SandboxPool:
    """A pool of sandbox processes with a shared memory limit."""

    def __init__(
        self, location: StoreLocation, max_memory_bytes: int, cleanup: Callable[[], None]
    ) -> None:
        """Start the fork server. Call this before gRPC starts or a store is opened.

        Args:
            location: The location of the store that sandboxes open.
            max_memory_bytes: The memory limit of all busy sandboxes together, in bytes.
            cleanup: Called in a sandbox after each task.
        """
        self._location, self._cleanup = location, cleanup
        self._max_memory_bytes = max_memory_bytes
        self._idle: list[_Sandbox] = []
        self._busy: set[_Sandbox] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self._fork_server = _ForkServer("fork", location, cleanup)

    def run(
        self,
        work: Callable[..., Any],
        arguments: Sequence[Any],
        files: Sequence[IO[bytes]],
        on_message: Callable[[Any], None],
        cancelled: threading.Event,
    ) -> None:
        """Run `work(store, *arguments, *files)` in a sandbox.

        Each message that `work` produces is passed to `on_message`, and an exception that it raises
        is re-raised here. The task is retried once if the sandbox dies before it sends a message.

        Raises:
            BusyError: `cancelled` was set, the pool is closed, other tasks use the memory, or the
                sandbox died after it had sent a message.
            InvalidInputError: The sandbox died twice, the second time under resource limits.
            LimitError: The task exceeded a resource limit, or the sandbox died twice otherwise.
        """
        task = _SandboxTask(work, tuple(arguments), len(files))
        for _ in range(2):  # One crash may be transient.
            self._busy.add(sandbox := self._acquire_sandbox())
            try:
                error = sandbox.run(
                    task, files, on_message, partial(self._check_sandbox, sandbox, cancelled)
                )
            except _PROCESS_DEATH_ERRORS:
                sandbox.kill()
                if sandbox.has_sent_message:
                    raise BusyError(
                        "A sandbox process of the server was killed. Try again."
                    ) from None
                continue
            except BaseException:
                sandbox.kill()
                raise
            finally:
                self._busy.discard(sandbox)
            self._release_sandbox(sandbox)
            if error:
                raise error
            return
        if sandbox.resource_limits:
            raise InvalidInputError(
                "The file crashes its reader. Check that it is intact, or save it in another "
                "format."
            )
        raise LimitError(
            "The server's sandbox process crashed twice, most likely for lack of memory."
        )

    def close(self) -> None:
        """Kill the fork server and all sandboxes, and reject further tasks."""
        with self._lock:
            self._is_closed = True
            self._fork_server.stop()

    def _check_sandbox(self, sandbox: _Sandbox, cancelled: threading.Event) -> None:
        """Raise if the call was cancelled or `sandbox` uses too much memory.

        If only the total exceeds the limit, the task of the largest sandbox is aborted.
        """
        if cancelled.is_set():
            sandbox.interrupt()
            raise BusyError("The call has ended.")
        if sandbox.memory_bytes > self._max_memory_bytes:
            raise LimitError(
                f"This needs over {self._max_memory_bytes:,} bytes of memory, the server's "
                "limit for processing files. Omit some columns, or raise MEFA_FILE_MEMORY."
            )
        sizes = [busy.memory_bytes for busy in self._busy.copy()]
        if sum(sizes) > self._max_memory_bytes and sandbox.memory_bytes >= max(sizes):
            raise BusyError("Other files are taking the server's memory. Try again.")

    def _acquire_sandbox(self) -> _Sandbox:
        with self._lock:
            if self._is_closed:
                raise BusyError("The server is stopping. Try again.")
            while self._idle:
                if not (sandbox := self._idle.pop()).has_exited:
                    return sandbox
                sandbox.kill()
            try:
                return self._fork_server.fork_sandbox()
            except _PROCESS_DEATH_ERRORS:
                self._fork_server.stop()
                # A fork of this process would now hang in gRPC.
                self._fork_server = _ForkServer("spawn", self._location, self._cleanup)
                return self._fork_server.fork_sandbox()

    def _release_sandbox(self, sandbox: _Sandbox) -> None:
        with self._lock:
            if (
                len(self._idle) < _MAX_IDLE_SANDBOXES
                and sandbox.memory_bytes < _MAX_IDLE_SANDBOX_BYTES
            ):
                self._idle.append(sandbox)
                return
        sandbox.kill()
