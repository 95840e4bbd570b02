"""This module parses uploaded files, and seals or registers them as datasets.

Sealing draws the controls of one file. Registration takes the owner's own split.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mefa.v1 import datasets_pb2 as pb
from mefa.v1 import jobs_pb2
from mefa.v1.fingerprints_pb2 import RegisterHeader, SealDatasetResponse, SealHeader
from mefa_server import limits
from mefa_server.data.readers.base import InputFormat, ReadOptions, open_table_entry
from mefa_server.data.reading import read_uploads
from mefa_server.data.table import NO_LABEL, Table
from mefa_server.datasets.cohorts import RankingRequiredError, count_units_to_withhold
from mefa_server.datasets.files import (
    DatasetFiles,
    save_dataset_photos,
    save_spellings,
)
from mefa_server.datasets.photo_reading import UploadedPhotos, read_photos
from mefa_server.datasets.transaction import VersionTransaction
from mefa_server.errors import InvalidInputError
from mefa_server.formats import archive
from mefa_server.formats.datasets import PENDING_UPLOAD_FILE, Upload
from mefa_server.jobs import lifecycle
from mefa_server.jobs.sandbox import ResourceLimits, limit_resources
from mefa_server.limits import validate_name
from mefa_server.stats.arrays import Bools
from mefa_server.storage.catalogue import Catalogue, IdempotencyKey, generate_id
from mefa_server.storage.store import Store

_FORMATS: dict[pb.FileFormat.ValueType, InputFormat] = {
    pb.FILE_FORMAT_DELIMITED: "delimited",
    pb.FILE_FORMAT_PARQUET: "parquet",
    pb.FILE_FORMAT_PARQUET_FOLDER: "parquet folder",
    pb.FILE_FORMAT_FEATHER: "feather",
    pb.FILE_FORMAT_JSON_LINES: "json lines",
    pb.FILE_FORMAT_EXCEL: "excel",
    pb.FILE_FORMAT_NPZ: "npz",
    pb.FILE_FORMAT_PHOTO_FOLDER: "photo folder",
    pb.FILE_FORMAT_DOCUMENT_FOLDER: "document folder",
}

UploadedFile = tuple[pb.Source, pa.NativeFile]


@dataclass(frozen=True)
class ParsedUpload:
    """The records that were read from one or two uploaded files."""

    table: Table  # The members come first, followed by the rows of any second file.
    member_count: int
    photos: UploadedPhotos | None = None


def get_upload_limit(header: Any) -> int:
    """Return the maximum size in bytes of the upload that `header` describes."""
    source = header.source if hasattr(header, "source") else header.members
    return limits.MAX_PHOTO_UPLOAD_BYTES if _has_photos(source) else limits.MAX_UPLOAD_BYTES


def read_uploaded_files(
    files: list[UploadedFile], others: str = "controls", min_records: int = limits.MIN_RECORDS
) -> ParsedUpload:
    """Parse `files` under memory and time limits that grow with their size.

    `others` is the term that error messages use for the records of the second file.
    """
    sides = [
        (data, replace(_build_read_options(source, others), min_records=min_records))
        for source, data in files
    ]
    total_bytes = sum(data.size() for _, data in files)
    resource_limits = ResourceLimits(
        memory_bytes=limits.READING_BYTES + total_bytes * limits.READING_BYTES_PER_BYTE,
        cpu_seconds=limits.READING_SECONDS + total_bytes * limits.READING_SECONDS_PER_BYTE,
    )
    with limit_resources(resource_limits):
        if any(_has_photos(source) for source, _ in files):
            return ParsedUpload(*read_photos(sides))
        return ParsedUpload(*read_uploads(sides))


def hash_file(data: pa.NativeFile) -> bytes:
    """Return the SHA-256 of `data`."""
    return hashlib.file_digest(data.get_stream(0, data.size()), "sha256").digest()


def _has_photos(source: pb.Source) -> bool:
    return source.format == pb.FILE_FORMAT_PHOTO_FOLDER or bool(source.photos)


def _build_read_options(source: pb.Source, others: str) -> ReadOptions:
    if source.format not in _FORMATS:
        names = ", ".join(map(pb.FileFormat.Name, _FORMATS))
        raise InvalidInputError(f"`format` must be one of {names}, got {source.format}.")
    label = source.WhichOneof("label")
    return ReadOptions(
        format=_FORMATS[source.format],
        file_name=validate_name(source.file_name),
        label=getattr(source, label) if label else None,
        exclude=tuple(source.exclude),
        header=source.header if source.HasField("header") else None,
        names=tuple(source.names),
        separator=source.separator,
        decimal=source.decimal,
        encoding=source.encoding,
        sheet=source.sheet,
        photos=validate_name(source.photos),
        others_name=others,
    )


def seal_dataset(
    store: Store, tenant: str, header: SealHeader, data: pa.NativeFile
) -> SealDatasetResponse:
    """Store `data` as a dataset, and withhold a random part of its new records as controls.

    If the records must be ranked first, the response has the job that does so. A retry with the
    same request id returns the dataset or the job of the first attempt.
    """
    digest = hash_file(data)
    key = IdempotencyKey(header.request_id, header.SerializeToString() + digest)

    def create_resource() -> Any:
        records = read_uploaded_files(files := [(header.source, data)])
        usable_count = int(np.count_nonzero(_get_usable_mask(records.table)))
        upload = replace(
            _describe_upload(header, records, pb.BASIS_SEALED, files, [digest]),
            share=_get_withhold_share(header, usable_count),
            targeted=header.targeted if header.HasField("targeted") else None,
        )
        with store.stage_directories(dataset_id := generate_id(pb.Dataset)):
            transaction = _create_transaction(store, tenant, dataset_id, records, upload)
            with suppress(RankingRequiredError):
                return replace(transaction, key=key).run()
            job = lifecycle.create_job(jobs_pb2.JOB_KIND_SEALING, dataset_id, dataset_id)
            return _submit_upload_job(store, tenant, job, records, upload, key)

    def find_or_create_resource() -> Any:
        return store.create_idempotently(tenant, pb.Dataset, key, create_resource)

    resource = store.create_idempotently(tenant, jobs_pb2.Job, key, find_or_create_resource)
    if isinstance(resource, pb.Dataset):
        return SealDatasetResponse(dataset=resource)
    return SealDatasetResponse(job=resource)


def register_dataset(
    store: Store,
    tenant: str,
    header: RegisterHeader,
    members: pa.NativeFile,
    controls: pa.NativeFile,
) -> jobs_pb2.Job:
    """Store the owner's `members` and `controls` as a dataset, and return the registration job.

    The job checks the controls. Without controls, it has already succeeded when it is returned.
    """
    digests = hash_file(members), hash_file(controls)
    key = IdempotencyKey(header.request_id, header.SerializeToString() + b"".join(digests))

    def create_resource() -> jobs_pb2.Job:
        files = [(header.members, members), (header.controls, controls)]
        if not header.HasField("controls"):
            if header.random_split or controls.size():
                raise InvalidInputError(
                    "random_split=True needs `controls`. Send them with their format."
                )
            del files[1]
        records = read_uploaded_files(files)
        is_control, basis = _get_roles_and_basis(header, records)
        upload = _describe_upload(header, records, basis, files, digests)
        upload, dataset_id = replace(upload, is_control=is_control), generate_id(pb.Dataset)
        job = lifecycle.create_job(jobs_pb2.JOB_KIND_REGISTRATION, dataset_id, dataset_id)

        def complete_job(catalogue: Catalogue, dataset: pb.Dataset) -> None:
            lifecycle.submit_job(catalogue, job, pb.Dataset(), key)
            lifecycle.complete_job_with_dataset(catalogue, job, dataset.id)

        with store.stage_directories(dataset_id):
            if basis == pb.BASIS_NO_CONTROLS:
                transaction = _create_transaction(store, tenant, dataset_id, records, upload)
                replace(transaction, on_commit=complete_job).run()
                return job
            return _submit_upload_job(store, tenant, job, records, upload, key)

    return store.create_idempotently(tenant, jobs_pb2.Job, key, create_resource)


def _submit_upload_job(
    store: Store,
    tenant: str,
    job: jobs_pb2.Job,
    records: ParsedUpload,
    upload: Upload,
    key: IdempotencyKey,
) -> jobs_pb2.Job:
    """Store the upload in the staged directory of the job's dataset, and queue `job`."""
    _store_records(store, job.resource_id, records)
    store.files.put(job.resource_id, PENDING_UPLOAD_FILE, archive.dump(upload))
    with store.write(tenant) as catalogue:
        lifecycle.submit_job(catalogue, job, pb.Dataset(), key)
    return job


def _create_transaction(
    store: Store, tenant: str, dataset_id: str, records: ParsedUpload, upload: Upload
) -> VersionTransaction:
    return VersionTransaction(
        store=store,
        tenant=tenant,
        dataset_id=dataset_id,
        table=records.table.arrow,
        upload=upload,
        transaction=partial(store.write, tenant),
        prepare_version=lambda version: _store_records(store, dataset_id, records),
    )


def _store_records(store: Store, dataset_id: str, records: ParsedUpload) -> None:
    DatasetFiles(store.files, dataset_id).write_table(records.table.arrow)
    save_spellings(store.files, dataset_id, records.table.original_text)
    if photos := records.photos:
        save_dataset_photos(store.files, dataset_id, photos.listing, photos.read)


def _get_usable_mask(table: Table) -> Bools:
    return table.y != NO_LABEL if table.label else np.ones(len(table.y), bool)


def _get_roles_and_basis(
    header: RegisterHeader, records: ParsedUpload
) -> tuple[Bools, pb.Basis.ValueType]:
    is_control = np.arange(len(records.table.y)) >= records.member_count
    if not header.HasField("controls"):
        return is_control, pb.BASIS_NO_CONTROLS
    labelled = is_control[_get_usable_mask(records.table)]
    if min(labelled.sum(), (~labelled).sum()) < limits.MIN_CONTROLS:
        raise InvalidInputError(
            f"There are {(~labelled).sum()} labelled members and {labelled.sum()} controls; "
            f"each needs at least {limits.MIN_CONTROLS}."
        )
    return is_control, pb.BASIS_DECLARED if header.random_split else pb.BASIS_UNDECLARED


def _get_withhold_share(header: SealHeader, record_count: int) -> float | None:
    """Return the share that `header` asks to withhold, or None for the default."""
    match header.WhichOneof("withhold"):
        case "count":
            share, control_count = header.count / record_count, header.count
        case "fraction" if 0 < header.fraction <= 0.5:
            share = header.fraction
            control_count = count_units_to_withhold(record_count, share)
        case "fraction":
            raise InvalidInputError(
                f"A fraction for `withhold` must be in (0, 0.5], got {header.fraction:g}. For "
                "10%, pass 0.1."
            )
        case _:
            return None
    if not limits.MIN_CONTROLS <= control_count <= record_count // 2:
        raise InvalidInputError(
            f"`withhold` must select at least {limits.MIN_CONTROLS} records and at most half of "
            f"them, got {control_count:,} of {record_count:,}."
        )
    return share


def _describe_upload(
    header: SealHeader | RegisterHeader,
    records: ParsedUpload,
    basis: int,
    files: list[UploadedFile],
    digests: Sequence[bytes],
) -> Upload:
    table = records.table
    sources = [
        pb.SourceFile(
            sha256=(hash_file(open_table_entry(data)) if source.photos else digest).hex(),
            path_sha256=validate_name(source.path_sha256),
        )
        for (source, data), digest in zip(files, digests, strict=False)
    ]
    return Upload(
        name=validate_name(header.name),
        file_name=validate_name(files[0][0].file_name),
        label=table.label,
        exclude=table.excluded,
        key=header.key,
        group=header.group,
        new_records=header.new_records,
        basis=basis,
        sources=[each.SerializeToString() for each in sources],
        notes=list(table.notes),
        photos=records.photos.listing if records.photos else None,
    )
