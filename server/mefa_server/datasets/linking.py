"""This module links the rows of an upload to the records that the tenant has already stored.

Each `link_*` function returns new `RecordLinks`, and modifies none of its arguments. They apply in
this order: by key or exact values, then by a `RecordMatcher`, and then by group.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.data.coded_table import (
    MISSING_CODE,
    CodedColumn,
    CodedTable,
    ColumnPairs,
    find_first_rows,
)
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.errors import PreconditionError
from mefa_server.formats.cohorts import Cohort, LinkageIndex
from mefa_server.formats.datasets import ForeignRows, Upload
from mefa_server.linkage.links import (
    AmbiguousIdentityError,
    Links,
    NameRelation,
    find_row_number_columns,
    join_tables,
    link_by_key,
    link_by_photo,
    link_by_values,
    pair_by_name,
    pair_by_values,
    select_identifying_columns,
)
from mefa_server.stats.arrays import Bools, Ints

UNMATCHED = -1
# Tables from one population share some rows by chance. Such foreign rows keep their roles, but do
# not link the two datasets, because then neither could be deleted without the other.
_MAX_FOREIGN_ROW_FRACTION = 0.02

_IndexLinks = tuple[LinkageIndex, CodedTable, Links]


class ReadOnlyArrays:
    """A base of dataclasses that makes the array in each of their fields read-only."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)


@dataclass(frozen=True)
class CohortOverlap(ReadOnlyArrays):
    """The records of one cohort that the new table contains."""

    rows: Ints  # For each of the cohort's records, its first row, or `UNMATCHED`.
    is_record: Bools  # For each row, whether it is one of the cohort's records.
    is_withheld: Bools  # For each row, whether it is one of the cohort's controls.
    stored_names: ColumnPairs  # The cohort's name for each shared column.


@dataclass(frozen=True, kw_only=True)
class RecordLinks(ReadOnlyArrays):
    """The links from the rows of a new table to the tenant's stored records.

    Attributes:
        table: The codes of the new table.
        identifying_columns: The columns whose values identify a record.
        same_name_datasets: The datasets that have the upload's name, oldest first.
        cohort_ids: The cohorts to which any row is assigned.
        cohort_indices: Each row's index in `cohort_ids`, or `UNMATCHED`.
        records: Each row's record number in its cohort, or `UNMATCHED`. A row that joins a stored
            unit has a unit number, but no record number yet.
        units: Each row's unit number in its cohort, or `UNMATCHED`.
        is_withheld: Whether each row has the role of a control.
        is_foreign_row: Whether each row equals a record of an otherwise unrelated cohort.
        is_indexed: Whether each row's cohort already has the row's codes in an index.
        overlaps: By cohort id, the records that the table shares with a related cohort.
        foreign_rows: By cohort id, the rows that the table shares with an unrelated cohort.
        is_in_version: By cohort id, whether the table contains each of the cohort's records.
        key_match_counts: By cohort id, the number of records that were matched by key.
    """

    table: CodedTable
    identifying_columns: list[str]
    same_name_datasets: Sequence[Dataset]
    cohort_ids: tuple[str, ...]
    cohort_indices: Ints
    records: Ints
    units: Ints
    is_withheld: Bools
    is_foreign_row: Bools
    is_indexed: Bools
    overlaps: Mapping[str, CohortOverlap]
    foreign_rows: Mapping[str, ForeignRows]
    is_in_version: Mapping[str, Bools]
    key_match_counts: Mapping[str, int]

    @property
    def is_kept(self) -> Bools:
        """Whether each row is a stored record."""
        return np.asarray((self.records != UNMATCHED) | self.is_foreign_row)

    @property
    def is_new(self) -> Bools:
        """Whether each row has no link to any cohort."""
        return np.asarray((self.cohort_indices == UNMATCHED) & ~self.is_foreign_row)

    def get_cohort_mask(self, cohort_id: str) -> Bools:
        """Return whether each row is assigned to the cohort `cohort_id`."""
        return np.asarray(self.cohort_indices == self.cohort_ids.index(cohort_id))

    def replace_column(self, column: CodedColumn) -> RecordLinks:
        """Return links with the codes of `column`, in which each changed row is unindexed."""
        is_unchanged = column.get_codes() == self.table.columns[column.name].get_codes()
        table = CodedTable(list((self.table.columns | {column.name: column}).values()))
        return replace(self, table=table, is_indexed=self.is_indexed & is_unchanged)


@dataclass(frozen=True)
class NearDuplicateMatch:
    """Rows of the new table that are near duplicates of rows of a stored dataset."""

    dataset: Dataset
    rows: Ints
    stored_rows: Ints


class RecordMatcher(Protocol):
    """A matcher by content for records that seldom have a key, such as texts and photos."""

    def find_matches(self, links: RecordLinks) -> list[NearDuplicateMatch]:
        """Return matches for the rows in `links.is_new`, in order of precedence."""
        ...


def link_records(
    snapshot: CatalogSnapshot,
    table: CodedTable,
    upload: Upload,
    ignored_cohort_ids: Collection[str] = (),
) -> RecordLinks:
    """Link the rows of `table` to stored records by key or by exact values.

    Raises:
        PreconditionError: If the table shares records with a cohort, and they cannot be identified.
    """
    counter_columns = [*find_row_number_columns(table), *filter(None, [upload.key])]
    unlinked = RecordLinks(
        table=table,
        identifying_columns=(
            table.names[:1] if upload.photos else select_identifying_columns(table, counter_columns)
        ),
        same_name_datasets=find_same_name_datasets(snapshot, upload, table.names),
        cohort_ids=(),
        cohort_indices=np.full(table.size, UNMATCHED, np.int16),
        records=np.full(table.size, UNMATCHED, np.int32),
        units=np.full(table.size, UNMATCHED, np.int32),
        is_withheld=np.zeros(table.size, bool),
        is_foreign_row=np.zeros(table.size, bool),
        is_indexed=np.zeros(table.size, bool),
        overlaps={},
        foreign_rows={},
        is_in_version={},
        key_match_counts={},
    )
    builder = _LinkBuilder(snapshot, upload, unlinked)
    # A record that is in two cohorts is assigned to the first in this order. That case is rare, and
    # sealing never causes it.
    latest_id = unlinked.same_name_datasets[-1].id if unlinked.same_name_datasets else ""
    for cohort in sorted(
        (each for each in snapshot.cohorts.values() if each.id not in ignored_cohort_ids),
        key=lambda each: (not each.controls, latest_id not in each.holders),
    ):
        try:
            builder.link_cohort(cohort, counter_columns)
        except AmbiguousIdentityError as error:
            holder = snapshot.list_cohort_datasets([cohort.id])[-1]
            raise PreconditionError(
                f"This data cannot be matched with {format_dataset_title(holder)}: {error} Nothing "
                "was stored."
            ) from None
    return builder.build_links()


def link_near_duplicates(
    snapshot: CatalogSnapshot, links: RecordLinks, upload: Upload, matcher: RecordMatcher
) -> RecordLinks:
    """Give each new row that `matcher` finds the role of its original.

    `links` must cover every cohort of `snapshot`.
    """
    builder = _LinkBuilder(snapshot, upload, links)
    for match in matcher.find_matches(links):
        builder.apply_match(match)
    return builder.build_links()


def link_groups(
    snapshot: CatalogSnapshot, links: RecordLinks, upload: Upload
) -> tuple[RecordLinks, int]:
    """Give each new row the role of its group, which is its value in the column `upload.group`.

    Returns:
        The new links, and the number of groups that already have both roles.
    """
    builder = _LinkBuilder(snapshot, upload, links)
    mixed_group_count = builder.assign_group_roles(upload.group)
    return builder.build_links(), mixed_group_count


def read_indexes(
    snapshot: CatalogSnapshot, cohort: Cohort
) -> Iterator[tuple[LinkageIndex, CodedTable]]:
    """Yield each index of `cohort` with its table of codes, newest first."""
    for layer in reversed(snapshot.list_layers(cohort.id)):
        if layer.has_index:
            index = snapshot.cohort_files.load_index(layer.id)
            yield index, CodedTable(index.columns)


def find_same_name_datasets(
    snapshot: CatalogSnapshot, upload: Upload, columns: list[str]
) -> list[Dataset]:
    """Return the datasets that have the upload's name, oldest first.

    File names such as train.csv are common, so a match by file name also needs similar `columns`.
    """

    def has_similar_columns(dataset: Dataset) -> bool:
        # Arrays have no column names to compare.
        if any(column.shape for column in dataset.columns):
            return True
        stored_names = [column.name for column in dataset.columns if column.name != dataset.key]
        shared_count = len(pair_by_name(columns, stored_names))
        return 2 * shared_count > min(len(set(columns) - {dataset.key}), len(stored_names))

    return [
        d
        for d in snapshot.find_datasets_by_name(upload.name or upload.file_name)
        if upload.name or has_similar_columns(d)
    ]


def pair_group_column(
    group: str, cohort: Cohort, new_names: list[str], stored_names: list[str]
) -> ColumnPairs:
    """Pair the column `group` with a stored column, by name if possible.

    Otherwise, if `new_names` lacks the cohort's group column, treat that column as renamed.
    """
    is_renamed = cohort.group in stored_names and not pair_by_name([cohort.group], new_names)
    return pair_by_name([group], stored_names) or ({group: cohort.group} if is_renamed else {})


def has_similar_grouped_layout(snapshot: CatalogSnapshot, cohort: Cohort, names: list[str]) -> bool:
    """Return whether `cohort` has groups, and shares most of its columns with `names`."""
    stored_names = snapshot.list_layers(cohort.id)[0].columns if cohort.group else []
    return 2 * len(pair_by_name(names, stored_names)) > max(len(names), len(stored_names))


class _LinkBuilder:
    """A mutable copy of `RecordLinks`, which exists only during one `link_*` call."""

    def __init__(self, snapshot: CatalogSnapshot, upload: Upload, links: RecordLinks) -> None:
        self._snapshot, self._upload, self._initial = snapshot, upload, links
        self._table = links.table
        self._same_name_ids = {each.id for each in links.same_name_datasets}
        self._cohort_ids = list(links.cohort_ids)
        self._cohort_indices = links.cohort_indices.copy()
        self._records = links.records.copy()
        self._units = links.units.copy()
        self._is_withheld = links.is_withheld.copy()
        self._is_foreign_row = links.is_foreign_row.copy()
        self._is_indexed = links.is_indexed.copy()
        self._overlaps = dict(links.overlaps)
        self._foreign_rows = dict(links.foreign_rows)
        self._is_in_version = dict(links.is_in_version)
        self._key_match_counts = dict(links.key_match_counts)

    def build_links(self) -> RecordLinks:
        """Return the result. The builder cannot be used afterwards."""
        return replace(
            self._initial,
            cohort_ids=tuple(self._cohort_ids),
            cohort_indices=self._cohort_indices,
            records=self._records,
            units=self._units,
            is_withheld=self._is_withheld,
            is_foreign_row=self._is_foreign_row,
            is_indexed=self._is_indexed,
            overlaps=self._overlaps,
            foreign_rows=self._foreign_rows,
            is_in_version=self._is_in_version,
            key_match_counts=self._key_match_counts,
        )

    def link_cohort(self, cohort: Cohort, counter_columns: list[str]) -> None:
        """Link rows to the records of `cohort`, first by key and then by values."""
        table, key, name_relation = self._table, self._upload.key, self._compare_names(cohort)
        indexes = list(read_indexes(self._snapshot, cohort))
        rows = np.full(cohort.records, UNMATCHED, np.int32)  # Each record's first row.
        matches: list[_IndexLinks] = []

        def add_links(index: LinkageIndex, stored_table: CodedTable, links: Links | None) -> None:
            if links:
                matches.append((index, stored_table, links))
                new_rows = links.find_new_rows()
                is_first = (new_rows != UNMATCHED) & (rows[index.records] == UNMATCHED)
                rows[index.records[is_first]] = new_rows[is_first]

        # A key is scoped to a dataset name.
        for index, stored_table in indexes if key and name_relation != "other" else ():
            try:
                add_links(index, stored_table, link_by_key(table, stored_table, key, name_relation))
            except AmbiguousIdentityError:
                # Edits accumulate, so ignore an index whose matches a newer index has confirmed.
                unmatched_rows = np.flatnonzero(rows[index.records] == UNMATCHED)
                if self._has_any_key(stored_table, unmatched_rows):
                    raise
        is_linked_by_key = np.zeros(table.size, bool)
        for _, _, links in matches:
            is_linked_by_key |= links.old_rows != UNMATCHED
        is_unmatched = rows == UNMATCHED
        for index, stored_table in indexes if is_unmatched.any() else ():
            if self._upload.photos:
                value_links = link_by_photo(table, stored_table)
            else:
                identifying_columns = self._initial.identifying_columns
                value_links = link_by_values(
                    table, stored_table, identifying_columns, counter_columns, name_relation
                )
            if value_links:
                remaining_links = value_links.restrict_rows(
                    ~is_linked_by_key, is_unmatched[index.records]
                )
                add_links(index, stored_table, remaining_links)
        if matches:
            self._inherit_roles(cohort, rows, matches)
        self._is_in_version[cohort.id] = rows != UNMATCHED
        self._key_match_counts[cohort.id] = int(np.count_nonzero(~is_unmatched))

    def apply_match(self, match: NearDuplicateMatch) -> None:
        """Give the near duplicates in `match` the roles of their originals."""
        stored = DatasetFiles(self._snapshot.files, match.dataset.id).load_rows(match.dataset)
        for cohort_index in np.unique(stored.cohorts[match.stored_rows]).tolist():
            cohort = self._snapshot.cohorts[stored.cohort_ids[cohort_index]]
            is_selected = stored.cohorts[match.stored_rows] == cohort_index
            rows, originals = match.rows[is_selected], match.stored_rows[is_selected]
            if cohort.id not in self._overlaps and self._are_foreign_rows(cohort, len(rows)):
                self._is_foreign_row[rows] = True
                self._is_withheld[rows] = stored.is_withheld[originals]
            else:
                self._assign_to_units(cohort, rows, stored.units[originals])
                self._assign_to_missing_records(cohort, rows, stored.records[originals])

    def assign_group_roles(self, group: str) -> int:
        """Give new rows the role of their `group`, and return how many groups have mixed roles."""
        table = self._table
        groups = table.group_rows([group])
        has_group = table.columns[group].get_codes() != MISSING_CODE
        is_linked = has_group & (self._cohort_indices != UNMATCHED)
        linked_group_ids = np.where(is_linked, groups.group_ids, UNMATCHED)
        first_linked_row = find_first_rows(linked_group_ids, len(groups))[groups.group_ids]
        is_mixed = is_linked & (self._is_withheld != self._is_withheld[first_linked_row])
        rows = np.flatnonzero(has_group & ~is_linked & (first_linked_row != UNMATCHED))
        for values in (self._cohort_indices, self._units, self._is_withheld):
            values[rows] = values[first_linked_row[rows]]
        # A group's earlier rows need not be in this table. The cohorts are in order of precedence.
        for cohort in (self._snapshot.cohorts[cohort_id] for cohort_id in self._is_in_version):
            is_unassigned = has_group & (self._cohort_indices == UNMATCHED)
            if is_unassigned.any() and self._shares_groups(cohort):
                for index, stored_table in read_indexes(self._snapshot, cohort):
                    if on := pair_group_column(group, cohort, table.names, stored_table.names):
                        stored_rows = join_tables(table, stored_table, on, on).old_rows
                        rows = np.flatnonzero(has_group & (stored_rows != UNMATCHED))
                        self._assign_to_units(cohort, rows, index.units[stored_rows[rows]])
        return len(np.unique(groups.group_ids[is_mixed]))

    def _shares_groups(self, cohort: Cohort) -> bool:
        """Return whether group ids, which are scoped to a dataset name, apply to `cohort`."""
        name_relation = self._compare_names(cohort)
        is_similar = has_similar_grouped_layout(self._snapshot, cohort, self._table.names)
        return (
            name_relation == "same"
            or cohort.id in self._overlaps
            or (name_relation == "none" and is_similar)
        )

    def _compare_names(self, cohort: Cohort) -> NameRelation:
        if self._same_name_ids & cohort.holders.keys():
            return "same"
        return "other" if self._upload.name else "none"

    def _are_foreign_rows(self, cohort: Cohort, shared_count: int) -> bool:
        scale = min(self._table.size, cohort.records)
        return (
            self._compare_names(cohort) != "same"
            and shared_count <= _MAX_FOREIGN_ROW_FRACTION * scale
        )

    def _has_any_key(self, stored: CodedTable, stored_rows: Ints) -> bool:
        """Return whether the new table contains the key of any of `stored_rows`."""
        table, key = self._table, self._upload.key
        stored_keys = stored.columns[pair_by_values(table, stored)[key]].get_codes(stored_rows)
        return bool(np.isin(stored_keys, table.columns[key].get_codes()).any())

    def _inherit_roles(self, cohort: Cohort, rows: Ints, matches: list[_IndexLinks]) -> None:
        """Give linked rows their records' roles, and assign them to `cohort` unless foreign."""
        is_unit_withheld = self._snapshot.cohort_files.load_roles(cohort.id).is_withheld
        is_record, is_withheld = np.zeros((2, self._table.size), bool)
        stored_names: ColumnPairs = {}
        for index, _, links in matches:
            is_record |= links.old_rows != UNMATCHED
            is_withheld |= links.propagate_mask(is_unit_withheld[index.units])
            stored_names = links.pairs | stored_names
        self._is_withheld |= is_withheld
        if self._are_foreign_rows(cohort, int(np.count_nonzero(rows != UNMATCHED))):
            self._is_foreign_row |= is_record
            units = np.zeros(self._table.size, np.int32)
            for index, _, links in matches:
                is_selected = links.old_rows != UNMATCHED
                units[is_selected] = index.units[links.old_rows[is_selected]]
            foreign_row_indices = np.flatnonzero(is_record)
            self._foreign_rows[cohort.id] = ForeignRows(
                cohort.id, foreign_row_indices, units[foreign_row_indices]
            )
            return
        self._overlaps[cohort.id] = CohortOverlap(rows, is_record, is_withheld, stored_names)
        for index, stored_table, links in matches:
            is_unassigned = (links.old_rows != UNMATCHED) & (self._cohort_indices == UNMATCHED)
            if len(new_rows := np.flatnonzero(is_unassigned)):
                self._cohort_indices[new_rows] = self._add_cohort(cohort)
                self._records[new_rows] = index.records[links.old_rows[new_rows]]
                self._units[new_rows] = index.units[links.old_rows[new_rows]]
            if cohort.id in self._cohort_ids and len(links.pairs) == len(self._table.names):
                self._mark_indexed_rows(cohort, stored_table, links)

    def _mark_indexed_rows(self, cohort: Cohort, stored_table: CodedTable, links: Links) -> None:
        """Mark the rows of `cohort` that equal their row of `stored_table` in every column."""
        is_in_cohort = self._cohort_indices == self._cohort_ids.index(cohort.id)
        rows = np.flatnonzero((links.old_rows != UNMATCHED) & is_in_cohort & ~self._is_indexed)
        for name in links.pairs.keys() - links.joined_on.keys():
            stored_codes = stored_table.columns[links.pairs[name]].get_codes(links.old_rows[rows])
            rows = rows[self._table.columns[name].get_codes(rows) == stored_codes]
        self._is_indexed[rows] = True

    def _assign_to_units(self, cohort: Cohort, row_indices: Ints, unit_ids: Ints) -> None:
        """Assign each unmatched row in `row_indices` to its entry of `unit_ids`.

        For a duplicate row, the first entry is used.
        """
        is_new = self._cohort_indices[row_indices] == UNMATCHED
        row_indices, unit_ids = row_indices[is_new][::-1], unit_ids[is_new][::-1]
        if len(row_indices):
            self._cohort_indices[row_indices] = self._add_cohort(cohort)
            self._units[row_indices] = unit_ids
            is_withheld = self._snapshot.cohort_files.load_roles(cohort.id).is_withheld
            self._is_withheld[row_indices] = is_withheld[self._units[row_indices]]

    def _assign_to_missing_records(self, cohort: Cohort, rows: Ints, records: Ints) -> None:
        """Treat each of `rows` as its entry of `records`, changed, if the table lacks that one."""
        is_in_version = self._is_in_version[cohort.id].copy()
        is_missing = ~is_in_version[records]
        rows, records = rows[is_missing], records[is_missing]
        if (overlap := self._overlaps.get(cohort.id)) is None:
            no_rows = np.zeros(self._table.size, bool)
            overlap = CohortOverlap(
                np.full(cohort.records, UNMATCHED, np.int32), no_rows, no_rows, {}
            )
        record_rows = overlap.rows.copy()
        record_rows[records], is_in_version[records], self._records[rows] = rows, True, records
        self._overlaps[cohort.id] = replace(overlap, rows=record_rows)
        self._is_in_version[cohort.id] = is_in_version

    def _add_cohort(self, cohort: Cohort) -> int:
        """Append `cohort` to the linked cohorts unless it is among them, and return its index."""
        if cohort.id not in self._cohort_ids:
            self._cohort_ids.append(cohort.id)
        return self._cohort_ids.index(cohort.id)
