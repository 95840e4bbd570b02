"""Tracks the power that other audits lose when one audit skips records that they would query.

A suspect with a cache has then seen all records but the skipped ones, whose selection may depend
on their roles. No later audit, of any version, can count its answers for them.
"""

import numpy as np

from mefa.v1.datasets_pb2 import Dataset
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.datasets.files import CohortFiles, DatasetFiles
from mefa_server.formats import archive
from mefa_server.formats.cohorts import COHORT_SKIPPED_ATTACHMENT, Cohort
from mefa_server.formats.datasets import PRESENT
from mefa_server.formats.fingerprints import POOL_METADATA_FILE, PoolMetadata
from mefa_server.stats.arrays import Bools
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store


def find_skipped_records(catalogue: Catalogue, metadata: PoolMetadata) -> Bools:
    """Return the pool records that an audit of any version has skipped."""
    pools = zip(metadata.cohort_ids, metadata.pool_sizes, strict=True)
    return metadata.gather_flags(
        [
            catalogue.get_flags(cohort_id, COHORT_SKIPPED_ATTACHMENT, size)
            for cohort_id, size in pools
        ]
    )


def find_discounted_records(
    catalogue: Catalogue, independent_changes: bool, metadata: PoolMetadata
) -> Bools:
    """Return the records that a fingerprint sends, and whose answers no longer count."""
    return (
        find_skipped_records(catalogue, metadata) & ~metadata.is_missing & (not independent_changes)
    )


def describe_discounted_records(is_discounted: Bools) -> list[str]:
    note = (
        f"Audits of other versions have skipped {np.count_nonzero(is_discounted):,} of its "
        "records, which now count against a conviction. A forecast includes only those that were "
        "skipped before its fingerprint was built."
    )
    return [note] if is_discounted.any() else []


def add_loss_notes(store: Store, tenant: str, fingerprints: list[Fingerprint]) -> None:
    """Add notes on the current power loss to the messages in `fingerprints`.

    The stored messages cannot be updated, since a commitment covers them.
    """
    with store.read(tenant) as catalogue:
        cohorts = [c for c in catalogue.list_resources(Cohort) if c.is_queried]
        affected = {
            h
            for c in cohorts
            if catalogue.list_attachments(c.id, COHORT_SKIPPED_ATTACHMENT)
            for h in c.holders
        }
        for fingerprint in (each for each in fingerprints if each.dataset_id in affected):
            metadata = archive.load(
                store.files.get(fingerprint.id, POOL_METADATA_FILE), PoolMetadata
            )
            is_discounted = find_discounted_records(
                catalogue, fingerprint.independent_changes, metadata
            )
            notes = describe_discounted_records(is_discounted)
            fingerprint.notes.extend(each for each in notes if each not in fingerprint.notes)


def count_power_losses(
    catalogue: Catalogue,
    files: FileStore,
    fingerprint: Fingerprint,
    metadata: PoolMetadata,
    is_skipped: Bools,
) -> list[tuple[Dataset, int]]:
    """Return the versions that would lose records if `is_skipped` were skipped, and how many.

    Its own version loses them only for other fingerprints, whose columns may be unchanged.
    """
    losses: dict[str, int] = {}
    is_skipped = is_skipped & ~find_skipped_records(catalogue, metadata)
    for cohort_index in np.unique(metadata.cohorts[is_skipped]).tolist():
        cohort = catalogue.get(Cohort, metadata.cohort_ids[cohort_index])
        indices = metadata.indices[is_skipped & (metadata.cohorts == cohort_index)]
        records = CohortFiles(files).load_roles(cohort.id).pool_records[indices]
        indices = indices[~np.isin(records, cohort.erased)]
        for dataset_id in (holder for holder, can_query in cohort.holders.items() if can_query):
            parts = (
                DatasetFiles(files, dataset_id).load_parts(catalogue.get(Dataset, dataset_id)).parts
            )
            [presence] = (part.presence for part in parts if part.cohort_id == cohort.id)
            losses[dataset_id] = losses.get(dataset_id, 0) + int(
                np.sum(presence[indices] == PRESENT)
            )
    siblings = (
        catalogue.list_resources(Fingerprint, dataset_id=fingerprint.dataset_id) if losses else []
    )
    if all(each.schema == fingerprint.schema or each.independent_changes for each in siblings):
        losses.pop(fingerprint.dataset_id, None)
    return [(catalogue.get(Dataset, each), count) for each, count in losses.items() if count]
