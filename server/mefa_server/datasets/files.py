"""This module reads and writes the files of datasets and cohorts, including their photos.

Each dataset, cohort and layer has its own directory. Photos are concatenated into packs,
because a store is slow with many small files.
"""

import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.data.record_kinds import PhotoReader
from mefa_server.errors import PreconditionError
from mefa_server.formats import archive, cohorts
from mefa_server.formats.cohorts import Layer
from mefa_server.formats.datasets import (
    PACK_FILE_TEMPLATE,
    PACK_INDEX_FILE,
    PARTS_FILE_TEMPLATE,
    PHOTO_LISTING_FILE,
    ROWS_FILE_TEMPLATE,
    SPELLINGS_FILE,
    TABLE_FILE,
    CohortParts,
    PackIndex,
    PhotoListing,
    RowMetadata,
    format_dataset_file_name,
)
from mefa_server.stats.arrays import MAX_POOL_SIZE, Bools, Ints
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store

# This exceeds the size of a pool, so that a pool's columns have one chunk.
_BATCH_ROWS = 2**16

# Rows are filtered per batch, so that the spellings are never held twice.
_SPELLING_BATCH_ROWS = 2**16

_PACK_BYTES = 16 * 2**20  # A whole pack is in memory while it is written or backed up.


@dataclass(frozen=True)
class DatasetFiles:
    """An accessor for the files of one dataset."""

    files: FileStore
    dataset_id: str

    def write_table(self, table: pa.Table) -> None:
        """Store `table` as the dataset's table."""
        with self.files.open_for_writing(self.dataset_id, TABLE_FILE) as file:
            write_arrow(table, file)

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the record batches of the dataset's table."""
        with self.files.open_for_reading(self.dataset_id, TABLE_FILE) as file:
            yield from pa.ipc.open_stream(file)

    def read_columns(self, names: Sequence[str] | None = None) -> pa.Table:
        """Return the columns `names` of the table, or all of them by default."""
        return pa.Table.from_batches([b.select(names) if names else b for b in self.iter_batches()])

    def read_records(self, row_mask: Bools) -> pa.Table:
        """Return the rows in `row_mask`, filtered per batch so that the table is not held twice."""
        filtered_batches, start = [], 0
        for batch in self.iter_batches():
            batch_mask = row_mask[start : (start := start + len(batch))]
            if batch_mask.any():  # Even an empty batch would carry its dictionary of categories.
                filtered_batches.append(batch.filter(batch_mask))
        return pa.Table.from_batches(filtered_batches, batch.schema)

    def read_rows(self, dataset: Dataset, rows: Ints) -> pa.Table:
        """Return the rows at the indices `rows`, in that order."""
        row_mask = np.isin(np.arange(count_rows(dataset)), rows)
        return self.read_records(row_mask).take(np.flatnonzero(row_mask).searchsorted(rows))

    def sample_members(self, dataset: Dataset, rng: np.random.Generator) -> pa.Table:
        """Return up to `MAX_POOL_SIZE` members, in random order."""
        members = np.flatnonzero(self.load_rows(dataset).is_released)
        return self.read_rows(dataset, rng.permutation(members)[:MAX_POOL_SIZE]).combine_chunks()

    def load_rows(self, dataset: Dataset) -> RowMetadata:
        """Return the cohort, record, unit, role and label of each row."""
        return archive.load(
            self.files.get(self.dataset_id, format_dataset_file_name(dataset, ROWS_FILE_TEMPLATE)),
            RowMetadata,
        )

    def load_parts(self, dataset: Dataset) -> CohortParts:
        """Return what the dataset holds of each queried cohort, and its commitment statement."""
        return archive.load(
            self.files.get(self.dataset_id, format_dataset_file_name(dataset, PARTS_FILE_TEMPLATE)),
            CohortParts,
        )


@dataclass(frozen=True)
class CohortFiles:
    """An accessor for the files of cohorts and of their layers."""

    files: FileStore

    def load_roles(self, cohort_id: str) -> cohorts.Roles:
        """Return a cohort's roles, pool and line-up."""
        return archive.load(self.files.get(cohort_id, cohorts.ROLES_FILE), cohorts.Roles)

    def load_index(self, layer_id: str) -> cohorts.LinkageIndex:
        """Return the coded rows by which a layer's records are linked."""
        with self.files.open_for_reading(layer_id, cohorts.INDEX_FILE) as file:
            return archive.read(file, cohorts.LinkageIndex)

    def load_values(self, layer_id: str) -> pa.Table:
        """Return the pool's columns that a layer stores."""
        return read_arrow(self.files.get(layer_id, cohorts.VALUES_FILE))

    def load_leaves(self, layer_id: str) -> cohorts.Leaves:
        """Return the leaves of the commitment to a layer's values."""
        return archive.load(self.files.get(layer_id, cohorts.LEAVES_FILE), cohorts.Leaves)


def count_rows(dataset: Dataset) -> int:
    """Return the number of rows in the dataset's stored table, including erased rows."""
    return dataset.members + dataset.controls + dataset.erased_rows


def read_model_file(files: FileStore, resource_id: str, name: str) -> bytes:
    """Return a fingerprint's or evaluation's file, or raise PreconditionError if it was erased."""
    if contents := files.get(resource_id, name):
        return contents
    raise PreconditionError(
        f"{name} was made from records that have since been erased, and was erased with them. "
        "Build its fingerprint or run its evaluation again."
    )


def read_arrow(stream: bytes) -> pa.Table:
    """Parse an Arrow IPC stream."""
    return pa.ipc.open_stream(stream).read_all()


def serialize_arrow(table: pa.Table) -> bytes:
    """Return `table` as an Arrow IPC stream."""
    write_arrow(table, file := io.BytesIO())
    return file.getvalue()


def write_arrow(table: pa.Table, file: IO[bytes]) -> None:
    """Write `table` to `file` as an Arrow IPC stream."""
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, _BATCH_ROWS)


def save_spellings(files: FileStore, dataset_id: str, spellings: pa.Table | None) -> None:
    """Store the original text of the dataset's cells, if any, for releases in delimited formats."""
    if spellings is None:
        return
    with (
        files.open_for_writing(dataset_id, SPELLINGS_FILE) as file,
        pa.ipc.new_stream(file, spellings.schema) as writer,
    ):
        writer.write_table(spellings, _SPELLING_BATCH_ROWS)


def load_spellings(files: FileStore, dataset_id: str, row_mask: Bools) -> pa.Table | None:
    """Return the spellings of the rows in `row_mask`, or None if the dataset has none.

    The result's dictionaries cover all rows, including controls, so it must not be sent as it is.
    """
    filtered_batches, start = [], 0
    try:
        with files.open_for_reading(dataset_id, SPELLINGS_FILE) as file:
            for batch in pa.ipc.open_stream(file):
                filtered_batches.append(
                    batch.filter(row_mask[start : (start := start + len(batch))])
                )
    except FileNotFoundError:
        return None
    return pa.Table.from_batches(filtered_batches)


class StoredPhotos:
    """A reader of the photos in `directories` by SHA-256. It also works in a forked process."""

    def __init__(self, files: FileStore, directories: Iterable[str]) -> None:
        self._files, self._locations = files, dict[str, tuple[str, int, int, int]]()
        for directory in directories:
            packs = archive.load(files.get(directory, PACK_INDEX_FILE), PackIndex)
            for digest, (pack, start, size) in zip(
                packs.digests, packs.indices.tolist(), strict=True
            ):
                self._locations[digest] = directory, pack, start, size
        self._is_one_pack = len({location[:2] for location in self._locations.values()}) == 1
        self._cached_pack: tuple[tuple[str, int], bytes] = ("", 0), b""

    def get_size(self, digest: str) -> int:
        """Return the size in bytes of the photo `digest`."""
        return self._locations[digest][-1]

    def read(self, digest: str) -> bytes:
        """Return the contents of the photo `digest`, for random access."""
        if self._is_one_pack:
            return self.read_sequentially(digest)
        directory, pack, start, size = self._locations[digest]
        return self._files.read_range(directory, PACK_FILE_TEMPLATE.format(pack), start, size)

    def sort_by_location(self, digests: Iterable[str]) -> list[str]:
        """Return `digests` in storage order, which is the best order for `read_sequentially`."""
        return sorted(digests, key=self._locations.__getitem__)

    def read_sequentially(self, digest: str) -> bytes:
        """Return a photo and cache its whole pack, which avoids one S3 request per photo."""
        directory, pack, start, size = self._locations[digest]
        location, contents = self._cached_pack
        if location != (directory, pack):
            contents = self._files.get(directory, PACK_FILE_TEMPLATE.format(pack))
            self._cached_pack = (directory, pack), contents
        return contents[start : start + size]


def open_pool_photos(
    store: Store, tenant: str, cohort_ids: Collection[str], current: Dataset | None = None
) -> StoredPhotos:
    """Return the photos of `cohort_ids` as first sealed, and those of the version `current`."""
    directories = [current.id] if current and current.has_photos else []
    with store.read(tenant) as catalogue:
        layers = [each for each in catalogue.list_resources(Layer) if each.cohort_id in cohort_ids]
    return StoredPhotos(
        store.files, directories + [each.id for each in layers if each.photo_column]
    )


def save_photos(
    files: FileStore, directory: str, digests: Iterable[str], read: PhotoReader
) -> None:
    """Pack the photos `digests` into `directory` in that order, storing each file once."""
    distinct, locations = list(dict.fromkeys(digests)), list[tuple[int, int, int]]()
    pack_index, pack = 0, bytearray()
    for digest in distinct:
        contents = read(digest)
        locations.append((pack_index, len(pack), len(contents)))
        pack += contents
        if len(pack) >= _PACK_BYTES or digest == distinct[-1]:
            files.put(directory, PACK_FILE_TEMPLATE.format(pack_index), bytes(pack))
            pack_index, pack = pack_index + 1, bytearray()
    files.put(directory, PACK_INDEX_FILE, archive.dump(PackIndex(distinct, np.array(locations))))


def save_dataset_photos(
    files: FileStore, dataset_id: str, listing: PhotoListing, read: PhotoReader
) -> None:
    """Store a dataset's photos and its `listing`."""
    save_photos(files, dataset_id, listing.digests, read)
    files.put(dataset_id, PHOTO_LISTING_FILE, archive.dump(listing))


def load_listing(files: FileStore, dataset_id: str) -> PhotoListing:
    """Return the path, digest, codes and thumbnail of each row's photo."""
    return archive.load(files.get(dataset_id, PHOTO_LISTING_FILE), PhotoListing)
