"""This module erases records' values from every version and derived file, and keeps their roles.

One transaction marks the records as erased, which stops their use. The files that hold them are
then rewritten, which is idempotent and can be interrupted at any point.
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.evaluation_pb2 import Evaluation
from mefa.v1.fingerprints_pb2 import EraseRecordsRequest, Fingerprint
from mefa.v1.jobs_pb2 import JOB_KIND_EVALUATION, JOB_KIND_FINGERPRINT
from mefa_server import limits
from mefa_server.data.coded_table import MISSING_CODE, CodedColumn, Codes
from mefa_server.data.table import NO_LABEL, blank_rows, drop_outdated_categories, format_values
from mefa_server.datasets.files import CohortFiles, DatasetFiles, read_arrow, write_arrow
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.errors import LimitError, NotFoundError, PreconditionError, require_valid_input
from mefa_server.formats import archive, cohorts, fingerprints, format_2
from mefa_server.formats.cell_codes import compute_column_codes
from mefa_server.formats.cohorts import PENDING_ERASURE_ATTACHMENT, Cohort, Erasure, Layer
from mefa_server.formats.datasets import (
    ROWS_FILE_TEMPLATE,
    SPELLINGS_FILE,
    TABLE_FILE,
    format_dataset_file_name,
)
from mefa_server.formats.fingerprints import ERASED_ATTACHMENT, POOL_METADATA_FILE, PoolMetadata
from mefa_server.formats.store import EVALUATION_REPORT_FILE
from mefa_server.jobs import lifecycle
from mefa_server.linkage.links import normalize_column_name, pair_by_name
from mefa_server.methods.calibrated import is_influence_significant
from mefa_server.stats.arrays import Bools
from mefa_server.stats.reference_statistics import WordStatistics
from mefa_server.storage.catalogue import Catalogue, find_attachments
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store


def erase_records(store: Store, tenant: str, request: EraseRecordsRequest) -> list[str]:
    """Erase the records in `request.keys`, and return notes on what is lost with them.

    Raises:
        InvalidInputError: If `request.keys` is empty, or a key identifies several records.
        LimitError: If `request.keys` has too many values.
        NotFoundError: If no version of the dataset has one of the keys.
        PreconditionError: If the dataset has no key column.
    """
    require_valid_input(request.keys, "`keys` is empty. Give the key of each record to erase.")
    if len(request.keys) > limits.MAX_ERASED_KEYS:
        raise LimitError(
            f"`keys` must have at most {limits.MAX_ERASED_KEYS:,} values, got "
            f"{len(request.keys):,}."
        )
    dataset = store.get(tenant, Dataset, request.dataset_id)
    while True:
        snapshot = CatalogSnapshot.load(store, tenant)
        erasures = _find_records(snapshot, dataset, request.keys)
        with store.write(tenant, is_capped=False) as catalogue:
            catalogue.lock_tenant()
            # A concurrent redraw would have renumbered the records.
            if snapshot.is_current(catalogue):
                notes = _start_erasure(catalogue, snapshot, erasures, request.dry_run)
                break
    if not request.dry_run:
        finish_erasures(store, tenant)
    return notes


def _find_records(
    snapshot: CatalogSnapshot, dataset: Dataset, keys: Sequence[str]
) -> dict[str, Erasure]:
    """Return the records by cohort. Keys that `dataset` lacks are looked up in other versions."""
    if not dataset.key:
        raise PreconditionError(
            f"{format_dataset_title(dataset)} has no `key` by which to name records. Seal its "
            "table again with one. Photos and arrays take no key: to remove some, delete every "
            "version."
        )
    codes = compute_column_codes("", pa.chunked_array([keys], pa.large_string())).get_codes()
    records_by_code: dict[int, set[tuple[str, int]]] = defaultdict(set)
    files = DatasetFiles(snapshot.files, dataset.id)
    rows = files.load_rows(dataset)
    stored_codes = compute_column_codes("", files.read_columns([dataset.key])[0]).get_codes()
    for row in np.flatnonzero(np.isin(stored_codes, codes) & rows.is_present).tolist():
        records_by_code[int(stored_codes[row])].add(
            (rows.cohort_ids[rows.cohorts[row]], int(rows.records[row]))
        )
    if len(remaining_codes := np.setdiff1d(codes, stored_codes[rows.is_present])):
        for code, record in _find_in_indexes(snapshot, dataset, remaining_codes):
            records_by_code[code].add(record)
    unknown_keys = [
        key for key, code in zip(keys, codes.tolist(), strict=True) if not records_by_code[code]
    ]
    if unknown_keys:
        raise NotFoundError(
            f"No version of {format_dataset_title(dataset)} has {format_values(unknown_keys)} in "
            f"{dataset.key!r}. Nothing was erased."
        )
    ambiguous_keys = [
        k for k, code in zip(keys, codes.tolist(), strict=True) if len(records_by_code[code]) > 1
    ]
    require_valid_input(
        not ambiguous_keys,
        f"{format_values(ambiguous_keys)} in {dataset.key!r} has identified several records in "
        "different versions. Erase it from a version that holds it. Nothing was erased.",
    )
    by_cohort = defaultdict(list)
    for [(cohort_id, record_number)] in records_by_code.values():
        by_cohort[cohort_id].append(record_number)
    return {each: Erasure(np.unique(records), codes) for each, records in by_cohort.items()}


def _find_in_indexes(
    snapshot: CatalogSnapshot, dataset: Dataset, codes: Codes
) -> list[tuple[int, tuple[str, int]]]:
    """Return (key code, (cohort id, record)) for each occurrence of `codes` in an index.

    Indexes also contain the keys of erased records, and of records in deleted versions.
    """
    versions = [dataset, *snapshot.find_datasets_by_name(dataset.name)]
    key_names, version_ids = {v.key for v in versions if v.key}, {v.id for v in versions}
    matches = []
    for cohort in (c for c in snapshot.cohorts.values() if version_ids & c.holders.keys()):
        for layer in (each for each in snapshot.list_layers(cohort.id) if each.has_index):
            index = snapshot.cohort_files.load_index(layer.id)
            names = pair_by_name([each.name for each in index.columns], list(key_names))
            for stored in (each.get_codes() for each in index.columns if each.name in names):
                rows = np.flatnonzero(np.isin(stored, codes)).tolist()
                matches += [(int(stored[n]), (cohort.id, int(index.records[n]))) for n in rows]
    return matches


def _start_erasure(
    catalogue: Catalogue, snapshot: CatalogSnapshot, erasures: dict[str, Erasure], dry_run: bool
) -> list[str]:
    datasets = snapshot.list_cohort_datasets(erasures)
    fingerprints = {
        fingerprint.id: is_erased
        for dataset in datasets
        for fingerprint in catalogue.list_resources(Fingerprint, dataset_id=dataset.id)
        if (is_erased := _find_in_pool(snapshot.files, fingerprint.id, erasures)).any()
    }
    audits = [
        each for each in catalogue.list_resources(Audit) if each.fingerprint_id in fingerprints
    ]
    influence_count = sum(
        is_influence_significant(audit)
        for dataset in datasets
        for audit in catalogue.list_resources(Audit, dataset_id=dataset.id)
    )
    if not dry_run:
        for cohort_id, erasure in erasures.items():
            _mark_erased(catalogue, catalogue.get(Cohort, cohort_id), erasure)
        for fingerprint_id, is_erased in fingerprints.items():
            catalogue.add_flags(fingerprint_id, ERASED_ATTACHMENT, is_erased)
        for audit in (each for each in audits if each.unanswered):
            # Incrementing the version makes open streams reload the audit and the flags.
            catalogue.update(catalogue.get(Audit, audit.id, lock=True))
        for dataset in datasets:
            lifecycle.cancel_dataset_jobs(catalogue, dataset.id, [JOB_KIND_FINGERPRINT])
    record_count = sum(len(each.records) for each in erasures.values())
    notes = [
        f"The values of {record_count:,} records go from {len(datasets):,} versions. Their keys, "
        "groups and roles stay. Releases, bundles and backups that were already made still have "
        "the values."
    ]
    if fingerprints:
        notes.append(
            f"{len(fingerprints):,} fingerprints skip them from now on, and their reference "
            "models can no longer be downloaded."
        )
    if influence_count:
        notes.append(
            f"{influence_count:,} verdicts rest on the influence test, which reads every record. "
            "They keep their result and report, but can no longer export evidence."
        )
    if audits:
        notes.append(
            f"Any of their {len(audits):,} audits that sent such a record keeps its result and "
            "report, but can no longer export evidence."
        )
    return notes


def _find_in_pool(files: FileStore, fingerprint_id: str, erasures: dict[str, Erasure]) -> Bools:
    pool_metadata = archive.load(files.get(fingerprint_id, POOL_METADATA_FILE), PoolMetadata)
    cohort_flags = [
        np.isin(CohortFiles(files).load_roles(cohort_id).pool_records, erasures[cohort_id].records)
        if cohort_id in erasures
        else np.zeros(pool_size, bool)
        for cohort_id, pool_size in zip(
            pool_metadata.cohort_ids, pool_metadata.pool_sizes, strict=True
        )
    ]
    return pool_metadata.gather_flags(cohort_flags)


def _mark_erased(catalogue: Catalogue, cohort: Cohort, erasure: Erasure) -> None:
    cohort.erased += np.setdiff1d(erasure.records, cohort.erased).tolist()
    if cohort.has_undisclosed_roles:
        cohort.predisclosure_erasure_count = len(cohort.erased)
    catalogue.update(cohort)
    catalogue.add_attachment(
        cohort.id, PENDING_ERASURE_ATTACHMENT.format(secrets.token_hex(8)), archive.dump(erasure)
    )


def finish_erasures(store: Store, tenant: str | None = None) -> None:
    """Rewrite the files for the pending erasures of `tenant`, or of all tenants.

    No row changes its index, so a file that is read concurrently stays aligned with all others.
    Each resource is rewritten under the tenant's lock, so that two erasures cannot undo each other.
    """
    with store.database.read() as connection:
        pending = find_attachments(connection, PENDING_ERASURE_ATTACHMENT.format(""))
    for row in (each for each in pending if tenant in (None, each.tenant)):
        with suppress(NotFoundError):  # The cohort was deleted with all its files.
            _finish_erasure(store, row.tenant, row.id, row.name)
    if pending:
        store.try_sweep()
        store.database.truncate_write_ahead_log()


def _finish_erasure(store: Store, tenant: str, cohort_id: str, name: str) -> None:
    with store.read(tenant) as catalogue:
        cohort = catalogue.get(Cohort, cohort_id)
        attachments = catalogue.list_attachments(cohort_id, name)
    for erasure in (archive.load(each, Erasure) for each in attachments):
        identifiers = {cohort.group}
        for dataset_id in cohort.holders:
            with suppress(NotFoundError), store.write(tenant, is_capped=False) as catalogue:
                catalogue.lock_tenant()
                dataset = catalogue.get(Dataset, dataset_id, lock=True)
                identifiers |= {dataset.key, dataset.group}
                _rewrite_dataset(catalogue, store.files, dataset, cohort_id, erasure)
        with store.write(tenant, is_capped=False) as catalogue:
            catalogue.lock_tenant()
            catalogue.get(Cohort, cohort_id)
            for layer in catalogue.list_resources(Layer, parent_id=cohort_id):
                _rewrite_layer(
                    store.files, layer, erasure, set(map(normalize_column_name, identifiers))
                )
                # A backup copies a resource again if its version changes.
                catalogue.update(layer)
            catalogue.delete_attachment(cohort_id, name)


def _rewrite_dataset(
    catalogue: Catalogue, files: FileStore, dataset: Dataset, cohort_id: str, erasure: Erasure
) -> None:
    dataset_files = DatasetFiles(files, dataset.id)
    rows = dataset_files.load_rows(dataset)
    is_in_cohort = rows.cohorts == rows.cohort_ids.index(cohort_id)
    is_target = is_in_cohort & np.isin(rows.records, erasure.records)
    if dataset.key:  # Rows that were identical before they had a key share a record.
        codes = compute_column_codes("", dataset_files.read_columns([dataset.key])[0]).get_codes()
        is_named = np.isin(codes, erasure.key_codes) | ~rows.is_present
        is_target &= is_named | ~np.isin(rows.records, rows.records[is_target & is_named])
    if is_target.any():
        is_erased = is_target | ~rows.is_present
        labels = np.where(is_erased, NO_LABEL, rows.labels).astype(rows.labels.dtype)
        rows = replace(rows, labels=labels, is_erased=is_erased)
        # The rows are marked as erased before their values are blanked.
        files.put(
            dataset.id, format_dataset_file_name(dataset, ROWS_FILE_TEMPLATE), archive.dump(rows)
        )
        for name in (TABLE_FILE, SPELLINGS_FILE):
            _blank_file(files, dataset.id, name, is_erased)
        _rewrite_format_2(files, dataset.id, is_erased)
        dataset.members, dataset.erased_rows = int(rows.is_released.sum()), int(is_erased.sum())
        dataset.controls = len(is_erased) - dataset.members - dataset.erased_rows
        catalogue.update(dataset)
    if (is_target & ~rows.is_withheld).any():  # Evaluations use only members.
        lifecycle.cancel_dataset_jobs(catalogue, dataset.id, [JOB_KIND_EVALUATION])
        for evaluation in catalogue.list_resources(Evaluation, dataset_id=dataset.id):
            _rewrite_evaluation(files, evaluation, erasure)
            catalogue.update(evaluation)
    for fingerprint in catalogue.list_resources(Fingerprint, dataset_id=dataset.id):
        if has_erased_records := catalogue.list_attachments(
            fingerprint.id, fingerprints.ERASED_ATTACHMENT
        ):
            _rewrite_fingerprint(catalogue, files, fingerprint)
        if _rewrite_categories(dataset_files, fingerprint.id) or has_erased_records:
            catalogue.update(fingerprint)  # Replicas then evict their cached copy.
            for audit in catalogue.list_resources(Audit, parent_id=fingerprint.id):
                # Incrementing the version makes open streams reload the fingerprint.
                if audit.unanswered:
                    catalogue.update(catalogue.get(Audit, audit.id, lock=True))


def _rewrite_categories(dataset_files: DatasetFiles, fingerprint_id: str) -> bool:
    """Drop the erased categories from a fingerprint's features, and return whether it had any.

    The features' dictionaries list every category of the dataset version, including masked ones and
    those outside the pool.
    """
    files = dataset_files.files
    features = read_arrow(files.get(fingerprint_id, fingerprints.FEATURES_FILE))
    rewritten = drop_outdated_categories(features, next(dataset_files.iter_batches()))
    is_changed = any(
        len(new.chunk(0).dictionary) < len(old.chunk(0).dictionary)
        for new, old in zip(rewritten.columns, features.columns, strict=True)
        if pa.types.is_dictionary(old.type)
    )
    if is_changed:
        with files.open_for_writing(fingerprint_id, fingerprints.FEATURES_FILE) as file:
            write_arrow(rewritten, file)
    return is_changed


def _rewrite_format_2(files: FileStore, dataset_id: str, is_erased: Bools) -> None:
    with suppress(FileNotFoundError):
        split = archive.load(files.get(dataset_id, format_2.SPLIT_FILE), format_2.Split)
        split.labels[is_erased] = NO_LABEL
        files.put(dataset_id, format_2.SPLIT_FILE, archive.dump(split))
        _blank_file(files, dataset_id, format_2.POOL_FILE, is_erased[split.pool_rows])


def _rewrite_layer(files: FileStore, layer: Layer, erasure: Erasure, identifiers: set[str]) -> None:
    """Blank the erased records in a layer's values and index.

    The columns in `identifiers` keep their codes, so that a re-uploaded record keeps its role.
    """
    if layer.columns:
        pool_records = CohortFiles(files).load_roles(layer.cohort_id).pool_records
        _blank_file(files, layer.id, cohorts.VALUES_FILE, np.isin(pool_records, erasure.records))
    if layer.has_index:
        index = CohortFiles(files).load_index(layer.id)
        if (is_erased := np.isin(index.records, erasure.records)).any():
            columns = [
                each
                if normalize_column_name(each.name) in identifiers
                else _blank_codes(each, is_erased)
                for each in index.columns
            ]
            files.put(layer.id, cohorts.INDEX_FILE, archive.dump(replace(index, columns=columns)))


def _blank_codes(column: CodedColumn, is_blank: Bools) -> CodedColumn:
    if column.indices is None:
        return replace(column, values=np.where(is_blank, 0, column.values))
    indices = np.where(is_blank, len(column.values), column.indices.astype(np.int32))
    blanked = CodedColumn(column.name, np.append(column.values, MISSING_CODE), indices)
    return blanked.take(np.arange(len(indices)))  # `take` drops the codes that no row uses.


def _rewrite_fingerprint(catalogue: Catalogue, files: FileStore, fingerprint: Fingerprint) -> None:
    pool_metadata = archive.load(
        files.get(fingerprint.id, fingerprints.POOL_METADATA_FILE), fingerprints.PoolMetadata
    )
    is_erased = catalogue.get_flags(
        fingerprint.id, fingerprints.ERASED_ATTACHMENT, len(pool_metadata.indices)
    )
    pool_metadata.labels[is_erased] = pool_metadata.labels[is_erased.argmin()]
    files.put(fingerprint.id, fingerprints.POOL_METADATA_FILE, archive.dump(pool_metadata))
    _blank_file(files, fingerprint.id, fingerprints.FEATURES_FILE, is_erased)
    with suppress(FileNotFoundError):
        words = archive.load(files.get(fingerprint.id, fingerprints.WORDS_FILE), WordStatistics)
        words.values[is_erased], words.queried_words[is_erased] = 0, 0
        files.put(fingerprint.id, fingerprints.WORDS_FILE, archive.dump(words))
    # A reference model can contain whole records. The authentication models were trained only on
    # scores, so they are kept.
    for name in set(fingerprint.files) - set(fingerprints.AUTHENTICATOR_FILES):
        files.put(fingerprint.id, name, b"")


def _rewrite_evaluation(files: FileStore, evaluation: Evaluation, erasure: Erasure) -> None:
    for name in set(evaluation.files) - {EVALUATION_REPORT_FILE}:
        files.put(evaluation.id, name, b"")
    for result in evaluation.targets:
        fields = [each.WhichOneof("key") for each in result.most_exposed]
        keys = [f and str(getattr(r, f)) for r, f in zip(result.most_exposed, fields, strict=True)]
        codes = compute_column_codes("", pa.chunked_array([keys], pa.large_string())).get_codes()
        # A record without a key cannot be distinguished from an erased one.
        is_erased = np.isin(codes, [*erasure.key_codes, MISSING_CODE])
        for index in reversed(np.flatnonzero(is_erased).tolist()):
            del result.most_exposed[index]


def _blank_file(files: FileStore, directory: str, name: str, is_blank: Bools) -> None:
    """Blank the rows in the mask `is_blank` of an Arrow file, if the file exists."""
    if is_blank.any() and name in files.list_names(directory):
        table = blank_rows(read_arrow(files.get(directory, name)), is_blank)
        with files.open_for_writing(directory, name) as file:
            write_arrow(table, file)
