"""Opens and verifies a commitment of store format 2, which has one hash per record."""

import hashlib
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.audits.session import AuditSession
from mefa_server.data.table import decode_dictionary
from mefa_server.datasets.files import read_arrow, serialize_arrow
from mefa_server.evidence.bundle import Bundle, verify_condition
from mefa_server.formats import archive, format_2
from mefa_server.formats.cohorts import Tracing
from mefa_server.formats.evidence import SKIPPED_FILE
from mefa_server.formats.fingerprints import FingerprintArrays, PoolMetadata
from mefa_server.methods.calibrated.sequential import CalibratedTest
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task


def create_record_opening(
    store: Store, dataset: Dataset, session: AuditSession
) -> format_2.Opening:
    """Open a format 2 commitment for the records that the session's audit has sent.

    A format 2 dataset has one cohort, whose pool is also the pool of its fingerprints.
    """
    split = archive.load(store.files.get(dataset.id, format_2.SPLIT_FILE), format_2.Split)
    sequential_test = session.response_buffer.sequential_test
    [tracing] = session.loaded.pool_metadata.tracings
    records = session.get_sent_records()
    rows, is_trace = split.pool_rows[records], bool(session.audit.recipients)
    features = b""
    if session.loaded.fingerprint.masks:
        pool = read_arrow(store.files.get(dataset.id, format_2.POOL_FILE)).take(records)
        features = serialize_arrow(
            pa.table([decode_dictionary(column) for column in pool.columns], pool.column_names)
        )
    return format_2.Opening(
        rows,
        split.labels[rows],
        split.is_control[rows],
        split.salts[records],
        split.leaves,
        dataset.basis,
        hashlib.sha256(tracing.key).digest(),
        tracing.key if is_trace else b"",
        tracing.spellings if is_trace else [],
        sequential_test.control_share if isinstance(sequential_test, CalibratedTest) else None,
        features,
    )


def verify_record_opening(bundle: Bundle) -> tuple[PoolMetadata, FingerprintArrays]:
    """Verify the bundle's format 2 opening and its queries against the commitment.

    Returns:
        The pool metadata, with the roles and labels of the queried records, and the fingerprint's
        arrays with `control_share` taken from the opening.

    Raises:
        PreconditionError: The bundle does not match the commitment.
    """
    opening = archive.load(bundle.files[format_2.OPENING_FILE], format_2.Opening)
    audit = bundle.audit
    schema = bundle.fingerprint.schema
    root = format_2.compute_root(opening.leaves, opening.basis, schema, opening.tracing_digest)
    verify_condition(root == bundle.commitment, "its records are not the ones committed to")
    verify_condition(not bundle.fingerprint.late_columns, "its basis is not the one committed to")
    bundle.verify_basis(opening.basis)
    verify_condition(
        not audit.recipients
        or hashlib.sha256(opening.tracing_key).digest() == opening.tracing_digest,
        "its recipients' key is not the one committed to",
    )
    pool_leaves = np.frombuffer(opening.leaves, np.uint8).reshape(-1, format_2.HASH_BYTES)
    records = bundle.get_query_order(len(pool_leaves)).records[: audit.result.queries]
    arrays = bundle.arrays
    records = records[~bundle.get_flags(SKIPPED_FILE, len(pool_leaves))[records]]
    features = read_arrow(opening.features) if opening.features else bundle.queries
    committed = dict(zip(features.column_names, features.columns, strict=True))
    verify_condition(
        features.column_names == bundle.queries.column_names
        and create_task(bundle.fingerprint.schema).verify_queries(
            bundle.queries, committed, bundle.fingerprint.masks
        ),
        "its queries are not the records committed to",
    )
    opened_leaves = format_2.compute_leaves(
        features, opening.rows, opening.labels, opening.is_control, opening.salts
    )
    verify_condition(
        opened_leaves == pool_leaves[records].tobytes(),
        "a record, label or role is not the one committed to",
    )
    verify_condition(
        not any(
            np.any(array) for array in (arrays.cohorts, arrays.is_missing) if array is not None
        ),
        "it leaves out records that were committed to",
    )
    units, labels, zeros = np.zeros((3, len(pool_leaves)), np.int64)
    is_control = np.zeros(len(pool_leaves), bool)
    units[records], labels[records] = opening.rows, opening.labels
    is_control[records] = opening.is_control
    spellings = list(audit.recipients) if opening.spellings is None else opening.spellings
    pool_metadata = PoolMetadata(
        [""],
        [Tracing(opening.tracing_key, spellings)],
        [len(pool_leaves)],
        cohorts=zeros,
        indices=np.arange(len(pool_leaves)),
        units=units,
        labels=labels,
        is_control=is_control,
        lineup_status=zeros,
        is_missing=zeros > 0,
    )
    return pool_metadata, replace(arrays, control_share=opening.control_share)
