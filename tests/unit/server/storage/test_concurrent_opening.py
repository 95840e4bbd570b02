"""Opening a new store from several connections at once."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mefa_server.storage.credentials import get_public_key
from mefa_server.storage.database import Database
from mefa_server.storage.store import Store, StoreLocation
from tests.support.servers import create_backends

pytestmark = pytest.mark.slow


def test_a_new_catalogue_opens_while_another_connection_holds_the_write_lock(tmp_path):
    other = sqlite3.connect(tmp_path / "new.db", isolation_level=None, check_same_thread=False)
    other.execute("BEGIN IMMEDIATE")
    threading.Timer(0.3, other.close).start()
    with Database(f"sqlite:///{tmp_path}/new.db").read() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_replicas_that_start_concurrently_create_one_signing_key(tmp_path):
    backends = create_backends()
    location = StoreLocation(tmp_path / "store", backends.get("MEFA_DATABASE", ""))
    location.directory.mkdir()
    (location.directory / "FORMAT").write_text("mefa store 4\n")

    def open_and_read(_):
        with closing(Store(location)) as store, store.database.read() as connection:
            return get_public_key(connection)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(open_and_read, range(4)))) == 1
