"""This module implements the registration job, which accepts or rejects supplied controls."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import Dataset, Schema
from mefa_server.data.encoding import fit_encoding
from mefa_server.data.record_kinds import PhotoReader
from mefa_server.datasets.files import DatasetFiles, StoredPhotos
from mefa_server.datasets.schemas import get_feature_names, get_image_shape
from mefa_server.datasets.transaction import VersionTransaction
from mefa_server.datasets.versions import VersionPlan
from mefa_server.formats import archive
from mefa_server.formats.datasets import PENDING_UPLOAD_FILE, Upload
from mefa_server.jobs import lifecycle
from mefa_server.jobs.execution import JobContext
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Bools, Ints, draw_pool_rows
from mefa_server.storage.catalogue import Catalogue
from mefa_server.tasks import create_labelled_task
from mefa_server.tasks.controls_check import check_controls


def load_pending_upload(context: JobContext) -> VersionTransaction:
    """Return the transaction that stores the job's upload as a dataset, and completes the job."""
    store, dataset_id = context.store, context.job.resource_id
    return VersionTransaction(
        store=store,
        tenant=context.tenant,
        dataset_id=dataset_id,
        table=DatasetFiles(store.files, dataset_id).read_columns(),
        upload=archive.load(store.files.get(dataset_id, PENDING_UPLOAD_FILE), Upload),
        transaction=context.write_with_lease,
        prepare_version=lambda version: None,
        on_commit=partial(_finish_job, context),
    )


def check_registration(context: JobContext) -> None:
    """Check a pending upload's controls, and store it as a dataset if they pass."""
    pending = load_pending_upload(context)
    assert pending.upload.is_control is not None
    check = partial(
        _check_new_controls, context, pending.table, pending.upload.is_control, checked_counts=[]
    )
    replace(pending, prepare_version=check).run()


def _finish_job(context: JobContext, catalogue: Catalogue, dataset: Dataset) -> None:
    catalogue.mark_as_garbage(context.job.resource_id, PENDING_UPLOAD_FILE)
    lifecycle.complete_job_with_dataset(catalogue, context.job, dataset.id)


def _check_new_controls(
    context: JobContext,
    table: pa.Table,
    is_control: Bools,
    version: VersionPlan,
    checked_counts: list[int],
) -> None:
    """Check the controls among the new records of `version`.

    The other records were checked earlier, and may have a different share withheld.
    `checked_counts` holds the row counts that were already checked, so that replanning does not
    repeat a check.
    """
    if version.rows_to_check is None or len(version.rows_to_check) in checked_counts:
        return  # Repeating the check would give a valid split another chance to fail.
    checked_counts.append(len(version.rows_to_check))
    is_new = np.isin(np.arange(len(table)), version.rows_to_check)
    rows = draw_pool_rows(is_new, is_control, context.rng)
    schema = version.dataset.schema
    directories = [version.dataset.id] * version.dataset.has_photos
    read_photo = StoredPhotos(context.store.files, directories).read
    pool, task = _build_pool(table, schema, rows, read_photo), create_labelled_task(schema)
    check_controls(task, pool, is_control[rows], context.rng, context.run)


def _build_pool(table: pa.Table, schema: Schema, rows: Ints, read_photo: PhotoReader) -> Pool:
    features = table.select(get_feature_names(schema)).take(rows).combine_chunks()
    x = fit_encoding(features)[0].encode(features, read_photo)
    if not schema.label.name:
        return Pool(x, np.zeros(len(rows), np.int64), 1, get_image_shape(schema))
    labels = create_labelled_task(schema).encode_labels(table[schema.label.name].take(rows))
    return Pool(x, labels, len(schema.classes), get_image_shape(schema))
