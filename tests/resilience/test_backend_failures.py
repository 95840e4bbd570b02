"""When the disk, the catalogue, the bucket or the cluster fails, the message says which."""

import errno
import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mefa
from mefa_server.faults import RelayedError, diagnose_error
from mefa_server.jobs import parallel
from mefa_server.jobs.parallel import WorkerConfig, map_unordered
from mefa_server.stats.lineup import draw_lineup
from mefa_server.storage.database import Database
from tests.support.data import make_customers, train_model
from tests.support.relays import Relay
from tests.support.servers import CLUSTER, Server, find_free_port, run_cli, wait_until

pytestmark = pytest.mark.slow
skip_on_cluster = pytest.mark.skipif(CLUSTER, reason="uses none of the cluster's services")


def is_serving(server):
    return run_cli("health", "--server", server.address, check=False).returncode == 0


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", disk]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk):
    with (disk / "filler").open("ab", buffering=0) as file, pytest.raises(OSError) as caught:  # noqa: PT011, PT012
        while True:
            file.write(bytes(4_096))
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.skipif(CLUSTER, reason="fills the embedded store's disk")
@pytest.mark.long
def test_a_full_disk_can_be_served_from_backed_up_and_freed(small_disk, tmp_path):
    (store := tmp_path / "store").symlink_to(small_disk / "store")
    (small_disk / "store").mkdir()
    with Server(store) as server, server.create_client() as client:
        small_dataset, large_dataset = (
            client.seal(make_customers(n, n), label="plan") for n in (300, 20_000)
        )
        fingerprint = client.fingerprint(large_dataset, families=["tree"])
        guilty = train_model(large_dataset.release())
        client.audit(fingerprint, guilty, stop_early=False, max_queries=5_000)
        tokens = [server.create_tenant_token("default") for _ in range(2)]
        for number, token in enumerate(tokens):
            fill_disk(small_disk)
            if number:  # a clean stop removes SQLite's write-ahead log
                server.stop()
                fill_disk(small_disk)
            server.run_admin_command("backup", tmp_path / f"backup-{number}")
            server.run_admin_command("token", "revoke", token.split("_")[1])
        fill_disk(small_disk)
        server.start()
        fill_disk(small_disk)
        with pytest.raises(mefa.AccessError):
            server.create_client(token=tokens[1]).list_datasets()
        with pytest.raises(mefa.LimitError, match="disk is full"):
            client.seal(make_customers(2_000, 1))
        stderr = server.run_admin_command("backup", small_disk / "backup", check=False).stderr
        assert "No space left" in stderr
        assert "Traceback" not in stderr
        assert is_serving(server)
        assert (
            large_dataset.export(tmp_path / "all.csv", disclose_controls=True).stat().st_size
            > 2**20
        )
        client.delete(large_dataset)
        assert client.seal(make_customers(2_000, 1)).members == 1_800
        assert len(client.get_dataset(small_dataset).release()) == small_dataset.members


@skip_on_cluster
@pytest.mark.parametrize(
    "command", [["serve"], ["backup", "copy"], ["token", "revoke", "1234"], ["list", "datasets"]]
)
def test_a_damaged_catalogue_is_reported_without_a_traceback(tmp_path, command):
    (store := tmp_path / "store").mkdir()
    (store / "FORMAT").write_text("mefa store 3")
    (store / "catalogue.db").write_bytes(b"not a database" * 1_000)
    stderr = run_cli(*command, "--store", store, check=False, cwd=tmp_path).stderr
    assert "catalogue is damaged" in stderr
    assert "Traceback" not in stderr


@skip_on_cluster
def test_a_plain_postgresql_url_is_understood_and_a_wrong_one_explained(tmp_path):
    for scheme in ("postgresql", "postgres"):
        assert Database(f"{scheme}://me@host/name").engine.driver == "psycopg"
    unreachable_url = f"postgresql://me:secret@127.0.0.1:{find_free_port()}/name"
    for url, message in (
        (unreachable_url, "cannot reach its catalogue"),
        ("name", "postgresql://"),
    ):
        stderr = run_cli("serve", "--store", tmp_path / "s", "--database", url, check=False).stderr
        assert message in stderr
        assert "secret" not in stderr


@contextmanager
def serve_bucket(error_response):
    """Serve a minimal S3. While `error_response` holds a status and a code, return those."""
    objects = {}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = 200, b""
            if self.command == "PUT" and not error_response:
                objects[self.path] = body
            elif "list-type" in self.path and not error_response:
                reply = b"<ListBucketResult></ListBucketResult>"
            elif self.path in objects and not error_response:
                reply = objects[self.path]
            else:
                status, code = error_response or (404, "NoSuchKey")
                reply = f"<Error><Code>{code}</Code></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = answer  # noqa: N815

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as s3:
        threading.Thread(target=s3.serve_forever, args=(0.01,), daemon=True).start()
        yield {
            "MEFA_FILES": "s3://bucket/store",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.server_port}",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        }
        s3.shutdown()


@pytest.mark.skipif(CLUSTER, reason="has a bucket of its own")
def test_a_bucket_that_refuses_fails_jobs_and_one_that_is_down_delays_them(tmp_path, monkeypatch):
    error_response = []
    monkeypatch.setattr(Server, "final_checks", ())
    with (
        serve_bucket(error_response) as backends,
        Server(tmp_path / "store", backends=backends) as server,
        server.create_client() as client,
    ):
        dataset = client.seal(make_customers(300, 0), label="plan")
        error_response[:] = 403, "AccessDenied"
        wait_until(lambda: not is_serving(server))
        for call in (dataset.release, lambda: client.fingerprint(dataset, families=["tree"])):
            with pytest.raises(mefa.RefusedError, match="AccessDenied"):
                call()
        assert "AccessDenied" in server.log.read_text()
        error_response[:] = 503, "SlowDown"
        job = client.fingerprint(dataset, families=["tree"], wait=False)
        time.sleep(2)
        assert not is_serving(server)
        error_response.clear()
        assert job.result().queries
        assert is_serving(server)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_error_reports_its_location_in_the_worker():
    workers = WorkerConfig(1, os.environ.get("MEFA_TEST_DASK", ""))
    with pytest.raises(RelayedError) as caught:
        list(map_unordered(workers, partial(draw_lineup, ["needle"]), ["needle"], {0: None}))
    diagnosis = diagnose_error(caught.value)
    assert diagnosis.where.startswith("lineup.py")
    assert "needle" not in f"{diagnosis} {caught.value}"


@skip_on_cluster
def test_an_import_error_is_not_reported_as_out_of_memory(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libomp is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with (
        mefa.Client.local(tmp_path / "store") as client,
        pytest.raises(mefa.RefusedError, match="libomp is missing"),
    ):
        client.fingerprint(client.seal(make_customers(200, 0), label="plan"))


def test_an_unreachable_scheduler_is_not_reported_as_out_of_memory(monkeypatch):
    monkeypatch.setattr(parallel, "_SCHEDULER_TIMEOUT_SECONDS", 1)
    with pytest.raises(Exception, match="cannot reach its Dask scheduler"):
        list(map_unordered(WorkerConfig(1, f"tcp://127.0.0.1:{find_free_port()}"), pow, 2, {0: 2}))


def test_a_slow_connection_does_not_time_out(server):
    relay = Relay(*server.address.split(":"), delay=3)
    with mefa.Client(
        f"127.0.0.1:{relay.port}", token=server.create_tenant_token(), reconnect_timeout=1
    ) as client:
        assert client.list_datasets() == []


# On SIGUSR1, the replica logs the number of fingerprints in its cache.
CACHE_REPORTING_PRELUDE = """
import signal, sys
def report_cache_size(*_):
    kept = sys.modules["mefa_server.fingerprints.loading"]._cache
    print('{"kept": %d}' % len(kept), file=sys.stderr, flush=True)
signal.signal(signal.SIGUSR1, report_cache_size)
"""


def test_another_replica_evicts_a_deleted_fingerprint(server, innocent):
    def read_cache_reports():
        replica.process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        return [json.loads(line) for line in replica.log.read_text().splitlines() if "kept" in line]

    replica = Server(
        server.store,
        "--authentication-only",
        backends=server.backends,
        prelude=CACHE_REPORTING_PRELUDE,
    )
    token = server.create_tenant_token()
    with (
        replica,
        server.create_client(token=token) as owner,
        replica.create_client(token=token) as other,
    ):
        dataset = owner.seal(make_customers(300, 0), label="plan")
        other.audit(owner.fingerprint(dataset, families=["tree"]).id, innocent, probes=False)
        assert read_cache_reports()[-1] == {"kept": 1}
        owner.delete(dataset)
        wait_until(lambda: read_cache_reports()[-1] == {"kept": 0}, 5)
