"""One tenant cannot starve another."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

import mefa
from mefa.v1.authentication_pb2 import AuthenticateRequest
from mefa.v1.jobs_pb2 import WatchJobRequest
from tests.support import raw, resource_exhaustion
from tests.support.api import METHODS, invoke_rpc
from tests.support.data import FAMILIES, make_customers
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow

LOW_LIMITS_PRELUDE = """
from mefa_server import limits
limits.MAX_OPEN_STREAMS, limits.REQUEST_TIMEOUT_SECONDS, limits.JOB_TIME_SLICE_SECONDS = 90, 1, 0
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its worker count is fixed, so that a long job outlasts its time slice on any machine."""
    store = tmp_path_factory.mktemp("sharing") / "store"
    with Server(store, "--workers", "2", prelude=LOW_LIMITS_PRELUDE) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.create_client() as connected:
        yield connected


@pytest.fixture(scope="module")
def fingerprint(client):
    return client.fingerprint(
        client.seal(make_customers(2_000, 0), label="plan"), families=["tree"]
    )


def test_idle_streams_leave_room_for_other_tokens_and_tenants(server, client, fingerprint):
    async def open_streams(tokens):
        async with grpc.aio.insecure_channel(server.address) as channel:
            streams = []
            for token in tokens:
                with server.create_client(token=token) as auditor:
                    audit = raw.open_audit(auditor, fingerprint)
                streams.append(
                    await resource_exhaustion.open_idle_streams(channel, token, audit, 90)
                )
            with server.create_tenant_client() as other:
                assert len(other.seal(make_customers(200, 1)).release()) == 180
            assert len(client.get_dataset(fingerprint.dataset_id).release())
            return [len(each) for each in streams]

    tokens = [server.create_tenant_token("default", "auditor") for _ in range(3)]
    assert asyncio.run(open_streams(tokens)) == [30, 10, 4]


def test_a_stream_continues_after_its_session_is_evicted(client, fingerprint):
    audit = raw.open_audit(client, fingerprint, skip_probes=True)

    def generate_messages():
        yield AuthenticateRequest(
            audit_id=audit.id, predictions=[raw.build_predictions([0], np.eye(3)[0])]
        )
        time.sleep(6.5)
        yield AuthenticateRequest(predictions=[raw.build_predictions([1], np.eye(3)[0])])

    assert [
        each.audit.answered for each in raw.call_rpc(client, "Authenticate", generate_messages())
    ] == [
        1,
        2,
    ]


@pytest.mark.parametrize("name", METHODS)
def test_a_call_that_sends_no_message_ends(server, name):
    path = f"/{METHODS[name].containing_service.full_name}/{name}"
    with grpc.insecure_channel(server.address) as channel:
        with resource_exhaustion.start_silent_call(channel, path) as call:
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        status, _ = invoke_rpc(channel, name, [], server.token)
        assert status == ("OK" if name in ("Authenticate", "RunRound") else "INVALID_ARGUMENT")


@pytest.mark.parametrize(
    "path",
    ["/mefa.v1.JobService/GetJob", "/mefa.v1.JobService/WatchJob", "/grpc.health.v1.Health/Check"],
)
def test_a_call_times_out_waiting_for_its_request(server, path):
    with (
        grpc.insecure_channel(server.address) as channel,
        resource_exhaustion.start_silent_call(channel, path, server.token) as call,
    ):
        assert "sent no request in 1 second" in call.details()


@pytest.mark.long
def test_stalled_downloads_hold_little_memory_and_end_with_their_token(server, client):
    dataset = client.seal(resource_exhaustion.make_large_table(20))
    token = server.create_tenant_token("default")
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    with resource_exhaustion.open_small_window_channel(server.address) as channel:
        calls = [
            resource_exhaustion.start_stalled_download(channel, token, dataset) for _ in range(20)
        ]
        assert process.memory_info().rss - before < 20 * 8 * 2**20
        with server.create_tenant_client() as other:
            assert len(other.seal(make_customers(200, 1)).release()) == 180
        server.run_admin_command("token", "revoke", token.split("_")[1])
        time.sleep(2)
        for call in calls:
            with pytest.raises(grpc.RpcError, match="revoked"):
                list(call)


def test_a_watch_ends_with_its_token(tmp_path):
    with (
        Server(tmp_path / "store", "--authentication-only") as server,
        server.create_client() as client,
    ):
        job = client.fingerprint(client.seal(make_customers(200, 0), label="plan"), wait=False)
        connection = client._connection
        watch = connection.jobs.WatchJob(
            WatchJobRequest(id=job.id), metadata=connection.metadata, timeout=20
        )
        next(watch)
        server.run_admin_command("token", "revoke", server.token.split("_")[1])
        with pytest.raises(grpc.RpcError, match="revoked"):
            next(watch)


@pytest.mark.long
def test_a_long_job_is_preempted_for_another_tenant(server):
    study = {"epsilons": [], "model": "forest", "attacks": ["lira"], "fingerprint": False}
    with server.create_tenant_client() as busy, server.create_tenant_client() as other:
        large, small = (each.seal(make_customers(600, 0), label="plan") for each in (busy, other))
        jobs = [
            busy.evaluate_privacy(large, shadow_models=72, wait=False, **study) for _ in range(20)
        ]
        wait_until(lambda: busy.get_job(jobs[0]).message.done, 60)
        assert other.fingerprint(small, families=["tree"]).queries
        assert "succeeded" not in [each.state for each in busy.list_jobs()]
        for job in jobs[1:]:
            job.cancel()
        assert len(jobs[0].result().to_frame())


def test_the_storage_cap_is_enforced_and_deleting_frees_space(server):
    def get_stored_bytes():
        [row] = [
            each
            for each in server.run_admin_command("tenant", "list").stdout.splitlines()
            if "capped" in each
        ]
        return int(row.split()[1].replace(",", ""))

    with (
        server.create_client(token=server.create_tenant_token("capped")) as owner,
        ThreadPoolExecutor() as threads,
    ):
        first = owner.seal(make_customers(2_000, 0), label="plan")
        used, directories = get_stored_bytes(), set((server.store / "files").glob("*"))
        server.run_admin_command("tenant", "cap", "capped", f"{used + 20_000}")
        attempts = [
            lambda: owner.seal(make_customers(2_000, 1), label="plan"),
            lambda: owner.seal(make_customers(50_000, 1), label="plan"),
            lambda: owner.register(
                make_customers(2_000, 2), controls=make_customers(200, 3), label="plan"
            ),
            lambda: owner.fingerprint(first, families=FAMILIES),
        ]
        for attempt in map(threads.submit, attempts):
            with pytest.raises(mefa.LimitError, match="cap"):
                attempt.result()
        wait_until(lambda: set((server.store / "files").glob("*")) <= directories)
        assert len(owner.list_datasets()) == 1
        assert get_stored_bytes() < used + 20_000
        server.run_admin_command("tenant", "cap", "capped", f"{used - 1}")
        assert len(first.release(recipient="acme"))
        owner.delete(first)
        second = owner.seal(make_customers(1_900, 1), label="plan")
        server.run_admin_command("tenant", "cap", "capped", "none")
        assert owner.fingerprint(second, families=["tree"]).queries
    for arguments, message in ((("nobody", "1GB"), "No token"), (("capped", "lots"), "not a size")):
        assert message in server.run_admin_command("tenant", "cap", *arguments, check=False).stderr
