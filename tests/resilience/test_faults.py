"""Kills, crashes, full disks and limits: nothing acknowledged is lost."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import psutil
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import mefa
from mefa.v1.authentication_pb2 import AuthenticateRequest
from mefa_server.formats import store as schema
from tests.support import raw
from tests.support.data import make_customers, train_model
from tests.support.servers import CLUSTER, Server, is_alive, wait_until

pytestmark = pytest.mark.slow

SLOW_OPTIONS = {"families": ["dnn", "forest"]}

NO_TRAINING_LIBRARIES_PRELUDE = """
import sys
class Missing:
    def find_spec(self, name, *rest):
        if name in ("torch", "sklearn", "xgboost", "opacus", "onnx"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Missing())
"""


@pytest.fixture(scope="module")
def restartable(tmp_path_factory):
    """A server, a client and a dataset. A test that kills the server must restart it."""
    with (
        Server(tmp_path_factory.mktemp("faults") / "store") as server,
        server.create_client() as client,
    ):
        yield server, client, client.seal(make_customers(3_000, 50), label="plan")


@pytest.fixture(scope="module")
def restartable_fingerprint(restartable):
    """Shared, because the first job after each restart imports the training libraries again."""
    _, client, dataset = restartable
    return client.fingerprint(dataset, families=["tree"])


def wait_for_progress(client, job):
    return wait_until(lambda: (message := client.get_job(job).message).done >= 3 and message, 60)


def test_a_killed_server_leaves_no_child_and_resumes_from_its_checkpoints(restartable):
    server, client, dataset = restartable
    job = client.fingerprint(dataset, wait=False, **SLOW_OPTIONS)
    wait_for_progress(client, job)
    children = server.list_descendants()
    server.kill()
    wait_until(lambda: not any(map(is_alive, children)), 5)
    # A fit that was repeated would overwrite this.
    files = server.open_store().files
    first = next(name for name in files.list_names(job.id) if name.startswith("v4-0-"))
    files.put(job.id, first, marked_checkpoint := files.get(job.id, first) + b"marker")
    server.start()
    wait_until(
        lambda: (
            client.get_job(job).stage == "posing as suspects" or len(files.list_names(job.id)) >= 16
        ),
        90,
    )
    assert files.get(job.id, first) == marked_checkpoint
    assert (
        client.audit(job.result(), train_model(dataset.release())).verdict is mefa.Verdict.TRAINED
    )
    wait_until(lambda: not files.list_names(job.id))


def test_a_job_is_retried_after_its_worker_is_killed(restartable):
    server, client, dataset = restartable
    job = client.fingerprint(dataset, wait=False, **SLOW_OPTIONS)
    wait_for_progress(client, job)
    server.list_descendants(2)[-1].kill()
    assert job.result().queries > 0


def test_a_job_that_keeps_crashing_fails_without_affecting_others(restartable):
    server, client, dataset = restartable
    crashing_job, other_job = (
        client.fingerprint(dataset, wait=False, families=f)
        for f in (SLOW_OPTIONS["families"], ["tree"])
    )

    def kill_until_it_fails():
        processes = server.list_descendants(2)
        if client.get_job(crashing_job).state == "failed":
            return True
        for process in processes[:1]:
            with suppress(psutil.NoSuchProcess):  # the last kill took effect meanwhile
                process.kill()
        return False

    wait_until(kill_until_it_fails)
    with pytest.raises(mefa.LimitError, match="memory"):
        crashing_job.result()
    assert other_job.result().queries > 0


def test_cancelling_stops_the_job_processes_and_removes_their_files(restartable):
    server, client, dataset = restartable
    job = client.fingerprint(dataset, wait=False, **SLOW_OPTIONS)
    wait_for_progress(client, job)
    job.cancel()
    wait_until(lambda: not server.list_descendants(2), 2)
    with pytest.raises(mefa.CancelledError):
        job.result()
    wait_until(lambda: not server.open_store().files.list_names(job.id))


def test_deleting_a_dataset_removes_the_files_of_its_queued_jobs(tmp_path):
    # This server runs no jobs, so the job stays queued.
    with (
        Server(tmp_path / "store", "--authentication-only") as server,
        server.create_client() as client,
    ):
        dataset = client.seal(make_customers(200, 51), label="plan")
        job = client.evaluate_privacy(
            dataset,
            epsilons=[],
            attacks=["loss"],
            wait=False,
            train=lambda x, y, _: train_model(x.assign(plan=y)),
        )
        server.run_admin_command("backup", server.store.with_name("queued"))
        assert (server.store.with_name("queued") / "files" / job.resource_id).exists()
        client.delete(dataset)
        assert not server.open_store().files.list_names(job.resource_id)


def test_an_audit_survives_a_restart_without_repeating_queries(
    restartable, restartable_fingerprint, innocent
):
    server, client, _ = restartable
    fingerprint, batch_sizes = restartable_fingerprint, []

    def suspect(rows):
        batch_sizes.append(len(rows))
        if len(batch_sizes) == 4:
            server.kill()
            threading.Timer(0.3, server.start).start()
        return innocent.predict_proba(rows)

    result = client.audit(fingerprint, suspect, alpha=1e-7)
    assert sum(batch_sizes) == result.message.answered
    assert result.message.result == client.audit(fingerprint, innocent, alpha=1e-7).message.result


def test_shutdown_lets_an_open_audit_finish(restartable, restartable_fingerprint, innocent):
    server, client, _ = restartable
    fingerprint = restartable_fingerprint

    def suspect(rows):
        server.process.send_signal(signal.SIGTERM)
        return innocent.predict_proba(rows)

    assert client.audit(fingerprint, suspect, alpha=1e-7).verdict is mefa.Verdict.NO_EVIDENCE
    assert server.process.wait(15) == 0
    server.process.stdout.close()
    server.start()


def test_a_replica_with_no_training_library_serves_audits(server, fingerprint, guilty):
    replica = Server(
        server.store,
        "--authentication-only",
        backends=server.backends,
        prelude=NO_TRAINING_LIBRARIES_PRELUDE,
    )
    with replica, replica.create_client() as client:
        assert client.audit(fingerprint, guilty).verdict is mefa.Verdict.TRAINED


@pytest.mark.skipif(CLUSTER, reason="limits the size of local files")
def test_a_full_disk_gives_an_error_and_no_half_written_dataset(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"
    with Server(tmp_path / "store", prelude=limit) as server, server.create_client() as client:
        with pytest.raises(mefa.LimitError, match="disk is full"):
            client.seal(make_customers(12_000, 0).round(1), label="plan")
        assert client.list_datasets() == list((server.store / "files").iterdir()) == []
        assert client.seal(make_customers(200, 0), label="plan").members == 180


def test_queued_jobs_open_streams_and_idle_time_are_limited(server, fingerprint):
    prelude = (
        "import mefa_server.limits as l; l.MAX_QUEUED_JOBS = 0; "
        "l.MAX_OPEN_STREAMS = l.IDLE_TIMEOUT_SECONDS = 1"
    )
    replica = Server(
        server.store, "--authentication-only", backends=server.backends, prelude=prelude
    )
    with replica, replica.create_client() as client:
        with pytest.raises(mefa.LimitError, match="jobs are queued"):
            client.fingerprint(fingerprint.dataset_id)
        audit, finished = raw.open_audit(client, fingerprint), threading.Event()

        def send_then_idle():
            yield AuthenticateRequest(audit_id=audit.id)
            finished.wait(30)

        stream = raw.call_rpc(client, "Authenticate", send_then_idle())
        next(stream)
        with pytest.raises(grpc.RpcError, match="open streams"):
            raw.send_predictions(client, audit, raw.build_predictions([0], np.eye(3)[0]))
        with pytest.raises(grpc.RpcError, match="idle"):
            next(stream)
        finished.set()


def test_the_migrations_make_the_schema_that_the_code_uses(server):
    with server.open_store().database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert (
            connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == schema.REVISION
        )


def test_a_watched_job_outlasts_restarts_that_together_exceed_the_reconnect_timeout(tmp_path):
    with (
        Server(tmp_path / "store", "--authentication-only") as server,
        server.create_client(reconnect_timeout=16) as client,
        ThreadPoolExecutor(1) as threads,
    ):
        job = client.fingerprint(client.seal(make_customers(300, 0), label="plan"), wait=False)
        waiting = threads.submit(job.result)
        try:
            # The client reconnects within 6 seconds, so it is served between the restarts.
            for pause in (0.5, 8, 8):
                time.sleep(pause)
                server.kill()
                server.start()
        finally:
            client.delete(job)
        assert isinstance(waiting.exception(30), mefa.CancelledError)
