"""Only a starting server migrates a store, after which earlier versions cannot write to it."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

import pandas as pd
import pytest
import sqlalchemy as sa

import mefa
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.datasets.resources import list_dataset_cohorts
from mefa_server.formats.datasets import PENDING_UPLOAD_FILE
from mefa_server.formats.store import FORMAT_3_ATTACHMENT
from mefa_server.legacy import migration
from mefa_server.storage.database import Database
from mefa_server.storage.store import Store, StoreLocation
from tests.support.photo_data import read_files
from tests.support.released.stores import ARCHIVES
from tests.support.released.suspects import build_memorizer
from tests.support.servers import Server, create_backends, run_cli

pytestmark = pytest.mark.slow

FORMAT_TABLES = ["resources", "attachments", "queue", "garbage"]


def extract_store(store_format, directory):
    """Return the released store's directory, and what it is expected to hold."""
    with zipfile.ZipFile(ARCHIVES[store_format]) as archive:
        archive.extractall(directory)
    return directory / "store", json.loads((directory / "expected.json").read_text())


def dump_catalogue(store):
    with closing(sqlite3.connect(store / "catalogue.db")) as connection:
        tables = [row[1] for row in connection.execute("PRAGMA table_list") if row[0] == "main"]
        names = set(tables) - {"garbage", "sqlite_schema"}
        return {name: set(connection.execute(f"SELECT * FROM {name}")) for name in names}


@pytest.mark.parametrize(("store_format", "was_killed"), [(2, False), (3, False), (3, True)])
def test_read_only_commands_leave_a_released_store_byte_identical(
    store_format, was_killed, tmp_path
):
    store, _ = extract_store(store_format, tmp_path)
    if was_killed:  # its last transaction is still in SQLite's log
        with closing(sqlite3.connect(store / "catalogue.db", autocommit=True)) as connection:
            connection.execute("INSERT INTO tenants (name, storage_cap) VALUES ('default2', 7)")
            store = shutil.copytree(store, tmp_path / "killed")
    expected_files = read_files(store)
    run_cli("backup", "--store", store, backup := tmp_path / "backup")
    assert "owner" in run_cli("token", "list", "--store", store).stdout
    assert "default" in run_cli("tenant", "list", "--store", store).stdout
    assert read_files(store) == expected_files
    assert (backup / "FORMAT").read_bytes() == expected_files["FORMAT"]
    assert dump_catalogue(backup) == dump_catalogue(store)


@pytest.mark.parametrize("store_format", [2, 3])
def test_a_released_store_keeps_its_format_until_a_server_starts(store_format, tmp_path):
    original, _ = extract_store(store_format, tmp_path)
    store, backends = tmp_path / "restored", create_backends()
    run_cli("restore", original, "--store", store, env=backends)
    token = run_cli("token", "create", "--role", "owner", "--store", store, env=backends).stdout
    run_cli("backup", "--store", store, backup := tmp_path / "backup", env=backends)
    assert (backup / "FORMAT").read_text() == f"mefa store {store_format}\n"
    assert dump_catalogue(backup)["resources"] == dump_catalogue(original)["resources"]
    old_replica = Database(backends.get("MEFA_DATABASE", f"sqlite:///{store}/catalogue.db"))
    with old_replica.write() as connection:
        connection.execute(sa.text("UPDATE resources SET version = version"))
    with Server(store, "--authentication-only", backends=backends) as server:
        for table in FORMAT_TABLES:
            with pytest.raises(sa.exc.DBAPIError, match=table), old_replica.write() as connection:
                connection.execute(sa.text(f"DELETE FROM {table}"))
        with mefa.Client(server.address, token=token) as client:
            assert client.list_datasets()
        server.final_checks = ()  # the tests of the released stores verify their audits
    old_replica.engine.dispose()


def test_datasets_that_an_old_replica_sealed_after_a_migration_are_repaired(tmp_path):
    store, expected = extract_store(2, tmp_path)
    with closing(Store(StoreLocation(store))) as opened:
        opened.database.migrate("3")
        with opened.database.write() as connection:  # the migration never saw these datasets
            connection.execute(sa.text("DELETE FROM attachments WHERE name = 'format 2'"))
    (store / "FORMAT").write_text("mefa store 3\n")
    dataset_id = expected["datasets"]["sealed"]["id"]
    (store / "files" / dataset_id / PENDING_UPLOAD_FILE).write_bytes(b"left by a registration")
    with mefa.Client.local(store) as client:
        assert all(dataset.version for dataset in client.list_datasets())
        release = pd.read_parquet(tmp_path / "release sealed.parquet")
        pd.testing.assert_frame_equal(client.get_dataset(dataset_id).release(), release)
        fingerprint_id = expected["fingerprints"]["sealed"]["id"]
        assert client.audit(fingerprint_id, build_memorizer(release)).p_value <= 0.001
    assert not list(store.rglob(PENDING_UPLOAD_FILE))


def test_an_old_replicas_audit_of_members_alone_caps_later_verdicts(tmp_path):
    store_path, expected = extract_store(2, tmp_path)
    dataset_id = expected["datasets"]["array"]["id"]
    with closing(Store(StoreLocation(store_path))) as store:
        migration.migrate_store(store)
        with store.write("default") as catalogue:
            assert not list_dataset_cohorts(catalogue, dataset_id)[0].has_exposed_roles
            dataset = catalogue.get(Dataset, dataset_id)
            dataset.shown_members.append("a suspect")
            catalogue.update(dataset)
            catalogue.add_attachment(dataset_id, FORMAT_3_ATTACHMENT, b"")
        migration.migrate_store(store)
        with store.read("default") as catalogue:
            assert list_dataset_cohorts(catalogue, dataset_id)[0].has_exposed_roles
