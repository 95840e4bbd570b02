"""A backup is either complete and consistent, or absent."""

import hashlib
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing, contextmanager
from os import environ

import pytest

import mefa
from mefa_server.app import backups
from mefa_server.errors import PreconditionError
from tests.support.data import make_customers
from tests.support.photo_data import read_files
from tests.support.released.stores import FORMAT_2_ARCHIVE
from tests.support.servers import (
    CLUSTER,
    Server,
    create_backends,
    read_store_bytes,
    run_cli,
    wait_until,
)

pytestmark = pytest.mark.slow

# Waits for a line of input once the catalogue is copied, and before any file is.
PAUSED_BACKUP_SCRIPT = """
import select, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
from mefa_server.app import backups
from mefa.cli import main
copy_files = backups._copy_files
def pause_and_copy(*arguments):
    print(flush=True)
    while not select.select([0], [], [], 0.1)[0]:
        pass
    copy_files(*arguments)
backups._copy_files = pause_and_copy
main()
"""


@pytest.fixture(scope="module")
def live_store(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("backups") / "store") as server,
        server.create_client() as client,
    ):
        dataset = client.seal(make_customers(600, 0), label="plan")
        yield server, client, dataset, client.fingerprint(dataset, families=["tree"])


@pytest.fixture(scope="module")
def backup(live_store, tmp_path_factory):
    live_store[0].run_admin_command(
        "backup", directory := tmp_path_factory.mktemp("kept") / "backup"
    )
    return directory


@contextmanager
def start_paused_backup(server, directory):
    command = [
        sys.executable,
        "-c",
        PAUSED_BACKUP_SCRIPT,
        "backup",
        "--store",
        server.store,
        directory,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environ | server.backends, **pipes) as process:
        assert process.stdout.readline()
        yield process


def test_a_backup_of_a_live_store_restores_completely(live_store, innocent, tmp_path):
    server, client, dataset, fingerprint = live_store
    audit = client.audit(fingerprint, innocent, max_queries=100, alpha=1e-7)
    server.run_admin_command("backup", tmp_path / "backup")
    backends = create_backends()
    run_cli("restore", tmp_path / "backup", "--store", tmp_path / "store", env=backends)
    assert (
        "already holds data"
        in server.run_admin_command("restore", tmp_path / "backup", check=False).stderr
    )
    with (
        Server(tmp_path / "store", backends=backends) as copy,
        mefa.Client(copy.address, token=server.token) as restored,
    ):
        assert restored.get_dataset(dataset).release().equals(dataset.release())
        results = [
            each.audit(fingerprint, innocent, resume=audit, max_queries=400)
            for each in (client, restored)
        ]
        for result in results:
            result.message.ClearField("suspect_key")  # A callable's key is random.
        assert results[0].message == results[1].message
        restored.delete(dataset)
        assert not restored.list_audits()


def test_deleting_and_redrawing_during_a_backup_neither_block_nor_corrupt_it(live_store, tmp_path):
    server, client, *_ = live_store
    deleted, redrawn = (client.seal(make_customers(300, seed), label="plan") for seed in (1, 2))
    release, files = deleted.release(), server.open_store().files
    with start_paused_backup(server, tmp_path / "backup") as process:
        started = time.monotonic()
        client.delete(deleted)
        assert client.seal(make_customers(300, 2), label="plan", withhold=100).controls == 100
        assert time.monotonic() - started < 15
        process.communicate(b"\n")
    assert process.returncode == 0
    wait_until(lambda: not files.list_names(deleted.id), 5)
    run_cli("restore", tmp_path / "backup", "--store", tmp_path / "store")
    with mefa.Client.local(tmp_path / "store") as restored:
        assert restored.get_dataset(deleted).release().equals(release)
        assert len(restored.get_dataset(redrawn).release()) == redrawn.members


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_backup_that_is_stopped_leaves_nothing(live_store, tmp_path, signal_number):
    with start_paused_backup(live_store[0], tmp_path / "backup") as process:
        assert list(tmp_path.iterdir())
        process.send_signal(signal_number)
        assert process.wait(60) != 0
    wait_until(lambda: not list(tmp_path.iterdir()), 15 * (signal_number == signal.SIGKILL))


def test_the_next_backup_removes_a_partial_backup(live_store, backup, tmp_path):
    shutil.copytree(backup, tmp_path / ".partial-backup-left")
    live_store[0].run_admin_command("backup", tmp_path / "next")
    assert [each.name for each in tmp_path.iterdir()] == ["next"]


def test_every_file_is_listed_and_any_loss_or_change_is_found(backup, tmp_path):
    files = read_files(backup)
    listed = dict(line.split()[::-1] for line in files.pop("SHA256SUMS").decode().splitlines())
    assert listed == {name: hashlib.sha256(each).hexdigest() for name, each in files.items()}
    copy = shutil.copytree(backup, tmp_path / "copy")
    for name, contents in files.items():
        (copy / name).write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
        with pytest.raises(PreconditionError, match=f"changed.*{name[-12:]}"):
            backups.verify_backup(copy)
        (copy / name).unlink()
        with pytest.raises(PreconditionError, match=r"lacks|not a MeFA store"):
            backups.verify_backup(copy)
        (copy / name).write_bytes(contents)
    assert backups.verify_backup(copy)


@pytest.mark.parametrize("version", ["0.1.0", "today"])
@pytest.mark.parametrize(
    "missing", ["catalogue.db", "half", "files/dataset*", "files/fingerprint*", ""]
)
def test_a_copy_without_checksums_is_validated_and_not_modified(backup, tmp_path, version, missing):
    if CLUSTER and version != "today":
        pytest.skip("uses none of the cluster's services")
    if version == "today":
        shutil.copytree(backup, tmp_path / "store", ignore=lambda *_: ["SHA256SUMS"])
    else:
        zipfile.ZipFile(FORMAT_2_ARCHIVE).extractall(tmp_path)
    copy, catalogue = tmp_path / "store", tmp_path / "store" / "catalogue.db"
    if missing == "half":
        catalogue.write_bytes(catalogue.read_bytes()[: catalogue.stat().st_size // 2])
    elif missing:
        path = next(copy.glob(missing))
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = read_files(copy)
    process = run_cli("restore", copy, "--store", tmp_path / "new", check=False)
    assert ("Nothing was restored" if missing else "contents are unchecked") in process.stderr
    assert (process.returncode, (tmp_path / "new").exists()) == (
        (1, False) if missing else (0, True)
    )
    assert read_files(copy) == before


def test_a_store_with_missing_files_or_catalogue_is_refused(backup, tmp_path):
    store = shutil.copytree(backup, tmp_path / "store")
    shutil.rmtree(next(store.glob("files/cohort*")))
    assert "roles.npz" in run_cli("backup", "--store", store, tmp_path / "new", check=False).stderr
    assert not (tmp_path / "new").exists()
    (store / "catalogue.db").unlink()
    with pytest.raises(mefa.RefusedError, match="files but no catalogue"):
        mefa.Client.local(store)


@pytest.mark.skipif(CLUSTER, reason="reads the embedded store's files")
def test_an_open_reader_delays_only_the_truncation_of_the_write_ahead_log(live_store):
    server, client, *_ = live_store
    dataset = client.seal(make_customers(200, 3), name="needle")
    with closing(sqlite3.connect(server.store / "catalogue.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM resources_v4").fetchall()
        started = time.monotonic()
        client.delete(dataset)
        client.seal(make_customers(200, 4))
        assert time.monotonic() - started < 15
    wait_until(lambda: b"needle" not in read_store_bytes(server.store), 5)


def test_a_failed_restore_removes_only_the_files_that_it_wrote(backup, tmp_path, monkeypatch):
    """This happens if the destination bucket is shared with a live store."""
    location = backups.StoreLocation(tmp_path / "store")
    backups.Store(location).close()
    live = next(backup.glob("files/dataset*"))
    shutil.copytree(live, location.directory / "files" / live.name)
    monkeypatch.setattr(backups, "copy_catalogue", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        backups.restore_backup(backup, location)
    assert [each.name for each in location.directory.glob("files/*")] == [live.name]
