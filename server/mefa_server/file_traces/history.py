"""Numbers the units of all versions of a dataset, and finds their omissions and deletions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mefa._common.conventions import fold_name
from mefa.v1.datasets_pb2 import Dataset
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.linking import read_indexes
from mefa_server.datasets.omissions import CohortOmissions
from mefa_server.datasets.resources import CatalogSnapshot, deduplicate_names
from mefa_server.formats.datasets import RowMetadata
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.copies import CopyTest, RecipientCopy

# A copy can omit every unit of a cohort this small. A version that lacks the whole of a larger one,
# as a monthly file does, has not selected among its units.
_MAX_OMISSIBLE_COHORT_UNITS = 10


@dataclass(frozen=True)
class Version:
    """A dataset, with the unit that determines the omission of each of its rows."""

    dataset: Dataset
    rows: RowMetadata
    units: Ints  # numbered across cohorts


def list_related_datasets(snapshot: CatalogSnapshot, dataset_id: str) -> list[Dataset]:
    """Return the datasets that shared cohorts or succession connect to one, oldest first."""
    links = [set(cohort.holders) for cohort in snapshot.cohorts.values()]
    links += [{d.id, d.previous_id} for d in snapshot.datasets.values() if d.previous_id]
    related_ids = {dataset_id}
    while additions := [link for link in links if link & related_ids and link - related_ids]:
        related_ids.update(*additions)
    return [dataset for dataset in snapshot.datasets.values() if dataset.id in related_ids]


class DatasetHistory:
    """All versions of a dataset. A copy of any of them may have leaked.

    Attributes:
        versions: The related datasets, oldest first.
        recipients: Everyone who has been given a copy of any of them.
        unit_count: The number of units in all cohorts.
    """

    def __init__(self, snapshot: CatalogSnapshot, dataset_id: str) -> None:
        datasets = list_related_datasets(snapshot, dataset_id)
        metadata = [DatasetFiles(snapshot.files, each.id).load_rows(each) for each in datasets]
        self._own_ids = {cohort_id for rows in metadata for cohort_id in rows.cohort_ids}
        used_ids = self._own_ids | {f.cohort_id for rows in metadata for f in rows.foreign_rows}
        self._snapshot = snapshot
        self._cohorts = [each for each in snapshot.cohorts.values() if each.id in used_ids]
        roles = [snapshot.cohort_files.load_roles(each.id).is_withheld for each in self._cohorts]
        self._is_withheld, self._sizes = np.concatenate(roles), np.array(list(map(len, roles)))
        starts = (self._sizes.cumsum() - self._sizes).tolist()
        self._starts = {each.id: start for each, start in zip(self._cohorts, starts, strict=True)}
        self.unit_count = len(self._is_withheld)
        self.versions = [
            Version(dataset, rows, self._number_units(rows))
            for dataset, rows in zip(datasets, metadata, strict=True)
        ]
        self.recipients = deduplicate_names(
            name for each in self._cohorts if each.id in self._own_ids for name in each.recipients
        )

    def _number_units(self, rows: RowMetadata) -> Ints:
        """Return the unit of each row, which for a foreign row is that of the other cohort."""
        units = (
            np.array([self._starts[each] for each in rows.cohort_ids])[rows.cohorts] + rows.units
        )
        for foreign_rows in (each for each in rows.foreign_rows if each.cohort_id in self._starts):
            units[foreign_rows.rows] = self._starts[foreign_rows.cohort_id] + foreign_rows.units
        return np.asarray(units)

    def to_mask(self, units: Ints) -> Bools:
        """Return whether each unit of the history is among `units`."""
        return np.bincount(units, minlength=self.unit_count) > 0

    def create_test(self) -> CopyTest:
        """Return the test of the copies of `recipients`, in that order."""
        omissions = [CohortOmissions.load(self._snapshot.files, each) for each in self._cohorts]
        units = [np.arange(size) for size in self._sizes]
        names = [set(map(fold_name, each.recipients)) for each in self._cohorts]
        # A foreign row's cohort does not list the recipients of this dataset.
        is_foreign = np.array([each.id not in self._own_ids for each in self._cohorts])
        starts, copies = list(self._starts.values()), []
        for recipient in self.recipients:
            has_cohort = is_foreign | [fold_name(recipient) in each for each in names]
            omitted_units = [
                starts[index] + np.flatnonzero(omissions[index].get_mask(recipient, units[index]))
                for index in np.flatnonzero(has_cohort)
            ]
            copies.append(RecipientCopy(has_cohort, np.concatenate(omitted_units, dtype=np.int32)))
        rates = [each.get_rates(indices) for each, indices in zip(omissions, units, strict=True)]
        return CopyTest(np.concatenate(rates), np.arange(len(units)).repeat(self._sizes), copies)

    def iter_deleted_units(self) -> Iterator[tuple[Version, Ints]]:
        """Yield each version, and the members of which it has deleted or erased any record.

        A group counts even if some of its records remain, because an excerpt may lack those.
        """
        record_units, record_counts = dict[str, Ints](), dict[str, int]()
        was_foreign = np.zeros(self.unit_count, bool)
        for version in self.versions:
            rows = version.rows
            for each in rows.foreign_rows:
                was_foreign[version.units[each.rows]] = True
            is_deleted = was_foreign & ~self.to_mask(version.units[rows.is_present])
            records = {}
            for index, cohort_id in enumerate(rows.cohort_ids):
                if cohort_id not in record_units:
                    record_units[cohort_id], record_counts[cohort_id] = self._load_units(cohort_id)
                records[cohort_id] = rows.records[(rows.cohorts == index) & rows.is_present]
                # Records are numbered in order of arrival, so all lower numbers existed too.
                record_count = int(records[cohort_id].max(initial=-1)) + 1
                record_counts[cohort_id] = max(record_counts[cohort_id], record_count)
            for cohort_id, units in record_units.items():
                if cohort_id in records or np.ptp(units) < _MAX_OMISSIBLE_COHORT_UNITS:
                    existing_units = units[: record_counts[cohort_id]]
                    is_deleted[np.delete(existing_units, records.get(cohort_id, []))] = True
            yield version, np.flatnonzero(is_deleted & ~self._is_withheld)

    def _load_units(self, cohort_id: str) -> tuple[Ints, int]:
        """Return the unit of each of a cohort's records, and how many it was created with."""
        cohort, initial_count = self._snapshot.cohorts[cohort_id], 0
        units = np.zeros(cohort.records, np.int64)
        for index, _ in read_indexes(self._snapshot, cohort):  # The first layer is last.
            units[index.records], initial_count = index.units, int(index.records.max()) + 1
        return self._starts[cohort_id] + units, initial_count
