"""Files are removed when they should be, and only then."""

import time
import tracemalloc
from contextlib import closing

import pytest

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.errors import BusyError
from mefa_server.formats.datasets import PENDING_UPLOAD_FILE
from mefa_server.storage import cleanup
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation
from tests.support.data import make_customers
from tests.support.servers import create_backends, wait_until


@pytest.fixture
def store(tmp_path):
    backends = create_backends()
    urls = (backends.get(name, "") for name in ("MEFA_DATABASE", "MEFA_FILES"))
    with closing(Store(StoreLocation(tmp_path / "store", *urls))) as opened:
        yield opened


def add_dataset(store, dataset_id):
    with store.write("tenant") as catalogue:
        catalogue.add(Dataset(id=dataset_id))


def test_staged_files_outlast_the_lease_while_they_are_written(store, monkeypatch):
    monkeypatch.setattr(cleanup, "STAGING_LEASE_SECONDS", 2)
    with store.stage_directories(dataset_id := generate_id(Dataset)):
        store.files.put(dataset_id, "table", b"records")
        time.sleep(2.5)
        store.sweep()
        add_dataset(store, dataset_id)
    assert store.files.list_names(dataset_id) == ["table"]


def test_files_whose_lease_has_expired_cannot_be_claimed(store, monkeypatch):
    with store.stage_directories(dataset_id := generate_id(Dataset)):
        after_suspension = time.time() + cleanup.STAGING_LEASE_SECONDS
        monkeypatch.setattr(cleanup, "time", type("Clock", (), {"time": lambda: after_suspension}))
        with pytest.raises(BusyError, match="paused"):
            add_dataset(store, dataset_id)


def test_a_large_file_is_not_buffered_in_memory(store):
    tracemalloc.start()
    try:
        with store.files.open_for_writing("directory", "large") as file:
            file.writelines(bytes(2**20) for _ in range(64))
        with store.files.open_for_reading("directory", "large") as file:
            assert sum(map(len, iter(lambda: file.read(2**20), b""))) == 64 * 2**20
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()


def test_a_registration_leaves_no_pending_upload(server, owner):
    table = make_customers(400, 0)
    dataset = owner.register(table[:300], label="plan", controls=table[300:], random_split=True)
    with closing(server.open_store()) as store:
        wait_until(lambda: PENDING_UPLOAD_FILE not in store.files.list_names(dataset.id))
    assert len(dataset.release()) == 300
