"""The client survives interrupts, forks and a server that is overloaded or silent."""

import os
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import grpc
import pandas as pd
import pytest

import mefa
from mefa.v1 import fingerprints_pb2_grpc
from tests.support.data import make_customers
from tests.support.servers import Server, find_free_port, wait_until

pytestmark = pytest.mark.slow


def count_open_streams(metrics_address):
    page = urllib.request.urlopen(f"http://{metrics_address}").read().decode()
    return float(re.search(r"^mefa_open_streams (.*)", page, re.MULTILINE)[1])


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.long
def test_interrupts_leave_the_client_usable_and_nothing_behind(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (exports := tmp_path / "exports").mkdir()
    metrics_address, environment = f"127.0.0.1:{find_free_port()}", {"TMPDIR": str(temporary)}
    with Server(tmp_path / "store", "--metrics", metrics_address, backends=environment) as server:
        with subprocess.Popen(
            [sys.executable, "-m", "tests.support.interrupts", server.address, exports, "200"],
            env=os.environ | environment | {"MEFA_TOKEN": server.token},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as script:
            assert script.stdout.readline()
            wait_until(lambda: count_open_streams(metrics_address) == 0)
        assert script.returncode == 0
        wait_until(lambda: not list_files(server.store / ".scratch"))
        with server.create_client() as client:
            client.delete(client.list_datasets()[0])  # rather than verify every audit
    assert list_files(temporary) == []
    assert {path.suffix for path in exports.iterdir()} == {".csv", ".xlsx"}
    assert all(len(pd.read_csv(path)) == 2_000 for path in exports.glob("*.csv"))


def test_a_killed_excel_export_leaves_no_record_behind(tmp_path):
    with Server(tmp_path / "store", "--authentication-only", backends={}) as server:
        scratch = server.store / ".scratch"
        with server.create_client(reconnect_timeout=0) as client, ThreadPoolExecutor() as threads:
            dataset = client.seal(make_customers(30_000, 0))
            export = threads.submit(dataset.export, tmp_path / "a.xlsx", disclose_controls=True)
            wait_until(lambda: any(path.stat().st_size for path in list_files(scratch)))
            sandboxes = server.list_sandboxes()
            server.kill()
            assert isinstance(export.exception(), mefa.UnavailableError)
        wait_until(lambda: not any(sandbox.is_running() for sandbox in sandboxes))
        assert list_files(scratch)
        server.start()
        wait_until(lambda: not list_files(scratch))


FORKING_SCRIPT = """
import os, sys, mefa
with mefa.Client.local(sys.argv[1]) as client:
    if not os.fork():
        sys.exit()
    os.wait()
    print(client.list_datasets())
"""


def test_a_forked_child_leaves_its_parents_server_alone(tmp_path):
    command = [sys.executable, "-c", FORKING_SCRIPT, tmp_path / "store"]
    assert subprocess.check_output(command, text=True, timeout=120) == "[]\n"


@contextmanager
def serve_list_datasets(handler):
    servicer = fingerprints_pb2_grpc.FingerprintServiceServicer()
    servicer.ListDatasets = handler
    server = grpc.server(ThreadPoolExecutor(2))
    fingerprints_pb2_grpc.add_FingerprintServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


def test_retries_back_off_with_jitter():
    attempt_times = []

    def refuse(request, context):
        attempt_times.append(time.monotonic())
        context.abort(grpc.StatusCode.UNAVAILABLE, "overloaded")

    with (
        serve_list_datasets(refuse) as address,
        mefa.Client(address, token="t") as client,
        pytest.raises(mefa.UnavailableError, match="overloaded"),
    ):
        client.list_datasets()
    assert 3 <= len(attempt_times) <= 10  # in three seconds
    assert max(later - earlier for earlier, later in pairwise(attempt_times)) > 0.3


def test_a_call_has_a_deadline():
    deadlines, is_finished = [], threading.Event()

    def hang(request, context):
        deadlines.append(context.time_remaining())
        is_finished.wait()

    with (
        serve_list_datasets(hang) as address,
        mefa.Client(address, token="t", timeout=3) as client,
    ):
        with pytest.raises(mefa.UnavailableError, match="`timeout`, which is 3 seconds"):
            client.list_datasets()
        is_finished.set()
    assert 0 < max(deadlines) < 4
