"""Makes the removal of files safe under backups, crashes and a full disk.

Its locks use no disk space, and are released when the process that holds them exits.
"""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from mefa_server.errors import BusyError
from mefa_server.faults import is_full_disk
from mefa_server.storage.database import Database
from mefa_server.storage.files import FileStore, remove_directory

_FILES_LOCK_ID = 0x6D656662

STAGING_LEASE_SECONDS = 3_600.0  # After this time, the staged files of a dead process are removed.
_RENEWALS_PER_LEASE = 10

SCRATCH_DIRECTORY = ".scratch"  # The path is relative to the store's directory.
_LOCK_GRACE_SECONDS = 60

_RESERVE_BLOCK_BYTES = 2**18
_MIN_RESERVE_BYTES, _MAX_RESERVE_BYTES = 4 * 2**20, 2**30


@contextmanager
def block_file_removal(database: Database) -> Iterator[None]:
    """Prevent the removal of files during the block, so that a backup can read them.

    This takes the exclusive lock, after waiting for any removal and any other backup to finish.
    """
    if database.is_embedded:
        with lock_path(_get_database_directory(database), fcntl.LOCK_EX):
            yield
        return
    with database.read() as connection:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_FILES_LOCK_ID)))
        yield
        # This raises if the connection, and with it the lock, was lost.
        connection.execute(sa.select(1))


@contextmanager
def try_lock_for_removal(database: Database) -> Iterator[bool]:
    """Try to acquire the shared lock without blocking, and yield whether files may be removed."""
    if database.is_embedded:
        with lock_path(_get_database_directory(database), fcntl.LOCK_SH | fcntl.LOCK_NB) as is_held:
            yield is_held
        return
    with database.read() as connection:
        attempt = sa.func.pg_try_advisory_xact_lock_shared(_FILES_LOCK_ID)
        yield bool(connection.scalar(sa.select(attempt)))


@contextmanager
def lock_path(path: Path, operation: int) -> Iterator[bool]:
    """Apply the `flock` `operation` to `path`, and yield whether the lock was acquired.

    The result can be False only if `operation` includes `LOCK_NB`.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, operation)
            is_held = True
        except BlockingIOError:
            is_held = False
        yield is_held
    finally:
        os.close(descriptor)


def _get_database_directory(database: Database) -> Path:
    return Path(database.engine.url.database or "").parent


class StagingLease:
    """A lease that lists `directories` as garbage, and postpones their removal while it is held.

    The directories are still being written, and are removed unless a resource claims them.
    """

    def __init__(
        self, database: Database, files: FileStore, directories: Sequence[str], garbage: sa.Table
    ) -> None:
        """Create the lease. The name of the `garbage` table depends on the store's format."""
        self._garbage = garbage
        self._database, self._files, self._directories = database, files, directories
        self._expiry_time = time.time() + STAGING_LEASE_SECONDS
        self._is_released = threading.Event()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Renew the lease in a background thread, and remove unclaimed directories on exit."""
        with self._database.write() as connection:
            for directory in self._directories:
                connection.execute(self._garbage.delete().filter_by(folder=directory))
                row = {"folder": directory, "due": self._expiry_time}
                connection.execute(self._garbage.insert(), row)
        try:
            threading.Thread(target=self._renew_until_released, daemon=True).start()
            yield
        finally:
            self._is_released.set()
            self._remove_unclaimed()

    def require_unexpired(self) -> None:
        """Raise BusyError if the files may have been removed, as after a process suspension."""
        if time.time() > self._expiry_time - STAGING_LEASE_SECONDS / _RENEWALS_PER_LEASE:
            raise BusyError("The server was paused while it stored the files. Try again.")

    def _renew_until_released(self) -> None:
        while not self._is_released.wait(STAGING_LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(Exception):  # `require_unexpired` reports a persistent failure.
                with self._database.write() as connection:
                    self.require_unexpired()
                    due = time.time() + STAGING_LEASE_SECONDS
                    renewal = self._garbage.update().where(self._build_unclaimed_filter())
                    connection.execute(renewal, {"due": due})
                self._expiry_time = due

    def _build_unclaimed_filter(self) -> sa.ColumnElement[bool]:
        # A directory that is already due was claimed and then deleted, and a backup may be reading
        # it.
        columns = self._garbage.c
        return columns.folder.in_(self._directories) & (columns.due > time.time())

    def _remove_unclaimed(self) -> None:
        """Remove unclaimed directories now, as the disk may be full. A sweep retries failures."""
        with self._database.read() as connection:
            query = sa.select(self._garbage.c.folder).where(self._build_unclaimed_filter())
            directories = connection.scalars(query).all()
        for directory in directories:
            with suppress(Exception):
                self._files.remove(directory)


@contextmanager
def redirect_temporary_files(store_directory: Path) -> Iterator[None]:
    """Point `tempfile` at a directory in the store, which is removed even if the process dies.

    The process must run one task at a time.
    """
    directory = root = store_directory / SCRATCH_DIRECTORY
    with ExitStack() as stack:
        # On a full disk, a task that needs no temporary file still runs.
        with suppress(OSError):
            root.mkdir(mode=0o700, exist_ok=True)
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=root)))
            stack.enter_context(lock_path(directory, fcntl.LOCK_EX))
        tempfile.tempdir = str(directory)
        yield


def remove_abandoned_directories(parent: Path, pattern: str = "*") -> None:
    """Remove the directories in `parent` that match `pattern` and are not locked."""
    for directory in parent.glob(f"{pattern}/"):
        # An empty directory may have just been created, and be about to be locked.
        with suppress(FileNotFoundError, PermissionError):
            is_old = directory.stat().st_mtime < time.time() - _LOCK_GRACE_SECONDS
            if is_old or any(directory.iterdir()):
                with lock_path(directory, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_abandoned:
                    if is_abandoned:
                        remove_directory(directory)


class DiskReserve:
    """A file that reserves disk space, because even a deletion needs free space.

    It grows with the catalogue, because SQLite logs every page that a deletion overwrites.
    """

    def __init__(self, catalogue_path: Path) -> None:
        self._catalogue_path, self._path = catalogue_path, catalogue_path.with_name(".reserve")

    def fill(self) -> None:
        """Grow the file to its target size, or as far as the free space allows."""
        with suppress(OSError):
            target_bytes = min(
                _MIN_RESERVE_BYTES + self._catalogue_path.stat().st_size, _MAX_RESERVE_BYTES
            )
            with (
                self._path.open("ab", buffering=0) as file,
                lock_path(self._path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_held,
            ):
                while is_held and file.seek(0, os.SEEK_END) < target_bytes:
                    # The bytes are random, because a compressing filesystem would not allocate
                    # zeros.
                    file.write(os.urandom(_RESERVE_BLOCK_BYTES))

    def run_with_fallback[T](self, action: Callable[[], T]) -> T:
        """Run `action`. If the disk is full, free the reserved space and run it once more."""
        try:
            return action()
        except Exception as error:
            if not (is_full_disk(error) and self._path.exists()):
                raise
        try:
            with lock_path(self._path, fcntl.LOCK_EX):
                os.truncate(self._path, 0)
                return action()
        finally:
            self.fill()
