"""This module writes a dataset's releases and its export.

A release omits the controls, and is recorded as a delivery. Its copy is the subset of the
members that one recipient receives. An export includes the controls.
"""

import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from mefa._common import delimited
from mefa._common.conventions import CHUNK_BYTES, fold_name
from mefa._common.photos import write_archive
from mefa.v1 import datasets_pb2 as pb
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.fingerprints_pb2 import DownloadReleaseRequest, ExportDatasetRequest
from mefa_server import limits
from mefa_server.data.record_kinds import embed_photo_files, find_photo_column, iter_document_files
from mefa_server.data.table import drop_unnamed_index, format_values, get_unnamed_index_columns
from mefa_server.data.writing import WRITERS, OutputFormat, check_sheet_size
from mefa_server.datasets.files import (
    DatasetFiles,
    StoredPhotos,
    load_listing,
    load_spellings,
)
from mefa_server.datasets.omissions import CohortOmissions
from mefa_server.datasets.resources import (
    deduplicate_names,
    list_dataset_cohorts,
    update_sharing_datasets,
)
from mefa_server.errors import LimitError, PreconditionError, require_valid_input
from mefa_server.formats.cohorts import Cohort
from mefa_server.formats.datasets import PhotoListing
from mefa_server.limits import validate_name
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.storage.catalogue import Catalogue, generate_id
from mefa_server.storage.store import Store

# These words are often omitted from a company's name.
_OPTIONAL_WORDS = frozenset(
    {"the", "inc", "incorporated", "ltd", "limited", "llc", "plc", "corp", "corporation", "gmbh"}
)
# Shorter words that differ in one letter, such as IBM and IBA, are different words.
_MIN_TYPO_WORD_LENGTH = 4

_INDEX_NOTE = (
    "The index has no name. If it numbers the rows, its gaps show where records were withheld. "
    "Share the records without it, as after reset_index(drop=True) or in a .csv file."
)

_PHOTOS_PER_ROW_GROUP = 16  # This bounds the number of photos in memory.

type FileFormat = pb.FileFormat.ValueType

_EXPORT_NOTE = "This file holds the controls. Keep it to yourself, and share only releases."


@dataclass(frozen=True)
class ReleaseCopy:
    """The rows of one release, and the recipient that it is for."""

    rows: Bools  # A mask over the rows of the dataset's table.
    # The name in its first spelling, or empty for a release with no recipient.
    recipient: str


def issue_copy(store: Store, tenant: str, dataset_id: str, recipient: str) -> ReleaseCopy:
    """Mark the dataset's cohorts as released, and return the copy for `recipient`.

    After this call, the roles of the dataset's records can no longer be redrawn.
    """
    require_valid_input(not recipient or recipient.strip(), "A recipient's name cannot be blank.")
    with store.write(tenant) as catalogue:
        catalogue.lock_tenant()
        dataset = catalogue.get(Dataset, dataset_id, lock=True)
        cohorts = {each.id: each for each in list_dataset_cohorts(catalogue, dataset_id)}
        for cohort in (each for each in cohorts.values() if not each.is_released):
            cohort.is_released = True
            catalogue.update(cohort)
        if recipient:
            recipient = _register_recipient(catalogue, dataset, list(cohorts.values()), recipient)
    rows = DatasetFiles(store.files, dataset_id).load_rows(dataset)
    is_shared = rows.is_released
    for cohort_index, cohort_id in enumerate(rows.cohort_ids if recipient else ()):
        is_in_cohort = rows.cohorts == cohort_index
        is_shared[is_in_cohort] &= ~_compute_omissions(
            store, cohorts[cohort_id], recipient, rows.units[is_in_cohort]
        )
    if recipient and rows.foreign_rows:
        with store.read(tenant) as catalogue:
            all_cohorts = {each.id: each for each in catalogue.list_resources(Cohort)}
        for foreign_rows in (each for each in rows.foreign_rows if each.cohort_id in all_cohorts):
            is_omitted = _compute_omissions(
                store, all_cohorts[foreign_rows.cohort_id], recipient, foreign_rows.units
            )
            is_shared[foreign_rows.rows] = rows.is_released[foreign_rows.rows] & ~is_omitted
    return ReleaseCopy(is_shared, recipient)


def _compute_omissions(store: Store, cohort: Cohort, recipient: str, units: Ints) -> Bools:
    return CohortOmissions.load(store.files, cohort).get_mask(recipient, units)


def _register_recipient(
    catalogue: Catalogue, dataset: Dataset, cohorts: list[Cohort], requested_name: str
) -> str:
    """Record a recipient on the dataset and its cohorts, and return its first spelling."""
    known_names = [*dataset.recipients, *(name for each in cohorts for name in each.recipients)]
    recipient = next(
        (n for n in known_names if fold_name(n) == fold_name(requested_name)),
        validate_name(requested_name.strip()),
    )
    if recipient not in dataset.recipients:
        if len(dataset.recipients) >= limits.MAX_RECIPIENTS:
            raise LimitError(f"A dataset has at most {limits.MAX_RECIPIENTS:,} recipients.")
        dataset.recipients.append(recipient)
        catalogue.update(dataset)
    if cohorts_to_update := [
        each for each in cohorts if fold_name(recipient) not in map(fold_name, each.recipients)
    ]:
        for cohort in cohorts_to_update:
            cohort.recipients.append(recipient)
            catalogue.update(cohort)
        with update_sharing_datasets(catalogue, cohorts_to_update) as datasets:
            for each in datasets:
                each.recipients[:] = deduplicate_names([*each.recipients, recipient])
    return recipient


def get_similar_recipient_notes(recipient: str, known_names: Sequence[str]) -> list[str]:
    """Return a warning if `recipient` is new, and resembles any of `known_names`."""
    if not recipient or recipient in known_names:
        return []
    words = _split_normalized_words(recipient)
    similar = [
        name for name in known_names if _are_similar_names(words, _split_normalized_words(name))
    ]
    if not similar:
        return []
    return [
        f"The new recipient {recipient!r} is named nearly as {format_values(similar)}. They count "
        "as two recipients, with different copies. If they are one, discard this copy and ask "
        "again under the earlier name: whoever has both can fill the gaps by which they are traced."
    ]


def _split_normalized_words(name: str) -> list[str]:
    """Return the words of `name` without case, accents, punctuation or leading zeros."""
    letters = unicodedata.normalize("NFKD", name.casefold())
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    words = re.findall(r"[^\W\d_]+|\d+", unaccented)
    return [word.lstrip("0") or "0" for word in words if word not in _OPTIONAL_WORDS]


def _are_similar_names(first: list[str], second: list[str]) -> bool:
    numbers = [[word for word in words if word.isdigit()] for words in (first, second)]
    if not first or not second or numbers[0] != numbers[1]:
        return False  # Names with different numbers are distinct members of a series.
    differing = [pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]]
    if not differing or "".join(first) == "".join(second):
        return True  # One name has extra words, or different spacing.
    return len(differing) == 1 and _differs_by_one_edit(*differing[0])


def _differs_by_one_edit(first: str, second: str) -> bool:
    """Return whether one letter was inserted, deleted or replaced, or two were transposed."""
    if max(len(first), len(second)) < _MIN_TYPO_WORD_LENGTH:
        return False
    while first and first[0] == second[:1]:
        first, second = first[1:], second[1:]
    while first and first[-1] == second[-1:]:
        first, second = first[:-1], second[:-1]
    return max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])


@dataclass(frozen=True)
class Download:
    """The chunks of a file to send, with its SHA-256 and notes for the owner."""

    chunks: Iterable[bytes]
    sha256: str
    notes: list[str]


def check_writable(
    store: Store, dataset_id: str, file_format: OutputFormat, row_count: int
) -> None:
    """Raise an error if the dataset cannot be written in `file_format`.

    Every row is checked, so that a format works for all recipients or for none.
    """
    if check := WRITERS[file_format].check:
        records = drop_unnamed_index(DatasetFiles(store.files, dataset_id).read_columns())
        if file_format == "xlsx":
            check_sheet_size(row_count, records.num_columns)
        check(records)


def write_table_download(
    store: Store, dataset_id: str, file_format: OutputFormat, rows: Bools, records: pa.Table
) -> Download:
    """Serialize `records`, which are the dataset's rows in the mask `rows`, as one file."""
    writer, notes, spellings = WRITERS[file_format], [], None
    if file_format != "parquet":
        records = drop_unnamed_index(records)
        if durations := [
            field.name for field in records.schema if pa.types.is_duration(field.type)
        ]:
            notes.append(f"{format_values(durations)}: durations are written as seconds.")
    elif get_unnamed_index_columns(records) and not rows.all():
        notes.append(_INDEX_NOTE)
    if writer.is_delimited:
        spellings = load_spellings(store.files, dataset_id, rows)
        notes += delimited.get_formula_notes(records, safe_suffix=".xlsx")
    contents = writer.write(records, spellings)
    return Download([contents], hashlib.sha256(contents).hexdigest(), notes)


def build_directory_download(
    files: Iterable[tuple[str, bytes]], digests: Mapping[str, str], notes: list[str]
) -> Download:
    """Return an archive of `files`, given as pairs of a path and its contents.

    Its hash is the SHA-256 of the output of `sha256sum` for the files, sorted by path.
    """
    ordered = sorted(
        (path.encode(errors="surrogateescape"), digest.encode()) for path, digest in digests.items()
    )
    checksum_lines = b"".join(digest + b"  " + path + b"\n" for path, digest in ordered)
    return Download(write_archive(files), hashlib.sha256(checksum_lines).hexdigest(), notes)


def write_documents(store: Store, dataset_id: str, rows: Bools) -> Download:
    """Return an archive with one file for each document in the mask `rows`."""
    records = DatasetFiles(store.files, dataset_id).read_records(rows)
    digests = {
        path: hashlib.sha256(contents).hexdigest()
        for path, contents in iter_document_files(records)
    }
    return build_directory_download(iter_document_files(records), digests, [])


def check_photo_directory(store: Store, dataset_id: str, row_count: int) -> None:
    """Raise an error if the dataset has a table of paths that cannot be written in its format."""
    if name := load_listing(store.files, dataset_id).table_name:
        check_writable(store, dataset_id, _get_format(name), row_count)


def write_photo_directory(store: Store, dataset_id: str, rows: Bools) -> Download:
    """Return an archive of the photos in the mask `rows`, with any table of their paths."""
    listing, photos = load_listing(store.files, dataset_id), StoredPhotos(store.files, [dataset_id])
    digests = dict(compress(zip(listing.paths, listing.digests, strict=True), rows))
    storage_order = {
        digest: n for n, digest in enumerate(photos.sort_by_location(digests.values()))
    }
    files: Iterator[tuple[str, bytes]] = (
        (path, photos.read_sequentially(digests[path]))
        for path in sorted(digests, key=lambda path: storage_order[digests[path]])
    )
    all_digests, notes = dict(digests), list[str]()
    if name := listing.table_name:
        table = _write_path_table(store, dataset_id, listing, rows)
        files = chain([(name, b"".join(table.chunks))], files)
        all_digests[name], notes = table.sha256, table.notes
    return build_directory_download(files, all_digests, notes)


def _write_path_table(
    store: Store, dataset_id: str, listing: PhotoListing, rows: Bools
) -> Download:
    records = DatasetFiles(store.files, dataset_id).read_records(rows)
    name = find_photo_column(records.schema)
    paths = pa.array(compress(listing.paths, rows), pa.string())
    records = records.set_column(records.column_names.index(name), name, paths)
    return write_table_download(store, dataset_id, _get_format(listing.table_name), rows, records)


def _get_format(file_name: str) -> OutputFormat:
    return next(each for each in WRITERS if file_name.lower().endswith(f".{each}"))


def write_photo_parquet(store: Store, dataset_id: str, rows: Bools) -> Download:
    """Return the rows in the mask `rows` as a Parquet file that embeds their photos.

    The file is written to disk first, because its hash is recorded before any of it is sent.
    """
    records = drop_unnamed_index(DatasetFiles(store.files, dataset_id).read_records(rows))
    read = StoredPhotos(store.files, [dataset_id]).read_sequentially
    # `_iter_chunks` closes the file.
    file = tempfile.TemporaryFile(dir=store.location.directory)  # noqa: SIM115
    schema = embed_photo_files(records.slice(0, 0), read).schema
    with pq.ParquetWriter(file, schema, compression="none", write_statistics=False) as writer:
        for start in range(0, len(records), _PHOTOS_PER_ROW_GROUP):
            writer.write_table(embed_photo_files(records.slice(start, _PHOTOS_PER_ROW_GROUP), read))
    file.seek(0)
    return Download(_iter_chunks(file), hashlib.file_digest(file, "sha256").hexdigest(), [])


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


@dataclass(frozen=True)
class _FormatWriter:
    """The functions that write and validate one format. Each takes the store and a dataset id."""

    write: Callable[[Store, str, Bools], Download]
    check: Callable[[Store, str, int], None] = lambda store, dataset_id, row_count: None


def _create_file_writer(file_format: OutputFormat) -> _FormatWriter:
    def write(store: Store, dataset_id: str, rows: Bools) -> Download:
        files = DatasetFiles(store.files, dataset_id)
        return write_table_download(store, dataset_id, file_format, rows, files.read_records(rows))

    return _FormatWriter(write, lambda store, each, n: check_writable(store, each, file_format, n))


# These map each record kind's supported formats to writers. The first format is the default.
_TABLE_WRITERS = {
    pb.FILE_FORMAT_PARQUET: _create_file_writer("parquet"),
    pb.FILE_FORMAT_DELIMITED: _create_file_writer("csv"),
    pb.FILE_FORMAT_CSV_GZIP: _create_file_writer("csv.gz"),
    pb.FILE_FORMAT_TSV: _create_file_writer("tsv"),
    pb.FILE_FORMAT_TSV_GZIP: _create_file_writer("tsv.gz"),
    pb.FILE_FORMAT_JSON_LINES: _create_file_writer("jsonl"),
    pb.FILE_FORMAT_EXCEL: _create_file_writer("xlsx"),
}
_DOCUMENT_WRITERS = _TABLE_WRITERS | {
    pb.FILE_FORMAT_DOCUMENT_FOLDER: _FormatWriter(write_documents)
}
_ARRAY_WRITERS = {pb.FILE_FORMAT_NPZ: _create_file_writer("npz")}
_PHOTO_DIRECTORY_WRITERS = {
    pb.FILE_FORMAT_PHOTO_FOLDER: _FormatWriter(write_photo_directory, check_photo_directory)
}
_PHOTO_WRITERS = {
    pb.FILE_FORMAT_PARQUET: _FormatWriter(write_photo_parquet)
} | _PHOTO_DIRECTORY_WRITERS


def release_dataset(store: Store, tenant: str, request: DownloadReleaseRequest) -> Download:
    """Write a copy of a dataset without its controls, and record the delivery."""
    dataset = store.get(tenant, pb.Dataset, request.dataset_id)
    file_format, writer = _choose_writer(dataset, request.format)
    # Validate first, because issuing a copy permanently fixes the roles and records the recipient.
    writer.check(store, dataset.id, dataset.members)
    copy = issue_copy(store, tenant, dataset.id, request.recipient)
    download = writer.write(store, dataset.id, copy.rows)
    delivery = pb.Delivery(
        id=generate_id(pb.Delivery),
        dataset_id=dataset.id,
        recipient=copy.recipient,
        sha256=download.sha256,
        format=file_format,
        records=int(copy.rows.sum()),
    )
    # The storage cap is not enforced, because the copy is already issued.
    with store.write(tenant, is_capped=False) as catalogue:
        # This raises if the dataset was deleted concurrently.
        catalogue.get(pb.Dataset, dataset.id, lock=True)
        catalogue.add(delivery, parent_id=dataset.id)
    notes = get_similar_recipient_notes(copy.recipient, dataset.recipients)
    return replace(download, notes=notes + download.notes)


def export_dataset(store: Store, tenant: str, request: ExportDatasetRequest) -> Download:
    """Write a dataset with its controls, which `request.disclose_controls` must confirm."""
    dataset = store.get(tenant, pb.Dataset, request.dataset_id)
    if not request.disclose_controls:
        raise PreconditionError(
            "An export holds the controls, and no model that is trained on it can be convicted. "
            "To share the data, save a release. To go on, confirm with `disclose_controls`.",
            reason="DISCLOSURE_NOT_CONFIRMED",
        )
    _, writer = _choose_writer(dataset, request.format)
    rows = DatasetFiles(store.files, dataset.id).load_rows(dataset).is_present
    writer.check(store, dataset.id, dataset.members + dataset.controls)
    download = writer.write(store, dataset.id, rows)
    return replace(download, notes=[_EXPORT_NOTE, *download.notes])


def _choose_writer(
    dataset: pb.Dataset, requested_format: FileFormat
) -> tuple[FileFormat, _FormatWriter]:
    if dataset.schema.features[0].shape:
        writers = _ARRAY_WRITERS | (_PHOTO_DIRECTORY_WRITERS if dataset.has_photos else {})
        error_message = "Array data is written as NPZ, or as a directory if it has photo files."
    elif dataset.has_photos:
        writers = _PHOTO_WRITERS
        error_message = "Photos are written as a directory, or as Parquet."
    else:
        writers = _DOCUMENT_WRITERS if dataset.has_documents else _TABLE_WRITERS
        error_message = "A table is written as Parquet, CSV, TSV, JSON Lines or Excel."
    file_format = requested_format or next(iter(writers))
    require_valid_input(file_format in writers, error_message)
    return file_format, writers[file_format]
