"""The serving process: startup, periodic tasks and graceful shutdown."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mefa._common.conventions import is_local_address, is_store
from mefa._common.metrics import MonitorCollector, serve_metrics
from mefa.v1 import (
    authentication_pb2_grpc,
    evaluation_pb2_grpc,
    fingerprints_pb2_grpc,
    jobs_pb2_grpc,
    monitors_pb2_grpc,
)
from mefa_server import limits
from mefa_server.app import backups
from mefa_server.app.first_token import read_first_token, register_first_token
from mefa_server.app.settings import Settings, configure_logging, resume_garbage_collection
from mefa_server.app.tracing import trace_calls
from mefa_server.audits.session import StreamProcessor
from mefa_server.erasure import finish_erasures
from mefa_server.errors import PreconditionError
from mefa_server.faults import Diagnosis, diagnose_error, is_full_disk, report_failure
from mefa_server.fingerprints import loading
from mefa_server.jobs import lifecycle
from mefa_server.jobs.sandbox import SandboxPool
from mefa_server.jobs.supervisor import Supervisor
from mefa_server.legacy.migration import migrate_store
from mefa_server.monitors.requests import list_all_monitors
from mefa_server.rpc.interceptor import (
    UNFINISHED_JOBS_GAUGE,
    RequestInterceptor,
    TokenAuthenticator,
)
from mefa_server.rpc.scheduling import TenantScheduler
from mefa_server.rpc.servicers import (
    AuthenticationService,
    EvaluationService,
    FingerprintService,
    JobService,
    MonitorService,
)
from mefa_server.rpc.transfers import TransferManager
from mefa_server.storage.store import Store

PeriodicTask = Callable[[], Awaitable[None]]

_TASK_INTERVAL_SECONDS = 1.0
_PROBE_TIMEOUT_SECONDS = 5.0
_WRITE_PROBE_INTERVAL_SECONDS = 60.0  # S3 charges ten times as much for a write.

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 10
_THREAD_POOL_SIZE = 64  # Each tenant uses only a few; most serve tenants blocked on the store.
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise two servers could silently share a port.
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.server.max_pending_requests", limits.MAX_OPEN_STREAMS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * limits.MAX_OPEN_STREAMS),
)


def start_periodic_tasks(
    store: Store, interceptor: RequestInterceptor, streams: StreamProcessor, probe: PeriodicTask
) -> list[asyncio.Task[None]]:
    """Start each periodic task as its own asyncio task, so that a hung one blocks no other."""

    def evict_caches() -> None:
        streams.evict_idle_sessions()
        loading.evict_stale_fingerprints(store)

    tasks: list[PeriodicTask] = [interceptor.abort_revoked_streams, probe]
    tasks += [
        partial(asyncio.to_thread, task) for task in (evict_caches, store.sweep, store.reserve.fill)
    ]
    return [asyncio.create_task(_run_periodically(task)) for task in tasks]


async def _run_periodically(task: PeriodicTask) -> None:
    last_diagnosis: Diagnosis | None = None
    while True:
        try:
            await task()
            last_diagnosis = None
        except Exception as error:
            diagnosis = diagnose_error(error)
            if diagnosis != last_diagnosis:  # A persistent error is logged once.
                report_failure(error)
            last_diagnosis = diagnosis
        await asyncio.sleep(_TASK_INTERVAL_SECONDS)


class HealthProbe:
    """A periodic task that reports NOT_SERVING while the catalogue or the files are unusable.

    A full disk is not reported, because the deletion request that frees space would never arrive.
    """

    def __init__(
        self,
        store: Store,
        health_servicer: health.aio.HealthServicer,
        service_names: Sequence[str],
        probe_writes: bool,
    ) -> None:
        self._store, self._health_servicer = store, health_servicer
        self._service_names = ["", *service_names]  # The empty name stands for the whole server.
        self._probe_writes = probe_writes
        self._last_write_time = -_WRITE_PROBE_INTERVAL_SECONDS

    async def __call__(self) -> None:
        probe_future = asyncio.ensure_future(asyncio.to_thread(self._probe_store))
        await asyncio.wait([probe_future], timeout=_PROBE_TIMEOUT_SECONDS)
        error = probe_future.exception() if probe_future.done() else TimeoutError()
        response_type = health_pb2.HealthCheckResponse
        status = (
            response_type.NOT_SERVING
            if error and not is_full_disk(error)
            else response_type.SERVING
        )
        for name in self._service_names:
            await self._health_servicer.set(name, status)
        await probe_future

    def _probe_store(self) -> None:
        # Use a write transaction, because a stuck writer blocks all other writers.
        with self._store.database.write() as connection:
            lifecycle.count_queued_jobs(connection)
        probe_writes = (
            self._probe_writes
            and time.monotonic() > self._last_write_time + _WRITE_PROBE_INTERVAL_SECONDS
        )
        self._store.files.check_access(writes=probe_writes)
        if probe_writes:
            self._last_write_time = time.monotonic()


def serve(
    settings: Settings, on_ready: Callable[[Store, str], None], local_token: str = ""
) -> None:
    """Migrate the store and serve requests until SIGTERM or SIGINT arrives.

    Args:
        settings: The server's settings.
        on_ready: Called with the store and the bound address once the server accepts calls.
        local_token: An owner token that is valid only for this process. If it is given, shutdown
            does not wait for open calls.

    Raises:
        PreconditionError: The TLS settings or the first token are invalid, or an address cannot
            be bound.
    """
    configure_logging(settings.log_level)
    resume_garbage_collection()
    with closing(
        SandboxPool(settings.location, settings.file_memory, loading.clear_fingerprint_cache)
    ) as sandbox_pool:
        credentials = _load_credentials(settings)
        first_token = settings.first_token_file and read_first_token(settings.first_token_file)
        is_new = not is_store(settings.location.directory)
        with closing(Store(settings.location)) as store:
            if is_new:
                _log.warning("created a store", extra={"folder": str(settings.location.directory)})
            backups.remove_checksum_file(settings.location.directory)
            migrate_store(store)
            finish_erasures(store)
            if first_token:
                register_first_token(store, first_token)
            with trace_calls() as tracing_interceptors:
                asyncio.run(
                    _run_server(
                        settings,
                        store,
                        sandbox_pool,
                        credentials,
                        tracing_interceptors,
                        on_ready,
                        local_token,
                    )
                )
            with suppress(Exception):  # A local server stops as soon as its last job has ended.
                store.sweep()


async def _run_server(
    settings: Settings,
    store: Store,
    sandbox_pool: SandboxPool,
    credentials: grpc.ServerCredentials | None,
    tracing_interceptors: Sequence[grpc.aio.ServerInterceptor],
    on_ready: Callable[[Store, str], None],
    local_token: str,
) -> None:
    loop, scheduler, streams = asyncio.get_running_loop(), TenantScheduler(), StreamProcessor(store)
    loop.set_default_executor(ThreadPoolExecutor(_THREAD_POOL_SIZE))
    interceptor = RequestInterceptor(
        TokenAuthenticator(store.database, local_token), store, scheduler
    )
    server = grpc.aio.server(
        interceptors=[*tracing_interceptors, interceptor], options=_GRPC_OPTIONS
    )
    supervisor = Supervisor(store, "mefa_server.app.job_kinds", settings)
    transfers, wake_jobs = TransferManager(store, sandbox_pool, scheduler), supervisor.wake
    service_names = _add_services(
        server,
        (fingerprints_pb2_grpc, FingerprintService(store, transfers, wake_jobs)),
        (authentication_pb2_grpc, AuthenticationService(store, transfers, scheduler, streams)),
        (evaluation_pb2_grpc, EvaluationService(store, transfers, wake_jobs)),
        (jobs_pb2_grpc, JobService(store, scheduler, wake_jobs)),
        (monitors_pb2_grpc, MonitorService(store, scheduler, streams)),
    )
    health_servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    for name in service_names:
        await health_servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    address = _bind_address(server, settings.listen, credentials)
    if settings.metrics:
        _serve_metrics(settings.metrics, store)
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_event.set)
    probe = HealthProbe(store, health_servicer, service_names, not settings.authentication_only)
    periodic_tasks = start_periodic_tasks(store, interceptor, streams, probe)
    await server.start()
    try:
        if not settings.authentication_only:
            supervisor.start()
        on_ready(store, address)
        _log.info("serving", extra={"address": address})
        await stop_event.wait()
        _log.info("draining")
    finally:
        await health_servicer.enter_graceful_shutdown()
        await asyncio.to_thread(supervisor.stop)
        grace_seconds = 0 if local_token else _DRAIN_SECONDS
        loop.call_later(grace_seconds, sandbox_pool.close)
        await server.stop(grace_seconds)
        for task in periodic_tasks:
            task.cancel()


def _add_services(server: grpc.aio.Server, *services: tuple[Any, Any]) -> list[str]:
    """Register each (gRPC module, servicer) pair, and return the full service names."""
    for module, service in services:
        getattr(module, f"add_{type(service).__name__}Servicer_to_server")(service, server)
    service_names = [f"mefa.v1.{type(service).__name__}" for _, service in services]
    reflection.enable_server_reflection([*service_names, health.SERVICE_NAME], server)
    return service_names


def _load_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """Return the TLS credentials, or None if the settings permit plaintext."""
    certificate, key, client_ca = settings.tls_certificate, settings.tls_key, settings.tls_client_ca
    if certificate and key:
        return grpc.ssl_server_credentials(
            [(key.read_bytes(), certificate.read_bytes())],
            client_ca.read_bytes() if client_ca else None,
            require_client_auth=client_ca is not None,
        )
    if certificate or key or client_ca:
        raise PreconditionError("TLS needs both --tls-certificate and --tls-key.")
    if not is_local_address(settings.listen) and not settings.behind_proxy:
        raise PreconditionError(
            f"{settings.listen} can be reached from other machines, and tokens and records would "
            "be sent in the clear. Pass --tls-certificate and --tls-key, or --behind-proxy if a "
            "proxy terminates TLS for this server."
        )
    return None


def _bind_address(
    server: grpc.aio.Server, listen: str, credentials: grpc.ServerCredentials | None
) -> str:
    """Bind `server` to `listen`, and return the address with the port that was assigned."""
    try:
        if credentials:
            port = server.add_secure_port(listen, credentials)
        else:
            port = server.add_insecure_port(listen)
    except RuntimeError:
        raise PreconditionError(
            f"Cannot listen on {listen}. Check that it is HOST:PORT, that the port is free, and "
            "that any certificate matches its key."
        ) from None
    return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"


def _serve_metrics(address: str, store: Store) -> None:
    def count_unfinished_jobs() -> int:
        with store.database.read() as connection:
            return lifecycle.count_queued_jobs(connection)

    UNFINISHED_JOBS_GAUGE.set_function(count_unfinished_jobs)
    # Anyone can read the metrics, so they have no tenant's names.
    prometheus_client.REGISTRY.register(MonitorCollector(partial(list_all_monitors, store), "id"))
    try:
        serve_metrics(address, prometheus_client.REGISTRY)
    except ValueError as error:
        raise PreconditionError(str(error)) from None
