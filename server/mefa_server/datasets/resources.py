"""This module manages the catalogue entries of datasets and of the cohorts that they share.

Usage is recorded per cohort, and is shown by every dataset that queries the cohort.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from mefa._common.conventions import fold_name
from mefa.v1.authentication_pb2 import VERDICT_TRAINED, Audit
from mefa.v1.datasets_pb2 import Dataset, Delivery
from mefa.v1.fingerprints_pb2 import DeleteDatasetRequest
from mefa.v1.monitors_pb2 import Monitor
from mefa_server.data.table import format_values
from mefa_server.datasets.files import CohortFiles
from mefa_server.errors import NotFoundError
from mefa_server.formats.cohorts import DISCLOSED_ATTACHMENT, Cohort, Layer
from mefa_server.storage.catalogue import Catalogue
from mefa_server.storage.credentials import get_public_key
from mefa_server.storage.files import FileStore
from mefa_server.storage.store import Store


@dataclass(frozen=True)
class CatalogSnapshot:
    """A read-only view of a tenant's datasets, cohorts and layers at one moment.

    Planning reads it outside any transaction, and represents a change as a derived snapshot. A plan
    is valid only if `is_current` holds in the transaction that stores it.

    Attributes:
        files: The store's files.
        public_key: The server's public key, which commitments cover.
        datasets: The datasets by id, oldest first.
        cohorts: The cohorts by id, oldest first.
        layers: The layers by the id of their cohort, oldest first.
        stored_cohorts: The cohorts as they were read, which a derived snapshot retains.
    """

    files: FileStore
    public_key: str
    datasets: Mapping[str, Dataset]
    cohorts: Mapping[str, Cohort]
    layers: Mapping[str, Sequence[Layer]]
    stored_cohorts: Sequence[Cohort]

    @classmethod
    def load(cls, store: Store, tenant: str) -> CatalogSnapshot:
        """Read the current snapshot of `tenant`."""
        layers = defaultdict(list)
        with store.read(tenant) as catalogue:
            # Cohorts are read first, because any change to the other resources also changes a
            # cohort.
            cohorts = catalogue.list_resources(Cohort)
            for layer in catalogue.list_resources(Layer):
                layers[layer.cohort_id].append(layer)
            return cls(
                files=store.files,
                datasets={each.id: each for each in catalogue.list_resources(Dataset)},
                public_key=get_public_key(catalogue.connection),
                cohorts={each.id: each for each in cohorts},
                layers=dict(layers),
                stored_cohorts=cohorts,
            )

    @property
    def cohort_files(self) -> CohortFiles:
        """The accessor for the files of cohorts and layers."""
        return CohortFiles(self.files)

    def replace_cohorts(self, cohorts: Iterable[Cohort]) -> CatalogSnapshot:
        """Return a snapshot in which each of `cohorts` replaces the one with its id, or is last."""
        return replace(self, cohorts={**self.cohorts, **{each.id: each for each in cohorts}})

    def exclude_resources(self, resource_ids: Collection[str]) -> CatalogSnapshot:
        """Return a snapshot without the datasets and cohorts in `resource_ids`."""
        return replace(
            self,
            datasets={key: each for key, each in self.datasets.items() if key not in resource_ids},
            cohorts={key: each for key, each in self.cohorts.items() if key not in resource_ids},
        )

    def is_current(self, catalogue: Catalogue) -> bool:
        """Return whether the stored cohorts are unchanged since the snapshot was read."""
        return catalogue.list_resources(Cohort) == self.stored_cohorts

    def list_changed_cohorts(self) -> list[Cohort]:
        """Return the cohorts that `replace_cohorts` has changed from their stored state."""
        return [c for old in self.stored_cohorts if (c := self.cohorts.get(old.id, old)) != old]

    def list_layers(self, cohort_id: str) -> Sequence[Layer]:
        """Return the stored layers of a cohort, oldest first. A new cohort has none."""
        return self.layers.get(cohort_id, ())

    def find_datasets_by_name(self, name: str) -> list[Dataset]:
        """Return the datasets that have `name` as their name or as an alias, oldest first."""
        return [d for d in self.datasets.values() if name and name in (d.name, *d.other_names)]

    def list_cohort_datasets(self, cohort_ids: Iterable[str]) -> list[Dataset]:
        """Return the datasets that hold records of any of `cohort_ids`, oldest first."""
        ids = {holder for cohort_id in cohort_ids for holder in self.cohorts[cohort_id].holders}
        return [dataset for dataset in self.datasets.values() if dataset.id in ids]


def format_dataset_title(dataset: Dataset) -> str:
    """Return the text by which messages identify `dataset`."""
    return (
        f"{dataset.name!r}, version {dataset.version} ({dataset.id})"
        if dataset.name
        else dataset.id
    )


def list_dataset_cohorts(catalogue: Catalogue, dataset_id: str) -> list[Cohort]:
    """Return the cohorts that the dataset `dataset_id` holds records of, oldest first."""
    return [cohort for cohort in catalogue.list_resources(Cohort) if dataset_id in cohort.holders]


@contextmanager
def update_sharing_datasets(
    catalogue: Catalogue, cohorts: Iterable[Cohort]
) -> Iterator[list[Dataset]]:
    """Yield the datasets that query any of `cohorts`, and save them when the context exits.

    The caller must hold the tenant's lock.
    """
    ids = sorted(
        {
            holder
            for each in cohorts
            for holder, is_queryable in each.holders.items()
            if is_queryable
        }
    )
    yield (datasets := [catalogue.get(Dataset, each, lock=True) for each in ids])
    for dataset in datasets:
        catalogue.update(dataset)


def inherit_usage(catalogue: Catalogue, dataset: Dataset, cohorts: Iterable[Cohort]) -> None:
    """Copy recipients, audit counts and disclosures to `dataset` from the cohorts it queries."""
    queried_cohorts = [cohort for cohort in cohorts if cohort.holders.get(dataset.id)]
    dataset.recipients[:] = deduplicate_names(
        name for each in queried_cohorts for name in each.recipients
    )
    other_ids = sorted(
        {h for each in queried_cohorts for h, is_queryable in each.holders.items() if is_queryable}
        - {dataset.id}
    )
    for other in (catalogue.get(Dataset, each) for each in other_ids):
        dataset.audits = max(dataset.audits, other.audits)
        new_audits = [each for each in other.exported_audits if each not in dataset.exported_audits]
        dataset.exported_audits.extend(new_audits)
    packed = b"".join(
        flags
        for each in queried_cohorts
        for flags in catalogue.list_attachments(each.id, DISCLOSED_ATTACHMENT)
    )
    dataset.disclosed_records = int(np.bitwise_count(np.frombuffer(packed, np.uint8)).sum())


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return each distinct name once, in its first spelling."""
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spellings.setdefault(fold_name(name), name)
    return list(first_spellings.values())


def mark_cohorts_queried(catalogue: Catalogue, cohort_ids: Iterable[str]) -> list[Cohort]:
    """Mark the cohorts as queried, which permanently fixes their roles, and return them.

    The caller must hold the tenant's lock.
    """
    cohorts = [catalogue.get(Cohort, each) for each in cohort_ids]
    for cohort in (each for each in cohorts if not each.is_queried):
        cohort.is_queried = True
        catalogue.update(cohort)
        for rival_id in cohort.rivals:
            with suppress(NotFoundError):
                rival = catalogue.get(Cohort, rival_id)
                rival.has_exposed_roles = True
                catalogue.update(rival)
    return cohorts


def delete_dataset(store: Store, tenant: str, request: DeleteDatasetRequest) -> list[str]:
    """Delete a dataset, and each of its cohorts that no other dataset holds.

    With `request.dry_run`, nothing is deleted.

    Returns:
        Notes on what is lost and on what stays in the store.
    """
    notes, discarded_paths = store.write_and_sweep(
        tenant,
        lambda catalogue: (_delete_from_catalogue(request, catalogue), catalogue.discarded_paths),
    )
    if store.has_remaining_files(discarded_paths):
        notes.append(
            "Its files could not be removed yet, as a backup is running or the server was refused "
            "access to them. A running server retries every second, and logs a failure."
        )
    return notes


def _delete_from_catalogue(request: DeleteDatasetRequest, catalogue: Catalogue) -> list[str]:
    catalogue.lock_tenant()
    dataset = catalogue.get(Dataset, request.id, lock=True)
    cohorts = list_dataset_cohorts(catalogue, dataset.id)
    for cohort in cohorts:
        del cohort.holders[dataset.id]
    orphaned_cohorts = [cohort for cohort in cohorts if not cohort.holders]
    others = dict.fromkeys(holder for cohort in cohorts for holder in cohort.holders)
    notes = _describe_cohort_losses(
        orphaned_cohorts, [catalogue.get(Dataset, each) for each in others]
    )
    notes += _describe_child_losses(catalogue, dataset)
    if not request.dry_run:
        catalogue.delete(Dataset, dataset.id)
        for cohort in cohorts:
            catalogue.update(cohort) if cohort.holders else catalogue.delete(Cohort, cohort.id)
    return notes


def _describe_child_losses(catalogue: Catalogue, dataset: Dataset) -> list[str]:
    """Return notes on the dataset's deliveries, audits and monitors, which cannot be recreated."""
    notes = []
    if deliveries := catalogue.list_resources(Delivery, dataset_id=dataset.id):
        names = deduplicate_names(each.recipient for each in deliveries if each.recipient)
        notes.append(
            f"The record of its deliveries{f' to {format_values(names)}' if names else ''} is "
            "lost, and reports will not list them."
        )
    if audits := catalogue.list_resources(Audit, dataset_id=dataset.id):
        conviction_count = sum(each.result.verdict == VERDICT_TRAINED for each in audits)
        notes.append(
            f"Its audits are lost with their evidence: {len(audits):,}, of which "
            f"{conviction_count:,} ended in TRAINED."
        )
    if monitors := catalogue.list_resources(Monitor, dataset_id=dataset.id):
        notes.append(
            f"Its monitors are lost: {format_values([each.name for each in monitors])}. To keep "
            "one, first give it a fingerprint of another version."
        )
    return notes


def _describe_cohort_losses(orphaned_cohorts: list[Cohort], others: list[Dataset]) -> list[str]:
    notes = []
    if controls := sum(cohort.controls for cohort in orphaned_cohorts if cohort.is_in_use):
        notes.append(
            f"Which records are its {controls:,} controls is lost for good, so no model can be "
            "audited for copies that are out. Sealing them again would withhold records that have "
            "been shared, and share these."
        )
    if recipients := deduplicate_names(
        name for each in orphaned_cohorts for name in each.recipients
    ):
        notes.append(f"Its records can no longer be traced to {format_values(recipients)}.")
    if any(cohort.is_queried for cohort in orphaned_cohorts):
        notes.append(
            "Which records suspects have been sent is forgotten too. Do not register them again "
            "to audit the same suspects: one that remembers queries could be accused wrongly."
        )
    if others:
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        notes.append(
            f"Records that arrived together with those of {format_dataset_title(others[-1])}{more} "
            "stay in the store, as first sealed and with their roles, until the last of these is "
            "deleted."
        )
    return notes
