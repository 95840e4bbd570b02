"""Opens and verifies a dataset's commitment, revealing only the queried cells."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mefa.v1.datasets_pb2 import Dataset, Schema
from mefa_server.audits.session import AuditSession
from mefa_server.datasets.files import CohortFiles, DatasetFiles, read_arrow, serialize_arrow
from mefa_server.datasets.schemas import get_used_column_names
from mefa_server.evidence.bundle import Bundle, verify_condition
from mefa_server.formats import commitment
from mefa_server.formats.cohorts import Tracing
from mefa_server.formats.commitment import CohortStatement, ColumnStatement
from mefa_server.formats.datasets import ABSENT
from mefa_server.formats.evidence import SKIPPED_FILE, OpenedCohort, OpenedTable, Opening
from mefa_server.formats.fingerprints import FingerprintArrays, PoolMetadata
from mefa_server.stats.arrays import Bools, Ints, Labels
from mefa_server.stats.query_order import QueryPlan
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task

_COMMITMENT_MISMATCH = "a record, label or role is not the one committed to"


def create_cell_opening(store: Store, dataset: Dataset, session: AuditSession) -> Opening:
    """Open the dataset's commitment for the records that the session's audit has reached."""
    stored = DatasetFiles(store.files, dataset.id).load_parts(dataset)
    files = CohortFiles(store.files)
    pool_metadata = session.loaded.pool_metadata
    audit = session.audit
    plan = session.response_buffer.sequential_test.plan
    reached, cohorts = plan.order.records[: plan.get_planned_size(audit.result.queries)], []
    for cohort_index, (part, cohort_statement) in enumerate(
        zip(stored.parts, stored.statement.cohorts, strict=True)
    ):
        roles = files.load_roles(part.cohort_id)
        records = reached[pool_metadata.cohorts[reached] == cohort_index]
        table, key = roles.to_table(), roles.derive_salt_key(part.cohort_id)
        leaves = commitment.compute_table_leaves(table, key)
        opened_roles = _open_table(
            table, leaves, key, pool_metadata.indices[records], table.column_names
        )
        layer_ids = {
            c.root: each for c, each in zip(cohort_statement.columns, part.layer_ids, strict=True)
        }
        sent = pool_metadata.indices[records[~(plan.is_missing | session.skipped)[records]]]
        layers = []
        for root, columns in _group_columns_by_root(
            cohort_statement, session.loaded.fingerprint.schema
        ).items():
            layer_id, revealed_columns = layer_ids[root], [each.stored_name for each in columns]
            values, leaves = files.load_values(layer_id), files.load_leaves(layer_id).leaves
            layers.append(
                _open_table(values, leaves, roles.derive_salt_key(layer_id), sent, revealed_columns)
            )
        tracing = pool_metadata.tracings[cohort_index] if audit.recipients else None
        cohorts.append(OpenedCohort(part.presence, tracing, opened_roles, layers))
    return Opening(stored.statement, cohorts, pool_metadata.cohorts, pool_metadata.indices)


def _group_columns_by_root(
    cohort: CohortStatement, schema: Schema
) -> dict[str, list[ColumnStatement]]:
    """Group the columns that `schema` uses by the root hash of their committed table."""
    columns_by_name = {c.name: c for c in cohort.columns}
    columns_by_root = dict[str, list[ColumnStatement]]()
    for name in get_used_column_names(schema):
        columns_by_root.setdefault(columns_by_name[name].root, []).append(columns_by_name[name])
    return columns_by_root


def _open_table(
    table: pa.Table, leaves: bytes, key: bytes, row_indices: Ints, revealed_columns: list[str]
) -> OpenedTable:
    """Reveal `revealed_columns` of the rows `row_indices`, and hash their other cells."""
    is_open, rows = np.isin(table.column_names, revealed_columns), table.take(row_indices)
    salts = commitment.derive_salts(key, row_indices, table.num_columns)
    return OpenedTable(
        commitment.describe_columns(table.schema),
        leaves,
        serialize_arrow(rows.select(np.flatnonzero(is_open).tolist())),
        salts[:, is_open],
        commitment.compute_cell_digests(
            rows.select(np.flatnonzero(~is_open).tolist()), salts[:, ~is_open]
        ),
    )


def verify_cell_opening(bundle: Bundle, opening: Opening) -> tuple[PoolMetadata, FingerprintArrays]:
    """Verify `opening` and the bundle's queries against the commitment.

    Returns:
        The pool metadata, with the roles and labels of the queried records, and the fingerprint's
        arrays with `cohorts` and `is_missing` taken from the opening.

    Raises:
        PreconditionError: The bundle does not match the commitment.
    """
    statement, cohorts, row_indices = opening.statement, opening.pool_cohorts, opening.pool_indices
    verify_condition(
        statement.compute_commitment() == bundle.commitment,
        "its records are not the ones committed to",
    )
    verify_condition(
        len(opening.cohorts) == len(statement.cohorts) > cohorts.max() >= cohorts.min() >= 0
        and row_indices.min() >= 0
        and len(np.unique(np.stack([cohorts, row_indices]), axis=1)[0]) == len(row_indices),
        "it counts a record twice",
    )
    _check_late_columns(bundle, statement)
    is_missing, is_control = np.zeros((2, len(row_indices)), bool)
    units, lineup_status = np.zeros((2, len(row_indices)), np.int64)
    labels = np.zeros(len(row_indices), type(create_task(bundle.fingerprint.schema).no_label))
    for cohort_index, (opened, cohort_statement) in enumerate(
        zip(opening.cohorts, statement.cohorts, strict=True)
    ):
        presence = opened.presence.astype(np.int8)
        verify_condition(
            commitment.compute_digest(presence.tobytes()) == cohort_statement.presence,
            _COMMITMENT_MISMATCH,
        )
        verify_condition(
            not bundle.audit.recipients
            or (
                opened.tracing
                and len(opened.tracing.key) == commitment.DIGEST_BYTES
                and opened.tracing.compute_digest() == cohort_statement.tracing
            ),
            "its recipients' key is not the one committed to",
        )
        is_missing[cohorts == cohort_index] = (
            presence[row_indices[cohorts == cohort_index]] == ABSENT
        )
    # These are changed and erased records. They need no proof, because they only weaken a test.
    if bundle.arrays.is_missing is not None:
        is_missing |= bundle.arrays.is_missing
    plan = QueryPlan(bundle.get_query_order(len(row_indices)), cohorts, is_missing, is_missing)
    reached = plan.order.records[: plan.get_planned_size(bundle.audit.result.queries)]
    sent = reached[~(is_missing | bundle.get_flags(SKIPPED_FILE, len(row_indices)))[reached]]
    is_changed = np.zeros(len(row_indices), bool)
    if bundle.fingerprint.independent_changes and bundle.arrays.is_changed is not None:
        is_changed = bundle.arrays.is_changed
    verify_condition(len(sent) == len(bundle.queries), _COMMITMENT_MISMATCH)
    for cohort_index, (opened, cohort_statement) in enumerate(
        zip(opening.cohorts, statement.cohorts, strict=True)
    ):
        records = reached[cohorts[reached] == cohort_index]
        is_in_cohort = cohorts[sent] == cohort_index
        roles = _verify_opened_table(opened.roles, cohort_statement.roles, row_indices[records])
        is_control[records], units[records] = roles["control"], roles["unit"]
        lineup_status[records] = roles["standing"]
        labels[sent[is_in_cohort]] = _check_queries(
            bundle,
            opened,
            cohort_statement,
            row_indices[sent],
            is_in_cohort,
            is_changed[sent[is_in_cohort]],
        )
    pool_metadata = PoolMetadata(
        [""] * len(opening.cohorts),
        [each.tracing or Tracing(b"", []) for each in opening.cohorts],
        [len(each.presence) for each in opening.cohorts],
        cohorts=cohorts,
        indices=row_indices,
        units=units,
        labels=labels,
        is_control=is_control,
        lineup_status=lineup_status,
        is_missing=is_missing,
    )
    return pool_metadata, replace(bundle.arrays, cohorts=cohorts, is_missing=is_missing)


def _check_late_columns(bundle: Bundle, statement: commitment.Statement) -> None:
    fingerprint = bundle.fingerprint
    used = (
        _group_columns_by_root(cohort, fingerprint.schema).values() for cohort in statement.cohorts
    )
    late = {c.name for layers in used for columns in layers for c in columns if c.is_late}
    undeclared = late - set(fingerprint.independent)
    verify_condition(
        undeclared == set(fingerprint.late_columns), "its basis is not the one committed to"
    )
    bundle.verify_basis(statement.basis)


def _check_queries(
    bundle: Bundle,
    opened: OpenedCohort,
    cohort_statement: CohortStatement,
    row_indices: Ints,
    is_in_cohort: Bools,
    is_changed: Bools,
) -> Labels:
    """Compare one cohort's unchanged queries with its committed values, and return all labels."""
    schema, values = bundle.fingerprint.schema, dict[str, pa.ChunkedArray]()
    for layer, (root, columns) in zip(
        opened.layers, _group_columns_by_root(cohort_statement, schema).items(), strict=True
    ):
        table = _verify_opened_table(layer, root, row_indices[is_in_cohort])
        values |= {column.name: table[column.stored_name] for column in columns}
    task, queries = create_task(schema), bundle.queries.filter(is_in_cohort)
    unchanged = {n: v.filter(~is_changed) for n, v in values.items()}
    masks = bundle.fingerprint.masks
    verify_condition(
        task.verify_queries(queries.filter(~is_changed), unchanged, masks), _COMMITMENT_MISMATCH
    )
    return task.extract_labels(values, np.ones(len(queries), bool))


def _verify_opened_table(opened: OpenedTable, root: str, row_indices: Ints) -> pa.Table:
    """Verify that `opened` matches `row_indices` of the table `root`, and return its values."""
    values = read_arrow(opened.values)
    values.validate(full=True)
    revealed_heading = commitment.describe_columns(values.schema)
    is_open = np.array([column in revealed_heading for column in opened.column_types])
    digests = np.empty((len(row_indices), len(is_open), commitment.DIGEST_BYTES), np.uint8)
    digests[:, is_open] = commitment.compute_cell_digests(values, opened.salts)
    digests[:, ~is_open] = opened.unopened_digests
    all_leaves = np.frombuffer(opened.leaves, np.uint8).reshape(-1, commitment.DIGEST_BYTES)
    verify_condition(
        commitment.compute_root(opened.column_types, opened.leaves) == root
        and [column for column in opened.column_types if column in revealed_heading]
        == revealed_heading
        and opened.salts.shape[2:] == (commitment.SALT_BYTES,)
        and commitment.compute_leaves(digests) == all_leaves[row_indices].tobytes(),
        _COMMITMENT_MISMATCH,
    )
    return values
