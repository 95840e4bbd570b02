"""Cancelling a call of `AsyncClient` stops the disclosure of records, and leaves no partial state.

Each test waits for the client's threads to end, so its counts of records are final.
"""

import asyncio
import socket
import threading
import uuid

import pytest

import mefa
from mefa._async import operations
from mefa._resources import dataset as dataset_module
from mefa._transport import connection
from tests.support.asynchronous import (
    MAX_WAIT_SECONDS,
    cancel_task,
    create_async_client,
    join_operation_threads,
    make_async,
    run_in_event_loop,
    wait_for_event,
)
from tests.support.http_suspects import V1, serve_http
from tests.support.recording import TINY_ALPHA

pytestmark = pytest.mark.slow

BATCH_SIZE = 8


@pytest.fixture
def unlimited_cleanup(monkeypatch):
    """Make a cancelled call wait for its thread, however slow the machine is."""
    monkeypatch.setattr(operations, "_CLEANUP_TIMEOUT_SECONDS", 10 * MAX_WAIT_SECONDS)


@pytest.mark.parametrize("suppresses_cancellation", [False, True])
@run_in_event_loop
async def test_a_timeout_cancels_an_async_suspect_and_the_audit_resumes(
    server, fingerprint, innocent, unlimited_cleanup, suppresses_cancellation
):
    batches, cancellations, name = [], [], uuid.uuid4().hex

    async def predict(rows):
        batches.append(rows)
        if len(batches) == 3:
            timeout.reschedule(0)
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError as error:
                cancellations.append(error)
                if not suppresses_cancellation:
                    raise
        return innocent.predict_proba(rows)

    options = {"name": name, "alpha": TINY_ALPHA, "max_queries": 40, "batch_size": BATCH_SIZE}
    async with create_async_client(server) as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await client.audit(fingerprint, predict, **options)
        assert len(cancellations) == 1
        await join_operation_threads()
        assert len(batches) == 3
        assert (await client.get_audit(name)).message.answered == 2 * BATCH_SIZE

        result = await client.audit(fingerprint, predict, resume=name, **options)
    assert (result.verdict, result.queries) == ("NO_EVIDENCE", 40)


@pytest.mark.parametrize("concurrency", [1, 2])
@run_in_event_loop
async def test_a_blocked_suspect_delays_no_task_and_gets_no_further_batch(
    server, fingerprint, innocent, monkeypatch, concurrency
):
    batches, all_blocked, may_return = [], threading.Event(), threading.Event()

    def predict(rows):
        batches.append(rows)
        if len(batches) == concurrency:
            all_blocked.set()
        may_return.wait(MAX_WAIT_SECONDS)
        return innocent.predict_proba(rows)

    predict.max_concurrent_requests = concurrency
    monkeypatch.setattr(operations, "_CLEANUP_TIMEOUT_SECONDS", 0)
    async with create_async_client(server) as client:
        audit = asyncio.create_task(client.audit(fingerprint, predict, batch_size=BATCH_SIZE))
        await wait_for_event(all_blocked)
        assert await client.public_key()
        await cancel_task(audit)
        may_return.set()
        await join_operation_threads()
    assert len(batches) == concurrency


@run_in_event_loop
async def test_an_endpoint_is_not_retried(server, fingerprint):
    requests, has_request = [], threading.Event()

    def respond(body, headers):
        requests.append(body)
        has_request.set()
        return 503, {"Retry-After": 1_000}, {}

    with serve_http(respond) as url, mefa.Endpoint(url + V1, concurrency=1) as endpoint:
        async with create_async_client(server) as client:
            audit = asyncio.create_task(client.audit(fingerprint, endpoint))
            await wait_for_event(has_request)
            await cancel_task(audit)
            await join_operation_threads()
    assert len(requests) == 1


@run_in_event_loop
async def test_closing_the_client_names_the_interrupted_audit(
    server, client, fingerprint, unlimited_cleanup
):
    is_called, name = asyncio.Event(), uuid.uuid4().hex

    async def predict(rows):
        is_called.set()
        await asyncio.Event().wait()

    async with create_async_client(server) as async_client:
        audit = asyncio.create_task(async_client.audit(fingerprint, predict, name=name))
        await is_called.wait()
    with pytest.raises(mefa.CancelledError, match="closed") as raised:
        await audit
    assert raised.value.audit_id == client.get_audit(name).id


@run_in_event_loop
async def test_the_interval_of_watch_ends(server, fingerprint, innocent):
    options = {"every": 1_000, "alpha": TINY_ALPHA, "max_queries": 32, "name": uuid.uuid4().hex}
    async with create_async_client(server) as client:
        rounds = client.watch(fingerprint, make_async(innocent.predict_proba), **options)
        await anext(rounds)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(rounds), 0.05)
        await join_operation_threads()


@run_in_event_loop
async def test_a_call_to_an_unresponsive_server_ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        async with mefa.AsyncClient(address, timeout=1_000, reconnect_timeout=1e5) as client:
            call = asyncio.create_task(client.public_key())
            accepted_socket, _ = await asyncio.to_thread(listener.accept)
            with accepted_socket:
                await cancel_task(call)
                await join_operation_threads()


@run_in_event_loop
async def test_the_delay_before_reconnecting_ends(tmp_path, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(connection, "_BACKOFF", lambda state: is_waiting.set() or 1_000)
    async with mefa.AsyncClient(f"unix:{tmp_path}/absent", reconnect_timeout=1e5) as client:
        call = asyncio.create_task(client.public_key())
        await wait_for_event(is_waiting)
        await cancel_task(call)
        await join_operation_threads()


@run_in_event_loop
async def test_cancelling_the_wait_cancels_the_job(server, customer_table, unlimited_cleanup):
    async with create_async_client(server, token=server.create_tenant_token()) as client:
        dataset = await client.seal(customer_table, label="plan")
        job = await client.fingerprint(dataset, wait=False)
        waiting = asyncio.create_task(job.result())
        await asyncio.sleep(0)  # This starts the task.
        await cancel_task(waiting)
        assert (await client.get_job(job)).state == job.state == "cancelled"


@run_in_event_loop
async def test_a_partial_download_is_deleted(server, dataset, tmp_path, monkeypatch):
    has_chunk, may_continue = threading.Event(), threading.Event()
    extract_chunks = dataset_module._extract_chunks

    def pause_after_each_chunk(responses):
        for chunk in extract_chunks(responses):
            yield chunk
            has_chunk.set()
            may_continue.wait(MAX_WAIT_SECONDS)

    monkeypatch.setattr(dataset_module, "_extract_chunks", pause_after_each_chunk)
    monkeypatch.setattr(operations, "_CLEANUP_TIMEOUT_SECONDS", 0)
    async with create_async_client(server) as client:
        view = await client.get_dataset(dataset)
        download = asyncio.create_task(view.save_release(tmp_path / "release.csv"))
        await wait_for_event(has_chunk)
        assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
        await cancel_task(download)
        may_continue.set()
        await join_operation_threads()
    assert list(tmp_path.iterdir()) == []
