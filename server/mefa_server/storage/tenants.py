"""Lists the files that resources refer to, and enforces the tenants' storage caps."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.evaluation_pb2 import Evaluation
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.errors import LimitError, NotFoundError
from mefa_server.formats import cohorts, datasets, fingerprints, format_2
from mefa_server.formats.datasets import PACK_INDEX_FILE, PHOTO_LISTING_FILE
from mefa_server.formats.store import (
    EVALUATION_REPORT_FILE,
    attachments,
    queue,
    resources,
    tenants,
    tokens,
)
from mefa_server.storage.catalogue import Catalogue, get_resource_directory
from mefa_server.storage.files import FileStore

_SELECT_CAP = sa.select(tenants.c.storage_cap).filter_by(name=sa.bindparam("name"))
_SIZE_CACHE_ENTRIES = 100_000


@dataclass(frozen=True)
class BlobReference:
    """The directory that a resource refers to, and the files that it must contain."""

    directory: str
    required_files: list[str]  # The resource is unusable without these files.
    cache_key: tuple[str, int]  # This changes whenever the files may have changed.
    obsolete_files: tuple[str, ...]  # These files await removal, if they still exist.


def list_blob_references(
    connection: sa.Connection, *filters: sa.ColumnElement[bool]
) -> Iterator[BlobReference]:
    """Yield a reference for each resource that has files and matches `filters`.

    An unfinished job refers to the directory of the resource that it is creating.
    """
    has_files = resources.c.kind.in_(_REQUIRED_FILES_BY_KIND) | resources.c.id.in_(
        sa.select(queue.c.job_id)
    )
    for row in connection.execute(resources.select().where(has_files, *filters)).all():
        required = (
            _REQUIRED_FILES_BY_KIND[row.kind](row.body)
            if row.kind in _REQUIRED_FILES_BY_KIND
            else []
        )
        if required is not None:
            obsolete = (datasets.PENDING_UPLOAD_FILE,) if row.kind == "dataset" else ()
            yield BlobReference(
                get_resource_directory(row), required, (row.id, row.version), obsolete
            )


def _list_dataset_files(body: bytes) -> list[str]:
    dataset = Dataset.FromString(body)
    if unmigrated_files := format_2.list_unmigrated_files(dataset):
        return unmigrated_files
    versioned_names = [
        datasets.format_dataset_file_name(dataset, pattern)
        for pattern in (datasets.ROWS_FILE_TEMPLATE, datasets.PARTS_FILE_TEMPLATE)
    ]
    return [
        datasets.TABLE_FILE,
        *versioned_names,
        *[PHOTO_LISTING_FILE, PACK_INDEX_FILE] * dataset.has_photos,
    ]


def _list_layer_files(body: bytes) -> list[str]:
    (layer := cohorts.Layer()).ParseFromString(body)
    return [
        *[cohorts.INDEX_FILE] * layer.has_index,
        *[cohorts.VALUES_FILE, cohorts.LEAVES_FILE] * bool(layer.columns),
        *[PACK_INDEX_FILE] * bool(layer.photo_column),
    ]


def _list_evaluation_files(body: bytes) -> list[str] | None:
    """Return the required files, or None for an evaluation of a supplied model, which has none."""
    evaluation = Evaluation.FromString(body)
    return (
        sorted(set(evaluation.files) - {EVALUATION_REPORT_FILE}) if evaluation.dataset_id else None
    )


_REQUIRED_FILES_BY_KIND: dict[str, Callable[[Any], list[str] | None]] = {
    "dataset": _list_dataset_files,
    "cohort": lambda body: [cohorts.ROLES_FILE],
    "layer": _list_layer_files,
    "fingerprint": lambda body: [fingerprints.ARRAYS_FILE, *Fingerprint.FromString(body).files],
    "evaluation": _list_evaluation_files,
}


def upsert_tenant(connection: sa.Connection, tenant: str, **values: Any) -> None:
    """Set the columns `values` in the row of `tenant`, and create the row if necessary."""
    # Importing the dialect that is not in use would slow every start.
    dialect = importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}")
    insert = dialect.insert(tenants).values(name=tenant, **values)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=values))


def list_tenant_names(connection: sa.Connection) -> list[str]:
    """Return the sorted names of the tenants that have a token or a resource."""
    query = sa.union(sa.select(tokens.c.tenant), sa.select(resources.c.tenant))
    return sorted(connection.scalars(query))


def get_storage_cap(catalogue: Catalogue) -> int | None:
    """Return the tenant's storage cap in bytes, or None if it has none."""
    cap: int | None = catalogue.connection.scalar(_SELECT_CAP, {"name": catalogue.tenant})
    return cap


def set_storage_cap(catalogue: Catalogue, cap: int | None) -> None:
    """Set the tenant's `cap` in bytes, or remove it. Raise NotFoundError for an unknown tenant."""
    if catalogue.tenant not in list_tenant_names(catalogue.connection):
        raise NotFoundError("No token has that tenant. `mefa tenant list` shows those that exist.")
    upsert_tenant(catalogue.connection, catalogue.tenant, storage_cap=cap)


def count_stored_bytes(catalogue: Catalogue, files: FileStore) -> int:
    """Return the total size of the tenant's resources, attachments and files."""
    connection, is_in_tenant = catalogue.connection, resources.c.tenant == catalogue.tenant
    size_queries: Iterable[sa.Select[Any]] = (
        sa.select(sa.func.sum(sa.func.length(resources.c.body))),
        sa.select(sa.func.sum(sa.func.length(attachments.c.body))).join(resources),
    )
    catalogue_bytes = sum(
        int(connection.scalar(each.where(is_in_tenant)) or 0) for each in size_queries
    )
    return catalogue_bytes + sum(
        _get_directory_size(files, each.directory, each.cache_key)
        for each in list_blob_references(connection, is_in_tenant)
    )


def check_storage_cap(catalogue: Catalogue, files: FileStore) -> None:
    """Raise LimitError if the tenant stores more bytes than its cap."""
    if (cap := get_storage_cap(catalogue)) is None:
        return
    if (size := count_stored_bytes(catalogue, files)) > cap:
        raise LimitError(
            f"This would take the tenant's storage to {size:,} bytes, and its cap is {cap:,}. "
            "Nothing was stored. Delete what you no longer need, or ask for a higher cap."
        )


@lru_cache(_SIZE_CACHE_ENTRIES)
def _get_directory_size(files: FileStore, directory: str, cache_key: object) -> int:
    """Return the size of `directory`.

    The result is cached while `cache_key` is unchanged, because each S3 listing takes a request.
    """
    return sum(files.list_sizes(directory).values())
