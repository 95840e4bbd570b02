"""Opens a store, and keeps its files consistent with its catalogue."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from mefa_server.errors import PreconditionError
from mefa_server.faults import report_failure
from mefa_server.formats.store import REVISION, STORE_FORMAT, STORE_FORMAT_BY_REVISION, garbage
from mefa_server.storage import tenants
from mefa_server.storage.catalogue import Catalogue, IdempotencyKey, PageRequest, Resource
from mefa_server.storage.cleanup import (
    SCRATCH_DIRECTORY,
    DiskReserve,
    StagingLease,
    remove_abandoned_directories,
    try_lock_for_removal,
)
from mefa_server.storage.database import Database
from mefa_server.storage.files import FileStore, LocalFileStore, S3FileStore, write_durably

# These paths are relative to the store's directory.
FORMAT_FILE, CATALOGUE_FILE, FILES_DIRECTORY = "FORMAT", "catalogue.db", "files"


@dataclass(frozen=True)
class StoreLocation:
    """The addresses of a store's local directory, catalogue and files."""

    directory: Path
    database: str = ""  # A PostgreSQL URL, or empty for SQLite in `directory`.
    files: str = ""  # An s3:// URL, or empty for local files in `directory`.


class Store:
    """The catalogue and the files of all tenants."""

    def __init__(
        self, location: StoreLocation, *, read_only: bool = False, initial_revision: str = REVISION
    ) -> None:
        """Open the store, or create it with the catalogue revision `initial_revision`.

        An existing store keeps its format until a starting server calls `upgrade`.
        """
        self.location = location
        catalogue_path = location.directory / CATALOGUE_FILE
        url = location.database or sa.URL.create("sqlite", database=str(catalogue_path))
        self.database = Database(url, read_only=read_only and catalogue_path.exists())
        self.reserve = DiskReserve(catalogue_path)
        self._leases: list[StagingLease] = []
        self.revision = self.reserve.run_with_fallback(
            lambda: self._open_catalogue(initial_revision)
        )
        self.files = _open_files(location)

    def _open_catalogue(self, initial_revision: str) -> str:
        _prepare_directory(directory := self.location.directory, initial_revision)
        if revision := self.database.get_revision():
            return revision
        if any((directory / FILES_DIRECTORY).glob("*")):
            raise PreconditionError(
                f"{directory} has files but no catalogue, which is needed to identify them. "
                "Pass the --database that it was used with, or restore a backup."
            )
        self.database.migrate(initial_revision)
        return initial_revision

    def upgrade(self) -> None:
        """Upgrade the format file and the catalogue, which locks out older versions."""

        def upgrade_format_file_and_catalogue() -> None:
            if read_store_format(self.location.directory) != STORE_FORMAT:
                _write_format_file(self.location.directory, REVISION)
            if self.revision != REVISION:
                self.database.migrate(REVISION)

        self.reserve.run_with_fallback(upgrade_format_file_and_catalogue)
        self.revision = REVISION

    @contextmanager
    def read(self, tenant: str) -> Iterator[Catalogue]:
        """Yield the catalogue of `tenant` for reading."""
        with self.database.read() as connection:
            yield Catalogue(connection, tenant)

    @contextmanager
    def write(self, tenant: str, *, is_capped: bool = True) -> Iterator[Catalogue]:
        """Yield the catalogue of `tenant` in a write transaction.

        Raises:
            LimitError: If `is_capped`, a resource was added, and the tenant exceeds its cap.
            BusyError: If a staging lease of this store is about to expire or has expired.
        """
        with self.database.write() as connection:
            yield (catalogue := Catalogue(connection, tenant))
            if catalogue.added_ids and is_capped:
                tenants.check_storage_cap(catalogue, self.files)
            for lease in self._leases:  # This transaction may claim the leased files.
                lease.require_unexpired()

    def write_with_reserve[T](self, tenant: str, operation: Callable[[Catalogue], T]) -> T:
        """Run `operation` in a write transaction, using the disk reserve if the disk is full."""

        def run_transaction() -> T:
            with self.write(tenant) as catalogue:
                return operation(catalogue)

        return self.reserve.run_with_fallback(run_transaction)

    def write_and_sweep[T](self, tenant: str, operation: Callable[[Catalogue], T]) -> T:
        """Run `operation` as `write_with_reserve` does, then remove the files that are garbage."""
        result = self.write_with_reserve(tenant, operation)
        self.try_sweep()
        return result

    def try_sweep(self) -> None:
        """Sweep after a committed change. A failure is logged, and the next sweep retries."""
        try:
            self.sweep()
        except Exception as error:
            report_failure(error)

    def has_remaining_files(self, directories: Collection[str]) -> bool:
        """Return whether any of these discarded `directories` may still hold a file."""
        try:
            listed = (row.folder for row in self._list_due_garbage())
            return any(self.files.list_names(path) for path in listed if path in directories)
        except Exception:  # The deletion is committed, whatever makes the files inaccessible.
            return True

    def check_storage_cap(self, tenant: str) -> None:
        """Raise LimitError if `tenant` stores more bytes than its cap."""
        with self.read(tenant) as catalogue:
            tenants.check_storage_cap(catalogue, self.files)

    def get[R: Resource](self, tenant: str, kind: type[R], resource_id: str) -> R:
        """Return a resource of `tenant`, or raise NotFoundError."""
        with self.read(tenant) as catalogue:
            return catalogue.get(kind, resource_id)

    def list_page[R: Resource](
        self, tenant: str, kind: type[R], page: PageRequest, dataset_id: str = ""
    ) -> tuple[list[R], str]:
        """Return one page of resources, oldest first, and the token of the next page."""
        with self.read(tenant) as catalogue:
            return catalogue.list_page(kind, page, dataset_id)

    def create_idempotently[R: Resource](
        self, tenant: str, kind: type[R], request: IdempotencyKey, create: Callable[[], R]
    ) -> R:
        """Return the resource that `request` has created, and call `create` if there is none.

        If a concurrent attempt with the same key commits first, its resource is returned.
        """

        def find_existing() -> R | None:
            with self.read(tenant) as catalogue:
                return catalogue.find_by_idempotency_key(kind, request)

        try:
            return find_existing() or create()
        except sa.exc.IntegrityError:
            if resource := find_existing():
                return resource
            raise

    @contextmanager
    def stage_directories(self, *directories: str) -> Iterator[None]:
        """Stage `directories` for writing.

        Each is removed, even after a crash, unless a resource or a job claims it meanwhile.
        """
        self._leases.append(lease := StagingLease(self.database, self.files, directories, garbage))
        try:
            with lease.hold():
                yield
        finally:
            self._leases.remove(lease)

    def delete[R: Resource](self, tenant: str, kind: type[R], resource_id: str) -> None:
        """Delete a resource with its descendants and their files, even on a full disk."""
        self.write_and_sweep(tenant, lambda catalogue: catalogue.delete(kind, resource_id))

    def sweep(self) -> None:
        """Remove the files that are due as garbage, and deleted rows from SQLite's log.

        Whatever cannot be removed yet, as during a backup, stays listed for the next sweep.
        """
        remove_abandoned_directories(self.location.directory / SCRATCH_DIRECTORY)
        if not self._list_due_garbage():
            return
        removed, errors = [], []
        with try_lock_for_removal(self.database) as is_allowed:
            if not is_allowed:
                return
            # Query again, because a restore may have claimed some paths before the lock was
            # acquired.
            for row in self._list_due_garbage():
                try:
                    self.files.remove(*row.folder.split("/"))
                    removed.append(row)
                except Exception as error:  # One failure must not block the other removals.
                    errors.append(error)

        def delete_garbage_rows() -> None:
            if self.database.truncate_write_ahead_log():
                with self.database.write() as connection:
                    for row in removed:
                        connection.execute(garbage.delete().filter_by(**row._asdict()))

        self.reserve.run_with_fallback(delete_garbage_rows)
        if errors:
            raise errors[0]

    def _list_due_garbage(self) -> Sequence[sa.Row[Any]]:
        with self.database.read() as connection:
            return connection.execute(garbage.select().where(garbage.c.due <= time.time())).all()

    def close(self) -> None:
        """Close the pooled database connections."""
        self.database.engine.dispose()


def _prepare_directory(directory: Path, revision: str) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    other_paths = [path for path in directory.glob("[!.]*") if path.name != "lost+found"]
    if (directory / FORMAT_FILE).exists():
        read_store_format(directory)
    elif other_paths:
        raise PreconditionError(f"{directory} contains other files. Pass a new or empty directory.")
    else:
        directory.chmod(0o700)
        _write_format_file(directory, revision)


def _write_format_file(directory: Path, revision: str) -> None:
    write_durably(directory / FORMAT_FILE, f"{STORE_FORMAT_BY_REVISION[revision]}\n".encode())


def read_store_format(root: Path) -> str:
    """Return the format of the store in `root`, or raise PreconditionError if unknown."""
    store_format = (root / FORMAT_FILE).read_text(errors="replace").strip()
    if store_format not in STORE_FORMAT_BY_REVISION.values():
        raise PreconditionError(
            f"{root} is a {store_format!r:.80}, and this MeFA reads {STORE_FORMAT!r}. Use the "
            "version that wrote it."
        )
    return store_format


def _open_files(location: StoreLocation) -> FileStore:
    if not location.files:
        (location.directory / FILES_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
        return LocalFileStore(location.directory / FILES_DIRECTORY)
    if not location.files.startswith("s3://"):
        raise PreconditionError("--files must be an s3://BUCKET/PREFIX URL.")
    return S3FileStore(location.files, location.directory)
