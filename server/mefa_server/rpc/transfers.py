"""Spools uploads and downloads to disk, and reads or writes their files in a sandbox."""

import asyncio
import pickle
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import pyarrow as pa
from google.protobuf import proto

from mefa._common.conventions import split_into_chunks
from mefa.v1.evaluation_pb2 import ModelPredictions
from mefa_server import limits
from mefa_server.datasets.releases import Download
from mefa_server.datasets.uploads import get_upload_limit
from mefa_server.errors import InvalidInputError, LimitError
from mefa_server.jobs.sandbox import SandboxPool
from mefa_server.rpc.interceptor import get_current_tenant
from mefa_server.rpc.scheduling import TenantScheduler, run_shielded
from mefa_server.storage import tenants
from mefa_server.storage.store import Store

TransferHandler = Callable[..., Any]  # Its first two arguments are the store and the tenant.

_MAX_SANDBOXES, _MAX_SANDBOXES_PER_TENANT = 4, 2  # running concurrently
# A download above this size is spooled to disk.
_SPOOL_MEMORY_BYTES, _FULL_DISK_SPOOL_MEMORY_BYTES = 2**20, 2**28
_SPOOL_POLL_SECONDS = 0.1
_BYTES_PER_PROBABILITY = 16  # includes its id or class name


@dataclass
class _TenantQuota:
    """One tenant's usage of transfer slots, sandboxes and spool space."""

    transfer_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(limits.MAX_TRANSFERS)
    )
    sandbox_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_SANDBOXES_PER_TENANT)
    )
    spooled_bytes: int = 0  # bytes of files that are waiting to be read or sent

    @contextmanager
    def reserve_spool_space(self, size: int) -> Iterator[None]:
        """Count `size` bytes as spooled during the block."""
        self.spooled_bytes += size
        try:
            yield
        finally:
            self.spooled_bytes -= size

    async def wait_for_spool_space(self) -> None:
        """Wait until the tenant has spooled less than `limits.MAX_SPOOLED_BYTES`."""
        while self.spooled_bytes >= limits.MAX_SPOOLED_BYTES:
            await asyncio.sleep(_SPOOL_POLL_SECONDS)


class TransferManager:
    """Runs the uploads and downloads of the current tenant within its limits."""

    def __init__(self, store: Store, sandbox_pool: SandboxPool, scheduler: TenantScheduler) -> None:
        self._store, self._sandbox_pool, self._scheduler = store, sandbox_pool, scheduler
        self._quotas = defaultdict[str, _TenantQuota](_TenantQuota)
        self._sandbox_slots = asyncio.Semaphore(_MAX_SANDBOXES)

    async def process_upload(
        self,
        work: TransferHandler,
        requests: AsyncIterator[Any],
        *parts: str,
        has_models: bool = False,
    ) -> Any:
        """Receive an upload, and return the result of `work` on it in a sandbox.

        Args:
            work: Called with the store, the tenant, the header, one file for each of `parts` and,
                if `has_models` is set, an iterator of `ModelPredictions`.
            requests: The request stream, which must start with a header.
            *parts: The names of the request fields that contain chunks.
            has_models: Whether the stream ends with model predictions.

        Raises:
            InvalidInputError: The stream is malformed, or its size differs from the header's.
            LimitError: The upload exceeds a size limit or the tenant's storage cap.
        """
        results: list[Any] = []
        async with self._receive_upload(requests, parts, has_models) as (header, files):
            arguments = get_current_tenant(), work, header, has_models
            async with self._quotas[get_current_tenant()].sandbox_slots:
                await self._run_in_sandbox(_process_upload, arguments, files, results.append)
        return results[0]

    async def stream_upload_results(
        self, work: TransferHandler, requests: AsyncIterator[Any], *parts: str
    ) -> AsyncIterator[Any]:
        """Receive an upload as `process_upload` does, and yield the messages that `work` yields."""
        async with self._receive_upload(requests, parts, False) as (header, files):
            async for message in self._stream_spooled(
                _process_upload, (get_current_tenant(), work, header, False), files
            ):
                yield message

    async def stream_messages(self, work: TransferHandler, *arguments: Any) -> AsyncIterator[Any]:
        """Yield the messages of `work(store, tenant, *arguments)`, which runs in a sandbox."""
        async with self._quotas[get_current_tenant()].transfer_slots:
            async for message in self._stream_spooled(work, (get_current_tenant(), *arguments)):
                yield message

    def stream_file(
        self, response_type: type[Any], work: TransferHandler, request: Any
    ) -> AsyncIterator[Any]:
        """Stream the bytes or `Download` from `work` as `response_type` messages."""
        return self.stream_messages(_generate_chunks, response_type, work, request)

    async def _stream_spooled(
        self, work: TransferHandler, arguments: Sequence[Any], files: Sequence[IO[bytes]] = ()
    ) -> AsyncIterator[Any]:
        """Run `work` to completion in a sandbox, and then yield its messages from a spool file.

        A slow client therefore occupies neither a sandbox nor memory.
        """
        directory, quota = self._store.location.directory, self._quotas[get_current_tenant()]
        is_full = shutil.disk_usage(directory).free < _FULL_DISK_SPOOL_MEMORY_BYTES
        max_memory_bytes = _FULL_DISK_SPOOL_MEMORY_BYTES if is_full else _SPOOL_MEMORY_BYTES
        with tempfile.SpooledTemporaryFile(max_memory_bytes, dir=str(directory)) as spool:
            await quota.sandbox_slots.acquire()
            # An upload has already waited for spool space.
            while not files and quota.spooled_bytes >= limits.MAX_SPOOLED_BYTES:
                quota.sandbox_slots.release()
                await quota.wait_for_spool_space()
                await quota.sandbox_slots.acquire()
            try:
                await self._run_in_sandbox(
                    work, arguments, files, lambda message: pickle.dump(message, spool)
                )
            finally:
                quota.sandbox_slots.release()
            with quota.reserve_spool_space(end := spool.tell()):
                spool.seek(0)
                while spool.tell() < end:
                    yield await self._scheduler.run_blocking(
                        get_current_tenant(), pickle.load, spool
                    )

    async def _run_in_sandbox(
        self,
        work: TransferHandler,
        arguments: Sequence[Any],
        files: Sequence[IO[bytes]],
        on_message: Callable[[Any], None],
    ) -> None:
        cancelled = threading.Event()
        run = partial(self._sandbox_pool.run, work, arguments, files, on_message, cancelled)
        async with self._sandbox_slots:
            await run_shielded(run, cancelled.set)

    @asynccontextmanager
    async def _receive_upload(
        self, requests: AsyncIterator[Any], parts: Sequence[str], has_models: bool
    ) -> AsyncIterator[tuple[Any, list[IO[bytes]]]]:
        """Receive an upload into temporary files, and yield its header and the files."""
        async with (quota := self._quotas[get_current_tenant()]).transfer_slots:
            first = await anext(requests, None)
            if first is None or first.WhichOneof("part") != "header":
                raise InvalidInputError("An upload must start with its header.")
            header, tenant = first.header, get_current_tenant()
            cap = await self._scheduler.run_blocking(tenant, self._get_storage_cap, tenant)
            with ExitStack() as stack:

                def create_temporary_file() -> IO[bytes]:
                    """Return an unlinked file, so that even a crash leaves no data on disk."""
                    directory = self._store.location.directory
                    return stack.enter_context(tempfile.TemporaryFile(dir=directory))

                files = {part: create_temporary_file() for part in parts}
                if parts:
                    _check_size(header.size, get_upload_limit(header), cap)
                    await quota.wait_for_spool_space()
                    stack.enter_context(quota.reserve_spool_space(header.size))
                    await _receive_chunks(
                        requests, header.size, files, has_trailing_messages=has_models
                    )
                if has_models:
                    await _receive_models(
                        requests, files.setdefault("model", create_temporary_file()), cap
                    )
                yield header, list(files.values())

    def _get_storage_cap(self, tenant_name: str) -> int | None:
        with self._store.read(tenant_name) as catalogue:
            return tenants.get_storage_cap(catalogue)


def _check_size(size: int, max_size: int, cap: int | None) -> None:
    if size > max_size:
        raise LimitError(f"An upload must have at most {max_size:,} bytes, got {size:,}.")
    if cap is not None and size > cap:
        raise LimitError(f"The upload is larger than the tenant's storage cap of {cap:,} bytes.")


async def _receive_chunks(
    requests: AsyncIterator[Any],
    size: int,
    files: dict[str, IO[bytes]],
    *,
    has_trailing_messages: bool,
) -> None:
    """Write exactly `size` bytes of chunks to `files`, which is keyed by field name.

    If `has_trailing_messages` is set, the messages after the last chunk are left unread.
    """
    received_bytes = 0
    async for request in requests:
        if (part := request.WhichOneof("part")) not in files:
            raise InvalidInputError(
                f"After its header, an upload must contain only chunks, got the field {part!r}."
            )
        chunk = getattr(request, part)
        if (received_bytes := received_bytes + len(chunk)) > size:
            break
        files[part].write(chunk)
        if has_trailing_messages and received_bytes == size:
            break
    if received_bytes != size:
        raise InvalidInputError(
            f"The header declares {size:,} bytes, but {received_bytes:,} arrived. Nothing was "
            "stored. Set `size` to the total length of the chunks, and send them again."
        )


async def _receive_models(requests: AsyncIterator[Any], file: Any, cap: int | None) -> None:
    async for request in requests:
        if request.WhichOneof("part") != "model":
            raise InvalidInputError("A submission must end with only `model` predictions.")
        proto.serialize_length_prefixed(request.model, file)
        _check_size(file.tell(), limits.MAX_STUDY_PROBABILITIES * _BYTES_PER_PROBABILITY, cap)


def _process_upload(
    store: Store,
    tenant_name: str,
    work: TransferHandler,
    header: Any,
    has_models: bool,
    *files: Any,
) -> Any:
    """Call `work` on the spooled `files` of an upload. This runs in a sandbox."""
    inputs = [pa.PythonFile(file, "r") for file in files[: len(files) - has_models]]
    if has_models:
        inputs.append(iter(lambda: proto.parse_length_prefixed(ModelPredictions, files[-1]), None))
    return work(store, tenant_name, header, *inputs)


def _generate_chunks(
    store: Store, tenant_name: str, response_type: type[Any], work: TransferHandler, request: Any
) -> Iterator[Any]:
    """Yield the file that `work` returns, as `response_type` messages. This runs in a sandbox."""
    result: bytes | Download = work(store, tenant_name, request)
    pieces, extra_fields = (
        ([result], {}) if isinstance(result, bytes) else (result.chunks, {"notes": result.notes})
    )
    for chunk in split_into_chunks(pieces):
        yield response_type(chunk=chunk, **extra_fields)
        extra_fields = {}
