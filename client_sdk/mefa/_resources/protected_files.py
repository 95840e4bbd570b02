"""Prevents the SDK from overwriting a dataset's source files or its delivered releases."""

import os
from pathlib import Path

from mefa._common.conventions import fold_name
from mefa._io.files import (
    FilePath,
    create_exists_error,
    expand_path,
    has_contents,
    hash_file,
    hash_path,
)
from mefa._resources.lists import list_messages
from mefa._transport.connection import Connection
from mefa.errors import AccessError, InvalidInputError
from mefa.v1.datasets_pb2 import Dataset, Delivery


def check_output_paths(connection: Connection, *paths: FilePath) -> None:
    """Raise `InvalidInputError` if writing to `paths` would change a source or a delivery.

    Call it before downloading.
    """
    datasets = _list_datasets(connection)
    for path in map(expand_path, paths):
        if deliveries := _identify_file(connection, datasets, path):
            raise _create_delivery_error(path, deliveries[0])
        _reject_source_directory(datasets, path)


def check_release_path(
    connection: Connection, path: FilePath, dataset: Dataset, recipient: str | None
) -> bool:
    """Check `path` as `check_output_paths` does, for a release of `dataset` to `recipient`.

    Returns:
        Whether the file at `path` is that recipient's copy of the same dataset, in any version.
        No other file may be replaced by a release.

    Raises:
        InvalidInputError: `path` is protected, or is any other non-empty file.
    """
    datasets, target = _list_datasets(connection), expand_path(path)
    deliveries = _identify_file(connection, datasets, target)
    version_ids = _find_version_ids(datasets, dataset)
    is_own_copy = any(
        delivery.dataset_id in version_ids
        and fold_name(delivery.recipient) == fold_name(recipient or "")
        for delivery in deliveries
    )
    if deliveries and not is_own_copy:
        raise _create_delivery_error(target, deliveries[0])
    _reject_source_directory(datasets, target)
    if has_contents(target) and not is_own_copy:
        raise create_exists_error(target)
    return is_own_copy


def _list_datasets(connection: Connection) -> list[Dataset]:
    try:
        return list_messages(connection, "datasets")
    except AccessError as error:
        if error.status != "PERMISSION_DENIED":
            raise
        return []  # The caller is an auditor, who has sealed nothing.


def _find_version_ids(datasets: list[Dataset], dataset: Dataset) -> set[str]:
    """Return the ids of `dataset`, of its predecessors, and of the datasets that share its name."""
    version_ids = {dataset.id}
    for other in reversed(datasets):  # A version is newer than its predecessor.
        if other.id in version_ids:
            version_ids.add(other.previous_id)
    return version_ids | {
        other.id for other in datasets if other.name and other.name == dataset.name
    }


def _identify_file(connection: Connection, datasets: list[Dataset], path: Path) -> list[Delivery]:
    """Return the deliveries of `datasets` that have the same contents as the file at `path`.

    Raises:
        InvalidInputError: The file is a source of one of `datasets`.
    """
    if not (datasets and os.path.isfile(path)):
        return []
    digest, dataset_ids = hash_file(path), {dataset.id for dataset in datasets}
    deliveries = [
        delivery
        for delivery in list_messages(connection, "deliveries")
        if delivery.sha256 == digest and delivery.dataset_id in dataset_ids
    ]
    _reject_source_file(datasets, path, digest, is_delivery=bool(deliveries))
    return deliveries


def _reject_source_file(
    datasets: list[Dataset], path: Path, digest: str, *, is_delivery: bool
) -> None:
    path_digest = hash_path(path)
    for dataset in datasets:
        is_source = any(
            source.sha256 == digest or source.path_sha256 == path_digest
            for source in dataset.sources
        )
        # A dataset from store format 2 records only the source file's name, as its own name.
        has_source_name = dataset.commitment_to_all_columns and dataset.name == path.name
        if is_source or (has_source_name and not is_delivery):
            raise InvalidInputError(
                f"{path} is an original of {dataset.id}, and would be lost. Name another file."
            )


def _reject_source_directory(datasets: list[Dataset], path: Path) -> None:
    directory = Path(os.path.realpath(path.parent))
    ancestor_digests = {hash_path(ancestor) for ancestor in (directory, *directory.parents)}
    for dataset in datasets:
        if any(source.path_sha256 in ancestor_digests for source in dataset.sources):
            raise InvalidInputError(
                f"{path} is in a directory that is an original of {dataset.id}, and would "
                "change it. Give a path outside that directory."
            )


def _create_delivery_error(path: Path, delivery: Delivery) -> InvalidInputError:
    copy = f"the copy for {delivery.recipient!r}" if delivery.recipient else "the plain release"
    return InvalidInputError(
        f"{path} is {copy} of {delivery.dataset_id}. If it were replaced, the wrong file could "
        "be shared, and a leak traced to the wrong party. Name another file."
    )
