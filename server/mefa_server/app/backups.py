"""Creates, verifies and restores backups. A backup is a store directory with a checksum file."""

import fcntl
import hashlib
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from mefa._common.conventions import is_store
from mefa_server.app import admin
from mefa_server.errors import PreconditionError
from mefa_server.formats.store import REVISION
from mefa_server.storage.cleanup import (
    StagingLease,
    block_file_removal,
    lock_path,
    remove_abandoned_directories,
)
from mefa_server.storage.database import (
    copy_catalogue,
    get_revision,
    open_at_revision,
    reflect_tables,
)
from mefa_server.storage.files import FileStore, LocalFileStore, sync_directory, write_durably
from mefa_server.storage.store import (
    CATALOGUE_FILE,
    FILES_DIRECTORY,
    FORMAT_FILE,
    Store,
    StoreLocation,
    read_store_format,
)
from mefa_server.storage.tenants import BlobReference, list_blob_references

_PARTIAL_DIRECTORY_PREFIX = ".partial-backup-"
_REMOVE_ON_EOF_SCRIPT = 'read -r _; rm -rf -- "$0"'

CHECKSUM_FILE = "SHA256SUMS"  # in the format of `sha256sum`


def create_backup(source: StoreLocation, destination: Path) -> None:
    """Copy a consistent snapshot of the store at `source`, without changing its format.

    Args:
        source: The location of the store.
        destination: The directory to create. Its parent must exist.

    Raises:
        PreconditionError: `destination` exists or has no parent directory, or the store lacks a
            file that its catalogue references.
    """
    if destination.exists():
        raise PreconditionError(f"{destination} exists already. Pass the path of a new directory.")
    if not destination.parent.is_dir():
        raise PreconditionError(
            f"The parent directory of {destination} does not exist. Pass the path of a new "
            "directory within an existing one."
        )
    with (
        admin.open_existing_store(source, needs_files=True, read_only=True) as store,
        _create_directory_atomically(destination) as directory,
    ):
        with (
            block_file_removal(store.database),
            closing(Store(StoreLocation(directory), initial_revision=store.revision)) as copy,
        ):
            with (
                store.database.read_snapshot() as source_connection,
                copy.database.write() as target_connection,
            ):
                copy_catalogue(source_connection, target_connection)
                references = _list_blob_references(target_connection)
            _copy_files(store.files, copy.files, references)
        if missing := _find_missing_files(copy.files, references):
            raise PreconditionError(
                f"The store lacks {_summarize_paths(missing)}, so no backup was made. "
                "Pass its --files, restore the files from an earlier backup, or delete the "
                "resources that they belong to."
            )
        _write_checksums(directory)
    # The referenced files were all found, which shows that the file store is this catalogue's.
    if references and store.revision == REVISION:
        with suppress(Exception), admin.open_existing_store(source, needs_files=True) as writable:
            writable.sweep()  # Remove files deleted during the backup, as a server would.


def verify_backup(backup: Path) -> bool:
    """Verify the integrity of the backup in the directory `backup`.

    Returns:
        Whether the backup has a checksum file.

    Raises:
        PreconditionError: The backup is not a store, or is incomplete or corrupt.
    """
    if not is_store(backup):
        raise PreconditionError(f"{backup} is not a MeFA store.")
    if has_checksums := (backup / CHECKSUM_FILE).exists():
        _verify_checksums(backup)
    read_store_format(backup)
    with _open_catalogue_copy(backup) as connection:
        if missing := _find_missing_files(
            LocalFileStore(backup / FILES_DIRECTORY), _list_blob_references(connection)
        ):
            raise _create_integrity_error(f"lacks {_summarize_paths(missing)}")
    return has_checksums


def restore_backup(backup: Path, destination: StoreLocation) -> None:
    """Restore a backup that has passed `verify_backup` to the empty store at `destination`.

    The backup is only read. A new store gets the backup's format, and an existing store keeps its
    own.

    Raises:
        PreconditionError: The destination contains data, or its format is older than the backup's.
    """
    with _open_catalogue_copy(backup) as original:
        revision, references = get_revision(original), _list_blob_references(original)
        assert revision
        with closing(Store(destination, initial_revision=revision)) as store:
            if int(store.revision) < int(revision):
                raise PreconditionError(
                    "The destination has an earlier format than the backup. Restore to a new store."
                )
            with (
                block_file_removal(store.database),
                open_at_revision(original, store.revision) as source_connection,
            ):
                _fill_store(
                    store, source_connection, LocalFileStore(backup / FILES_DIRECTORY), references
                )


def _fill_store(
    store: Store,
    source_connection: sa.Connection,
    files: FileStore,
    references: list[BlobReference],
) -> None:
    """Copy `files` and then the catalogue in `source_connection` to the empty `store`."""
    with store.database.read() as connection:
        tables = reflect_tables(connection)
        _require_empty(connection, tables["resources"])
        garbage = tables["garbage"]
        abandoned = set(connection.scalars(sa.select(garbage.c.folder)))
    # Only these directories are removed on failure. The others may belong to a live store that
    # shares the bucket.
    new_directories = [
        name
        for name in {reference.directory for reference in references}
        if name in abandoned or not store.files.list_names(name)
    ]
    with StagingLease(store.database, store.files, new_directories, garbage).hold():
        _copy_files(files, store.files, references)
        with store.database.write() as target_connection:
            _require_empty(target_connection, tables["resources"])
            copy_catalogue(source_connection, target_connection)
            for directory in new_directories:
                target_connection.execute(garbage.delete().filter_by(folder=directory))


def remove_checksum_file(directory: Path) -> None:
    """Remove any checksum file, because a served backup becomes an ordinary store."""
    with suppress(OSError):
        (directory / CHECKSUM_FILE).unlink()


@contextmanager
def _create_directory_atomically(destination: Path) -> Iterator[Path]:
    """Yield a hidden directory, and rename it to `destination` if the block succeeds.

    No partial result remains, even if the process is killed.
    """
    # A power failure, for example, leaves an abandoned directory.
    remove_abandoned_directories(destination.parent, f"{_PARTIAL_DIRECTORY_PREFIX}*")
    partial_directory = Path(
        tempfile.mkdtemp(dir=destination.parent, prefix=_PARTIAL_DIRECTORY_PREFIX)
    )
    # The script's standard input closes when the block exits or this process dies, even by SIGKILL.
    cleanup_command = ["sh", "-c", _REMOVE_ON_EOF_SCRIPT, str(partial_directory)]
    with (
        subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True),
        lock_path(partial_directory, fcntl.LOCK_EX),
    ):
        yield partial_directory
        partial_directory.rename(destination)
        sync_directory(destination.parent)


def _require_empty(connection: sa.Connection, resources: sa.Table) -> None:
    if connection.scalar(sa.select(resources.c.id).limit(1)):
        raise PreconditionError("The destination already holds data. Restore to an empty store.")


def _list_blob_references(connection: sa.Connection) -> list[BlobReference]:
    with open_at_revision(connection) as current:
        return list(list_blob_references(current))


def _copy_files(source: FileStore, target: FileStore, references: Iterable[BlobReference]) -> None:
    for directory, obsolete in {
        reference.directory: reference.obsolete_files for reference in references
    }.items():
        for name in set(source.list_names(directory)) - set(obsolete):
            with (
                source.open_for_reading(directory, name) as original,
                target.open_for_writing(directory, name) as copy,
            ):
                shutil.copyfileobj(original, copy)


def _find_missing_files(files: FileStore, references: Iterable[BlobReference]) -> list[str]:
    """Return the paths of the files that `references` require and `files` lacks."""
    return [
        f"{FILES_DIRECTORY}/{reference.directory}/{name}"
        for reference in references
        for name in sorted(
            set(reference.required_files) - set(files.list_names(reference.directory))
        )
    ]


@contextmanager
def _open_catalogue_copy(backup: Path) -> Iterator[sa.Connection]:
    """Yield a connection to a temporary copy of the backup's catalogue.

    Raises:
        PreconditionError: The catalogue is missing or fails the integrity check.
    """
    path = backup / CATALOGUE_FILE
    if not path.is_file():
        raise _create_integrity_error(f"lacks {CATALOGUE_FILE}")
    # Without these options, SQLite creates a write-ahead log next to the catalogue, or fails if
    # the directory is read-only.
    uri_options = "mode=ro" if path.with_name(f"{CATALOGUE_FILE}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect("")) as copy:
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?{uri_options}", uri=True)) as original:
                original.backup(copy)
            is_intact = copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        except sqlite3.OperationalError:
            raise  # This error does not indicate a corrupt backup.
        except sqlite3.DatabaseError:
            is_intact = False
        with sa.create_engine("sqlite://", creator=lambda: copy).connect() as connection:
            if not (is_intact and get_revision(connection)):
                raise _create_integrity_error(f"has a damaged {CATALOGUE_FILE}")
            yield connection


def _write_checksums(directory: Path) -> None:
    # The catalogue is listed last, so that a truncated checksum file is detected.
    paths = [
        directory / FORMAT_FILE,
        *sorted((directory / FILES_DIRECTORY).glob("*/*")),
        directory / CATALOGUE_FILE,
    ]
    lines = [f"{_hash_file(path)}  {path.relative_to(directory)}\n" for path in paths]
    write_durably(directory / CHECKSUM_FILE, "".join(lines).encode())


def _verify_checksums(backup: Path) -> None:
    lines = (backup / CHECKSUM_FILE).read_text(errors="replace").splitlines()
    hashes = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    if CATALOGUE_FILE not in hashes:
        raise _create_integrity_error(f"has a damaged {CHECKSUM_FILE}")
    if missing := [name for name in hashes if not (backup / name).is_file()]:
        raise _create_integrity_error(f"lacks {_summarize_paths(missing)}")
    if changed := [name for name, digest in hashes.items() if _hash_file(backup / name) != digest]:
        raise _create_integrity_error(
            f"has changed since it was made, in {_summarize_paths(changed)}"
        )


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _summarize_paths(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if paths[1:] else "")


def _create_integrity_error(problem: str) -> PreconditionError:
    return PreconditionError(f"The backup {problem}. Nothing was restored. Use another copy of it.")
