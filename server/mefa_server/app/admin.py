"""Administration of tokens and tenants by an operator with direct access to a store."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from mefa._common.conventions import format_missing_store_error, is_store
from mefa_server.errors import PreconditionError
from mefa_server.formats.store import REVISION
from mefa_server.storage import credentials, tenants
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.database import Database, open_at_revision
from mefa_server.storage.files import write_durably
from mefa_server.storage.store import Store, StoreLocation


def ensure_first_token(store: Store) -> Path | None:
    """Issue an owner token if the store has never had a token.

    Returns:
        The path of the file that contains the new token, or None if no token was issued.
    """
    with store.database.write() as connection:
        if credentials.list_tokens(connection):
            return None
        token = credentials.issue_token(
            connection, credentials.Caller(credentials.DEFAULT_TENANT, "owner")
        )
        path = store.location.directory / "owner-token"
        write_durably(path, f"{token}\n".encode())
    return path


@contextmanager
def _resolve_existing_location(
    location: StoreLocation, *, needs_files: bool
) -> Iterator[StoreLocation]:
    """Yield a location that can be opened without creating a store.

    Raises:
        PreconditionError: No store exists at `location`.
    """
    if is_store(location.directory):
        yield location
    elif location.database and (location.files or not needs_files) and _has_catalogue(location):
        # All required data is stored outside the directory, so a temporary one suffices.
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield replace(location, directory=Path(temporary_directory))
    else:
        raise PreconditionError(format_missing_store_error(location.directory))


def _has_catalogue(location: StoreLocation) -> bool:
    database = Database(location.database)
    try:
        return database.get_revision() is not None
    finally:
        database.engine.dispose()


@contextmanager
def open_existing_store(
    location: StoreLocation, *, needs_files: bool = False, read_only: bool = False
) -> Iterator[Store]:
    """Open an existing store without migrating it, and close it on exit.

    Args:
        location: The location of the store.
        needs_files: Whether the caller accesses the store's files as well as its catalogue.
        read_only: Whether to open the store in read-only mode.

    Raises:
        PreconditionError: No store exists at `location`.
    """
    with (
        _resolve_existing_location(location, needs_files=needs_files) as existing_location,
        closing(Store(existing_location, read_only=read_only)) as store,
    ):
        yield store


def revoke_token(store: Store, token_id: str) -> None:
    """Revoke the token with `token_id`, even if the disk is full."""
    store.write_with_reserve(
        "", lambda catalogue: credentials.revoke_token(catalogue.connection, token_id)
    )


def describe_tenants(store: Store) -> list[tuple[str, int, int | None]]:
    """Return the name, stored bytes and storage cap (or None) of each tenant."""
    with store.database.read_snapshot() as snapshot, open_at_revision(snapshot) as connection:
        catalogues = [Catalogue(connection, name) for name in tenants.list_tenant_names(connection)]
        return [
            (
                catalogue.tenant,
                tenants.count_stored_bytes(catalogue, store.files),
                tenants.get_storage_cap(catalogue),
            )
            for catalogue in catalogues
        ]


def set_storage_cap(store: Store, tenant: str, cap: int | None) -> None:
    """Set the storage cap of `tenant` to `cap` bytes, or remove it if `cap` is None.

    Raises:
        PreconditionError: The store has not been migrated to the current format.
    """
    if store.revision != REVISION:
        raise PreconditionError(
            "The store has an earlier format. Back it up, start a server on it to migrate it, and "
            "then set the cap."
        )
    store.write_with_reserve(tenant, lambda catalogue: tenants.set_storage_cap(catalogue, cap))
