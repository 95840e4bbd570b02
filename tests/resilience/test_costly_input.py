"""Small requests cannot consume much of the server's memory or time."""

import os
import signal
import time

import grpc
import numpy as np
import pytest
import sqlalchemy as sa

import mefa
from mefa.v1.fingerprints_pb2 import SealDatasetRequest
from mefa.v1.fingerprints_pb2_grpc import FingerprintServiceStub
from mefa_server.formats.store import attachments
from tests.support import raw, resource_exhaustion
from tests.support.data import make_customers
from tests.support.servers import Server, is_alive, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]
MIB = 2**20
# Makes the CSV reader crash on crash.csv and hang on hang.csv.
FAULTY_READERS = """
from mefa_server.app.settings import configure_process
configure_process()
import os
from mefa_server import limits
from mefa_server.data.readers.registry import READERS
limits.READING_SECONDS, limits.READING_SECONDS_PER_BYTE, original = 4, 0, READERS["delimited"]
def read(data, options):
    if options.file_name == "crash.csv":
        os.kill(os.getpid(), 9)
    while options.file_name == "hang.csv":
        pass
    return original(data, options)
READERS["delimited"] = read
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("costly") / "store"
    with Server(store, "--file-memory", "1GB", prelude=FAULTY_READERS) as running:
        yield running
        assert running.get_peak_memory() < 700 * MIB


@pytest.fixture(scope="module")
def client(server):
    with server.create_client() as connected:
        yield connected


@pytest.mark.parametrize(
    ("name", "build_file"),
    [
        ("a.parquet", resource_exhaustion.build_parquet_bomb),
        ("a.xlsx", resource_exhaustion.build_workbook_bomb),
    ],
)
@pytest.mark.parametrize("call", ["seal", "register", "evaluate_model"])
def test_a_decompression_bomb_is_refused_within_the_memory_limit(
    server, client, tmp_path, name, build_file, call
):
    (path := tmp_path / name).write_bytes(build_file())
    assert path.stat().st_size < 100_000
    arguments = (len, path, path) if call == "evaluate_model" else (path,)
    with (
        resource_exhaustion.watch_memory(server) as peak,
        pytest.raises(mefa.LimitError, match="memory"),
    ):
        getattr(client, call)(*arguments, label="plan")
    assert 0 < peak[0] < 1_300 * MIB


@pytest.mark.parametrize(("name", "message"), [("crash.csv", "crashes"), ("hang.csv", "4 seconds")])
def test_a_reader_that_crashes_or_hangs_fails_alone(client, tmp_path, name, message):
    for each in (name, "sound.csv"):
        make_customers(200, 0).to_csv(tmp_path / each, index=False)
    with pytest.raises(mefa.MefaError, match=message):
        client.seal(tmp_path / name)
    assert client.seal(tmp_path / "sound.csv").members == 180


@pytest.mark.long
def test_repeats_count_towards_a_message_and_are_stored_once(server, client):
    frame = make_customers(4_000, 3).assign(plan=np.arange(4_000) % 400)
    fingerprint = client.fingerprint(client.seal(frame, label="plan"), families=["tree"])
    audit = raw.open_audit(client, fingerprint)

    def send(**sizes):
        message = resource_exhaustion.build_repeated_predictions(audit, "7", **sizes)
        return next(raw.call_rpc(client, "Authenticate", iter([message]))).audit

    for sizes in ({"batches": 6, "batch_size": 40_000}, {"batches": 30_000, "batch_size": 0}):
        with pytest.raises(grpc.RpcError, match="A message holds at most"):
            send(**sizes)
    refused = resource_exhaustion.build_repeated_predictions(
        audit, "7", batches=6, batch_size=40_000
    )
    for _ in range(100):  # each takes 8 MB once parsed, which must not accumulate
        with pytest.raises(grpc.RpcError):
            next(raw.call_rpc(client, "Authenticate", iter([refused])))
    assert send(batches=2, batch_size=25_000).answered == 5
    with server.open_store().database.read() as connection:
        stored = sa.select(sa.func.length(attachments.c.body)).filter_by(resource_id=audit.id)
        assert connection.scalars(stored).all() == [5 * 4 * (1 + 400)]


def test_the_sandbox_of_a_cancelled_call_stops(server):
    header = {"source": {"format": "FILE_FORMAT_DELIMITED", "file_name": "hang.csv"}, "size": 1}
    requests = [SealDatasetRequest(header=header), SealDatasetRequest(chunk=b"a")]
    with grpc.insecure_channel(server.address) as channel:
        stub = FingerprintServiceStub(channel)
        call = stub.SealDataset.future(
            iter(requests), metadata=resource_exhaustion.build_metadata(server.token)
        )
        time.sleep(0.5)
        busy = wait_until(
            lambda: [each for each in server.list_sandboxes() if each.status() == "running"]
        )[0]
        call.cancel()
        wait_until(lambda: not is_alive(busy), 2.5)


def test_killed_sandboxes_and_their_fork_server_are_replaced(server, client):
    assert client.seal(make_customers(200, 1)).members == 180
    os.killpg(os.getpgid(server.list_sandboxes()[0].pid), signal.SIGKILL)
    assert client.seal(make_customers(200, 2)).members == 180


def test_a_file_over_the_memory_limit_gets_an_error_that_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("MEFA_FILE_MEMORY", "10MB")
    with (
        mefa.Client.local(tmp_path / "store") as client,
        pytest.raises(mefa.LimitError, match=r"10,000,000 bytes.*MEFA_FILE_MEMORY"),
    ):
        client.seal(make_customers(20_000, 0))
