"""This module rejects uploads that could change the role of a stored record.

Identity is exact or declared, so a table is rejected if its unmatched rows may be stored
records. A changed record that was treated as new would get a new role, and a control could be
released. An owner's own split must be consistent with the roles that its records already have.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mefa.v1 import datasets_pb2 as pb
from mefa_server import limits
from mefa_server.data.coded_table import MISSING_CODE, CodedColumn, CodedTable, ColumnPairs
from mefa_server.data.table import format_values
from mefa_server.datasets.linking import (
    UNMATCHED,
    RecordLinks,
    has_similar_grouped_layout,
    pair_group_column,
    read_indexes,
)
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.errors import PreconditionError, require_valid_input
from mefa_server.formats.cohorts import Cohort, LinkageIndex
from mefa_server.formats.datasets import Upload
from mefa_server.linkage.links import (
    find_unpaired_columns,
    pair_by_name,
    pair_by_values,
)
from mefa_server.linkage.near_duplicates import NeighborIndex, count_near_copies, quantize_numbers
from mefa_server.stats.arrays import Bools

# If a smaller share of an identifier's values recurs, it may have been recoded.
_MIN_RECURRING_SHARE = 0.1
# The threshold on the probability that deletions alone removed every control.
_RELEASE_SIGNIFICANCE_LEVEL = 1e-4
_MAX_SUGGESTED_KEYS = 3

# This share of the rows may equal records of other data by chance. A table with more duplicate rows
# than that is allowed as many conflicts as it has duplicates.
_MAX_CHANCE_CONFLICT_SHARE = 0.01
_MIN_KNOWN_MEMBER_SHARE = 0.95


def reject_ambiguous_rows(snapshot: CatalogSnapshot, links: RecordLinks, upload: Upload) -> None:
    """Raise PreconditionError if unmatched rows may be changed records, or copies of controls."""
    if links.is_kept.all():
        return
    for cohort in (
        snapshot.cohorts[cohort_id] for cohort_id in reversed(list(links.is_in_version))
    ):
        for index, stored in read_indexes(snapshot, cohort):
            if pairs := _pair_most_columns(links.table, stored):
                _IndexComparison(
                    snapshot, links, upload, cohort, index, stored, pairs
                ).check_unmatched_rows()


def reject_unmatched_contents(
    snapshot: CatalogSnapshot, links: RecordLinks, upload: Upload
) -> None:
    """Apply the identity rule to the texts and photos that their matcher has left unmatched.

    All such datasets have similar columns, so an upload is related to a cohort only by its name or
    by shared records.
    """
    if upload.new_records or not links.is_new.any():
        return
    same_name_ids = {each.id for each in links.same_name_datasets}
    for cohort in (snapshot.cohorts[each] for each in reversed(list(links.is_in_version))):
        is_related = cohort.id in links.overlaps or same_name_ids & cohort.holders.keys()
        missing_count = np.count_nonzero(~links.is_in_version[cohort.id])
        if (
            is_related
            and missing_count
            and not _is_resolved_by_group(snapshot, links, cohort, upload.group)
        ):
            raise PreconditionError(
                "This data cannot be matched with "
                f"{format_dataset_title(snapshot.list_cohort_datasets([cohort.id])[-1])}: it lacks "
                f"{missing_count:,} of its records, and has {np.count_nonzero(links.is_new):,} "
                "that match nothing stored. Those may be the missing records, rewritten or edited "
                "and renamed, and taking them for new ones could release controls. If they are, "
                "give texts a `key`, or photos their earlier paths. If they are new records, pass "
                "new_records=True. Nothing was stored.",
                reason="UNMATCHED_ROWS",
            )


def reject_release_with_additions(snapshot: CatalogSnapshot, links: RecordLinks) -> None:
    """Raise PreconditionError if the table is a release of a cohort with new rows added.

    A version without the cohort's controls could never convict a model for that cohort's records.
    """
    for cohort in (
        snapshot.cohorts[cohort_id] for cohort_id in links.overlaps if links.is_new.any()
    ):
        roles = snapshot.cohort_files.load_roles(cohort.id)
        is_in_version = links.is_in_version[cohort.id][roles.pool_records]
        controls, members = is_in_version[roles.pool_controls], is_in_version[~roles.pool_controls]
        if len(controls) < limits.MIN_CONTROLS or controls.any():
            continue
        if (1 - members.mean()) ** len(controls) < _RELEASE_SIGNIFICANCE_LEVEL:
            raise PreconditionError(
                "This is a release of "
                f"{format_dataset_title(snapshot.list_cohort_datasets([cohort.id])[-1])} with "
                "rows added: it lacks all of its controls, so audits of it could not convict a "
                "model for those records. Add the new rows to the whole table, and seal that. If "
                "you no longer have it, `dataset.export` and `mefa export` write it. Nothing was "
                "stored."
            )


def reject_unlinked_groups(snapshot: CatalogSnapshot, links: RecordLinks, group: str) -> None:
    """Raise PreconditionError if new rows of a stored group would be drawn new roles.

    The check does not apply if the owner names a different column as `group`.
    """
    table, is_new = links.table, links.is_new
    for cohort in snapshot.cohorts.values() if is_new.any() else ():
        if not (cohort.controls and has_similar_grouped_layout(snapshot, cohort, table.names)):
            continue
        column = pair_by_name([cohort.group], table.names).get(cohort.group)
        if column is None or group not in ("", column):
            continue
        index = snapshot.cohort_files.load_index(snapshot.list_layers(cohort.id)[0].id)
        stored_codes = CodedTable(index.columns).columns[cohort.group].get_codes()
        shared_codes = np.intersect1d(table.columns[column].get_codes()[is_new], stored_codes)
        if shared_count := np.count_nonzero(shared_codes != MISSING_CODE):
            holder = snapshot.list_cohort_datasets([cohort.id])[-1]
            hint = f"name={holder.name!r}" if holder.name else "no `name`"
            raise PreconditionError(
                f"{shared_count:,} values of {column!r} in new rows are groups of "
                f"{format_dataset_title(holder)}, which has much the same columns. Drawn afresh, "
                f"withheld groups would be released. If they are the same, store this with {hint} "
                f"and group={column!r}. If only their ids are, rename that column and use a `name` "
                "of its own. Nothing was stored."
            )


def reject_seal_without_controls(
    snapshot: CatalogSnapshot, links: RecordLinks, dataset: pb.Dataset, upload: Upload
) -> None:
    """Raise PreconditionError if sealing withholds nothing, and so would protect nothing."""
    if upload.is_control is None and not dataset.controls:
        holder = snapshot.list_cohort_datasets(links.overlaps)[-1]
        raise PreconditionError(
            "Nothing can be withheld: these records are members of "
            f"{format_dataset_title(holder)}, and may be out. Use that dataset. If they have never "
            "been shared, delete it and seal again."
        )


def reject_paths_without_photos(same_name_datasets: list[pb.Dataset], arrow: pa.Table) -> None:
    """Raise InvalidInputError if a photo column of the latest version is uploaded as text."""
    for dataset in same_name_datasets[-1:]:
        for column in (each for each in dataset.columns if each.type == pb.VALUE_TYPE_PHOTO):
            require_valid_input(
                column.name not in arrow.column_names,
                f"In {format_dataset_title(dataset)}, {column.name!r} holds the paths of photos. "
                f"Give photos={column.name!r} again. Data that is unrelated needs another `name`.",
            )


def has_recurring_key(links: RecordLinks) -> bool:
    """Return whether enough values of the declared key recur to show that it is stable."""
    counts = links.key_match_counts
    record_count = sum(
        len(links.is_in_version[cohort_id]) for cohort_id in counts if counts[cohort_id]
    )
    return sum(counts.values()) > _MIN_RECURRING_SHARE * min(links.table.size, record_count)


def _has_recurring_values(new: CodedColumn, stored: CodedColumn) -> bool:
    new_codes, stored_codes = np.unique(new.get_codes()), np.unique(stored.get_codes())
    shared_count = len(np.intersect1d(new_codes, stored_codes, assume_unique=True))
    return shared_count > _MIN_RECURRING_SHARE * min(len(new_codes), len(stored_codes))


def _is_resolved_by_group(
    snapshot: CatalogSnapshot, links: RecordLinks, cohort: Cohort, group: str
) -> bool:
    """Return whether a changed record would keep its role through its `group`.

    This requires that `cohort` was drawn by the same groups, and that every new row has a group.
    """
    table = links.table
    if not group or MISSING_CODE in table.columns[group].get_codes()[links.is_new]:
        return False
    # Every index is searched, as a later one may store the group column under another name.
    return any(
        pair_group_column(group, cohort, table.names, stored.names) == {group: cohort.group}
        and _has_recurring_values(table.columns[group], stored.columns[cohort.group])
        for _, stored in read_indexes(snapshot, cohort)
    )


def _pair_most_columns(new: CodedTable, stored: CodedTable) -> ColumnPairs:
    """Pair columns by name or values, or else by position. Return no pairs unless most pair."""
    pairs, widths = pair_by_values(new, stored), (len(new.names), len(stored.names))
    if 2 * len(pairs) > min(widths):
        return pairs
    text_counts = [sum(c.indices is not None for c in t.columns.values()) for t in (new, stored)]
    has_similar_types = 2 * abs(text_counts[0] - text_counts[1]) < min(widths)
    if abs(widths[0] - widths[1]) <= 1 and (has_similar_types or new.size == stored.size):
        return pairs | dict(zip(*find_unpaired_columns(new, stored, pairs), strict=False))
    return {}


@dataclass(frozen=True)
class _IndexComparison:
    """A comparison of the new table with a cohort's index that has mostly the same columns."""

    snapshot: CatalogSnapshot
    links: RecordLinks
    upload: Upload
    cohort: Cohort
    index: LinkageIndex
    stored: CodedTable
    pairs: ColumnPairs

    def check_unmatched_rows(self) -> None:
        """Raise PreconditionError if unmatched rows may be changed or copied records."""
        links, upload = self.links, self.upload
        is_in_version = links.is_in_version[self.cohort.id][self.index.records]
        is_declared = (
            upload.new_records
            or self._is_resolved_by_key()
            or _is_resolved_by_group(self.snapshot, links, self.cohort, upload.group)
        )
        if not (is_in_version.all() or is_declared):
            raise self._build_missing_records_error()
        # `new_records` covers missing records, but not near copies whose originals are in the
        # table.
        self._reject_copies_of_controls(is_in_version | (not upload.new_records))

    def _is_resolved_by_key(self) -> bool:
        """Return whether the key is stable and no unmatched row has a key from this index."""
        key = self.upload.key
        if not (key in self.pairs and has_recurring_key(self.links)):
            return False
        unmatched_keys = self.links.table.columns[key].get_codes()[~self.links.is_kept]
        return not np.isin(unmatched_keys, self.stored.columns[self.pairs[key]].get_codes()).any()

    def _find_possible_keys(self) -> list[str]:
        """Return columns that are unique and complete in both tables, and whose values recur."""
        table, names = self.links.table, []
        for name, stored_name in pair_by_name(table.names, self.stored.names).items():
            column = table.columns[name]
            if (
                # Floating-point measurements are unique only by chance.
                column.values.dtype.kind != "f"
                and len(table.group_rows([name])) == table.size
                and len(self.stored.group_rows([stored_name])) == self.stored.size
                and MISSING_CODE not in column.get_codes()
                and _has_recurring_values(column, self.stored.columns[stored_name])
            ):
                names.append(name)
        return names[:_MAX_SUGGESTED_KEYS]

    def _build_missing_records_error(self) -> PreconditionError:
        dataset, keys = (
            self.snapshot.list_cohort_datasets([self.cohort.id])[-1],
            self._find_possible_keys(),
        )
        if dataset.name and dataset not in self.links.same_name_datasets:
            name = f"name={dataset.name!r}"
        else:
            name = "no `name`" if self.upload.name and not dataset.name else ""
        if self.upload.key in keys:
            action = f"give {name}" if name else "leave at least one other column unchanged"
            remedy = f"its {self.upload.key!r} values recur here, so {action}"
        elif keys:
            alternatives = f" ({format_values(keys[1:])} would also serve)" if keys[1:] else ""
            remedy = f"give key={keys[0]!r}{alternatives}{name and f' and {name}'}"
        else:
            remedy = (
                "give a `key` that identifies each record in both tables; if the stored one has no "
                "such column, first store it again with one added"
            )
        return PreconditionError(
            f"This data cannot be matched with {format_dataset_title(dataset)}: it lacks "
            f"{np.count_nonzero(~self.links.is_in_version[self.cohort.id]):,} of its records, and "
            f"has {np.count_nonzero(~self.links.is_kept):,} rows that match nothing stored. Those "
            "may be the missing records, changed, and treating them as new could release "
            f"controls. If they are, {remedy}. If they are new records, pass new_records=True. "
            "Nothing was stored.",
            reason="UNMATCHED_ROWS",
        )

    def _reject_copies_of_controls(self, is_compared: Bools) -> None:
        links = self.links
        is_withheld = self.snapshot.cohort_files.load_roles(self.cohort.id).is_withheld
        controls = np.flatnonzero(is_compared & is_withheld[self.index.units])
        pairs = {name: self.pairs[name] for name in links.identifying_columns if name in self.pairs}
        rows = np.flatnonzero(links.is_new)
        if len(pairs) < 2 or not (len(controls) and len(rows)):
            return
        for new, stored in (
            (links.table, self.stored),
            quantize_numbers(links.table, self.stored, pairs),
        ):
            sides = (
                NeighborIndex(new, rows, list(pairs)),
                NeighborIndex(stored, controls, list(pairs.values())),
            )
            if copy_count := count_near_copies(*sides):
                dataset = self.snapshot.list_cohort_datasets([self.cohort.id])[-1]
                raise PreconditionError(
                    f"About {max(copy_count, 1):,.0f} added rows are near copies of controls of "
                    f"{format_dataset_title(dataset)}, "
                    "and releasing them would disclose those. If they are further rows of the "
                    "same customers or the like, name the column that they share with `group`. "
                    "If they are the same records under other keys, restore the keys. Otherwise "
                    "leave them out. Nothing was stored."
                )


def find_superseded_cohorts(
    snapshot: CatalogSnapshot, links: RecordLinks, is_control: Bools
) -> list[str]:
    """Return the ids of the cohorts whose members must join the new cohort instead.

    This is necessary when nearly all members are stored records, so that the new controls have too
    few new members to be hidden among.

    Raises:
        PreconditionError: If such a cohort already has controls or recipients.
    """
    is_new = links.cohort_indices == UNMATCHED
    new_member_count, new_control_count = (
        np.count_nonzero(is_new & side) for side in (~is_control, is_control)
    )
    if new_control_count <= new_member_count or new_member_count > (
        1 - _MIN_KNOWN_MEMBER_SHARE
    ) * np.count_nonzero(~is_control):
        return []
    for cohort_id in links.cohort_ids:
        cohort = snapshot.cohorts[cohort_id]
        holder = format_dataset_title(snapshot.list_cohort_datasets([cohort_id])[-1])
        if cohort.controls:
            raise PreconditionError(
                f"These members already have controls, in {holder}, and cannot be given others: a "
                "suspect that remembers queries could tell the two apart. Use that dataset."
            )
        if cohort.recipients:
            raise PreconditionError(
                f"Copies of these members were given out from {holder}, and would no longer trace "
                "if controls were added. Go on using it, or delete it and register again."
            )
    return list(links.cohort_ids)


def check_roles(snapshot: CatalogSnapshot, links: RecordLinks, is_control: Bools) -> list[str]:
    """Raise PreconditionError if `is_control` contradicts too many stored roles.

    Returns:
        A note on the tolerated conflicts, if there are any.
    """
    has_other_role = ((links.cohort_indices != UNMATCHED) | links.is_foreign_row) & (
        links.is_withheld != is_control
    )
    conflict_count, row_count = int(np.count_nonzero(has_other_role)), links.table.size
    if conflict_count > max(
        _MAX_CHANCE_CONFLICT_SHARE * row_count,
        row_count - len(links.table.group_rows(links.identifying_columns)),
    ):
        exposed_count = int(np.count_nonzero(has_other_role & ~is_control))
        holders = snapshot.list_cohort_datasets(links.overlaps) or list(snapshot.datasets.values())
        raise PreconditionError(
            f"These records already have other roles, in {format_dataset_title(holders[-1])}: "
            f"{exposed_count:,} of the members are controls there, and "
            f"{conflict_count - exposed_count:,} of the controls are members. A record keeps its "
            "role. Use that dataset, or seal the data for its next version. If its controls "
            "really are out, delete it first."
        )
    note = (
        f"{conflict_count:,} rows are identical to records with the other role, and keep that one."
    )
    return [note] if conflict_count else []
