"""Pairs the columns of a new and a stored table, and links their rows by key or by values."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import scipy

from mefa_server.data.coded_table import (
    CodedTable,
    Codes,
    ColumnPairs,
    find_first_rows,
    sample_evenly,
)
from mefa_server.data.table import format_values
from mefa_server.linkage.near_duplicates import count_rekeyed_records
from mefa_server.stats.arrays import Bools, Ints

# The relation between the two datasets' names. A key is scoped to a name, so across names the
# other columns must confirm a match.
NameRelation = Literal["same", "none", "other"]

# Identifying columns distinguish this fraction of rows. Census tables without weights reach 0.87.
_MIN_DISTINCT_FRACTION = 0.8
_MAX_COMPARED_ROWS = 2_000
_MIN_COMPARED_ROWS = 20  # needed to determine whether a column is stable
_WIDEST_JOIN_WEIGHT = 1.05  # offsets the extra rows that fewer columns match by chance
_MIN_EXCESS_MATCH_RATE = 0.1  # the fraction of rows that must match beyond chance

_MAX_COLUMN_COMPARISONS = 200**2
_MIN_COLUMN_OVERLAP = 0.02  # between the value distributions of two columns


class AmbiguousIdentityError(Exception):
    """The rows cannot be linked reliably.

    The message completes the sentence "This data cannot be matched with ...: ".
    """


@dataclass(frozen=True)
class Links:
    """A grouping of the rows of both tables, in which rows of one group are the same record."""

    pairs: ColumnPairs  # every column that the tables share
    joined_on: ColumnPairs
    new_group_ids: Ints
    old_group_ids: Ints  # -1 if the new table has no row of that group
    group_count: int

    @cached_property
    def old_rows(self) -> Ints:
        """For each new row, the index of the first linked old row, or -1."""
        return find_first_rows(self.old_group_ids, self.group_count)[self.new_group_ids]

    def find_new_rows(self) -> Ints:
        """Return, for each old row, the index of the first linked new row, or -1."""
        first = find_first_rows(self.new_group_ids, self.group_count)
        return np.where(self.old_group_ids >= 0, first[self.old_group_ids], -1)

    def propagate_mask(self, old: Bools) -> Bools:
        """Return a mask of the new rows that are linked to a row in the mask `old`."""
        is_marked = np.zeros(self.group_count + 1, bool)
        is_marked[self.old_group_ids[old]] = True
        return np.asarray(is_marked[self.new_group_ids])

    def restrict_rows(self, new: Bools, old: Bools) -> Links:
        """Return only the links between the rows in the masks `new` and `old`."""
        if new.all() and old.all():
            return self
        is_selected = np.bincount(self.new_group_ids[new], minlength=self.group_count + 1) > 0
        return replace(
            self,
            new_group_ids=np.where(new, self.new_group_ids, self.group_count),
            old_group_ids=np.where(old & is_selected[self.old_group_ids], self.old_group_ids, -1),
            group_count=self.group_count + 1,
        )

    def __len__(self) -> int:
        return int(np.count_nonzero(self.old_group_ids >= 0))


def normalize_column_name(name: str) -> str:
    """Return `name` without letter case or punctuation, or unchanged if nothing would remain."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def pair_by_name(new: list[str], old: list[str]) -> ColumnPairs:
    """Pair the names that are equal, either exactly or after normalization."""
    exact = set(new) & set(old)
    loose = {normalize_column_name(name): name for name in old if name not in exact}
    matches = {
        name: name if name in exact else loose.pop(normalize_column_name(name), "") for name in new
    }
    return {name: other for name, other in matches.items() if other}


def find_unpaired_columns(
    new: CodedTable, old: CodedTable, pairs: ColumnPairs
) -> tuple[list[str], list[str]]:
    """Return the column names of `new`, and those of `old`, that are not in `pairs`."""
    paired = set(pairs.values())
    return [n for n in new.names if n not in pairs], [n for n in old.names if n not in paired]


def pair_by_values(new: CodedTable, old: CodedTable, excluded: Collection[str] = ()) -> ColumnPairs:
    """Pair columns by name, and the remaining ones by the frequencies of their values.

    Columns of `new` in `excluded` are paired only by name. The caller must confirm the inferred
    pairs on the linked rows.
    """
    by_name = pair_by_name(new.names, old.names)
    new_names, old_names = find_unpaired_columns(new, old, by_name)
    new_names = [name for name in new_names if name not in excluded]
    if not 0 < len(new_names) * len(old_names) <= _MAX_COLUMN_COMPARISONS:
        return by_name
    sketches = [old.get_sketch(name) for name in old_names]
    values, frequencies = (np.concatenate(arrays) for arrays in zip(*sketches, strict=True))
    columns = np.arange(len(old_names)).repeat([len(arrays) for arrays, _ in sketches])
    overlap = np.zeros((len(new_names), len(old_names)))
    for row, (new_values, new_frequencies) in enumerate(map(new.get_sketch, new_names)):
        indices = new_values.searchsorted(values).clip(max=len(new_values) - 1)
        overlap[row] = np.bincount(
            columns,
            np.fmin(frequencies, new_frequencies[indices] * (new_values[indices] == values)),
        )
    # Ties are broken by column order.
    distances = np.subtract.outer(np.arange(len(new_names)), np.arange(len(old_names))) ** 2
    rows, matches = scipy.optimize.linear_sum_assignment(1e-9 * distances - overlap)
    threshold = max(_MIN_COLUMN_OVERLAP, np.quantile(overlap[rows, matches], 0.25) / 2)
    pairs = by_name | {
        new_names[row]: old_names[match]
        for row, match in zip(rows, matches, strict=True)
        if overlap[row, match] >= threshold
    }
    # Unrelated tables can have one or two similar columns, such as a date.
    return pairs if 2 * len(pairs) > min(len(new.names), len(old.names)) else by_name


def find_row_number_columns(table: CodedTable) -> list[str]:
    """Return the names of the columns that only number the rows.

    Sorting changes such columns, and unrelated tables have the same values in them.
    """
    names = []
    for name, column in table.columns.items():
        if column.indices is None and column.values.dtype.kind == "i":
            span = int(column.values.max()) - int(column.values.min())
            may_be_counter = table.size - 1 <= span < 2 * table.size or name.startswith("Unnamed: ")
            names += [name] * (may_be_counter and len(table.group_rows([name])) == table.size)
    return names


def select_identifying_columns(table: CodedTable, counter_columns: list[str]) -> list[str]:
    """Return the columns that identify a record.

    These are all columns, without `counter_columns` if the others distinguish enough rows.
    """
    other_columns = [name for name in table.names if name not in counter_columns]
    is_sufficient = (
        other_columns
        and counter_columns
        and len(table.group_rows(other_columns)) >= _MIN_DISTINCT_FRACTION * table.size
    )
    return other_columns if is_sufficient else table.names


def join_tables(new: CodedTable, old: CodedTable, on: ColumnPairs, pairs: ColumnPairs) -> Links:
    """Link the rows that are equal in the columns `on`. `pairs` lists all shared columns."""
    groups = new.group_rows(on)
    return Links(
        pairs, on, groups.group_ids, groups.find_groups(old.hash_rows(on.values())), len(groups)
    )


def is_column_stable(new_codes: Codes, old_codes: Codes) -> bool | None:
    """Return whether Cohen's kappa between the codes exceeds 0.5, or None for a constant column."""
    chance = np.mean(new_codes == np.random.default_rng(0).permutation(old_codes))
    return bool(np.mean(new_codes == old_codes) > (1 + chance) / 2) if chance < 1 else None


def link_by_key(
    new: CodedTable, old: CodedTable, key: str, name_relation: NameRelation
) -> Links | None:
    """Link rows by the column `key`, or return None if it does not relate the two tables.

    Raises:
        AmbiguousIdentityError: Records have moved to other keys, or the datasets have the same name
            and all other columns differ under equal keys.
    """
    by_name, pairs = pair_by_name(new.names, old.names), pair_by_values(new, old)
    if key not in pairs or not (links := join_tables(new, old, {key: pairs[key]}, pairs)):
        return None
    name_relation = name_relation if key in by_name else "other"
    old_rows = sample_evenly(np.flatnonzero(links.old_group_ids >= 0), _MAX_COMPARED_ROWS)
    if len(old_rows) < _MIN_COMPARED_ROWS:
        return replace(links, pairs=by_name) if name_relation == "same" else None
    new_rows = links.find_new_rows()[old_rows]
    shared = {n: other for n, other in pairs.items() if n != key}
    stability = {
        name: is_column_stable(
            new.columns[name].get_codes(new_rows), old.columns[other].get_codes(old_rows)
        )
        for name, other in shared.items()
    }
    stable = {name: other for name, other in shared.items() if stability[name]}
    changed_count = list(stability.values()).count(False)
    if name_relation == "same" and changed_count > 1 and not stable:
        raise AmbiguousIdentityError(
            f"under the same values of {key!r}, every other column differs. If the rows were "
            "numbered afresh, use a key that follows each record. If every column was edited, "
            "leave one unchanged in this version. If it is other data, give it another `name` and "
            "pass new_records=True."
        )
    if not (
        name_relation == "same"
        or len(stable) > changed_count
        or (name_relation == "none" and stable)
    ):
        return None
    # A shifted key would give each later record the role of another record.
    if rekeyed_count := count_rekeyed_records(new, old, links.old_rows, shared, stable):
        raise AmbiguousIdentityError(
            f"{rekeyed_count:,} of its records are here under another {key!r}, as when rows are "
            "numbered afresh. Use a key that follows each record."
        )
    return replace(links, pairs=by_name | links.joined_on | stable)


def link_by_values(
    new: CodedTable,
    old: CodedTable,
    identifying_columns: list[str],
    counter_columns: list[str],
    name_relation: NameRelation,
) -> Links | None:
    """Link rows by their shared columns, which are paired by name, position or values.

    Args:
        new: The new table.
        old: The stored table.
        identifying_columns: The columns of `new` that identify a record.
        counter_columns: The columns of `new` that only number its rows.
        name_relation: How the names of the two datasets are related.

    Returns:
        The links, or None if the tables are unrelated.

    Raises:
        AmbiguousIdentityError: The tables have records in common, but their shared columns do not
            identify those records.
    """
    by_name = pair_by_name(new.names, old.names)
    new_names, old_names = find_unpaired_columns(new, old, by_name)
    has_distinct_columns = bool(new_names and old_names) and name_relation != "same"
    by_position = by_name | dict(zip(new_names, old_names, strict=False))
    pairings = [by_position, pair_by_values(new, old, counter_columns), by_name]
    candidates = []
    for pairs in (
        candidate for n, candidate in enumerate(pairings) if candidate not in pairings[:n]
    ):
        on = {
            n: pairs[n]
            for n in identifying_columns
            if n in pairs and not (has_distinct_columns and n in counter_columns)
        }
        if name_relation == "same" and len(on) < len(
            identifying_columns
        ):  # the row numbers may be needed
            on |= {
                n: pairs[n]
                for n in counter_columns
                if n in pairs and not can_identify_rows(new, on, identifying_columns)
            }
        candidates += [join_tables(new, old, on, pairs)] if on else []
    widest = max((len(candidate.joined_on) for candidate in candidates), default=0)
    candidates.sort(
        key=lambda candidate: (
            -len(candidate) * (_WIDEST_JOIN_WEIGHT if len(candidate.joined_on) == widest else 1)
        )
    )
    ambiguity = None
    for links in filter(None, candidates):
        try:
            if _is_reliable(new, old, links, identifying_columns, name_relation):
                return _confirm_column_pairs(new, old, links, by_name)
        except AmbiguousIdentityError as error:
            ambiguity = error
    if ambiguity:
        raise ambiguity
    return None


def link_by_photo(new: CodedTable, old: CodedTable) -> Links | None:
    """Link rows by their photos, or return None if the tables have no photo in common.

    Photos, like arrays, are a table's first column. Their codes never collide by chance.
    """
    new_name, old_name = new.names[0], old.names[0]
    if not (links := join_tables(new, old, on := {new_name: old_name}, on)):
        return None
    by_name, by_values = pair_by_name(new.names[1:], old.names[1:]), pair_by_values(new, old)
    if len(new.names) == len(old.names) == 2:  # one label is too little to pair by values
        by_values = {new.names[1]: old.names[1]}
    inferred = {name: other for name, other in by_values.items() if other != old_name}
    return _confirm_column_pairs(new, old, replace(links, pairs=inferred | by_name | on), by_name)


def _confirm_column_pairs(
    new: CodedTable, old: CodedTable, links: Links, by_name: ColumnPairs
) -> Links:
    """Drop the inferred column pairs whose values disagree on the linked rows.

    This matters because a paired column is tested on the old column's values.
    """
    if not (inferred := links.pairs.keys() - by_name.keys() - links.joined_on.keys()):
        return links
    new_rows = sample_evenly(np.flatnonzero(links.old_rows >= 0), _MAX_COMPARED_ROWS)
    old_rows = links.old_rows[new_rows]
    pairs = {
        name: other
        for name, other in links.pairs.items()
        if name not in inferred
        or is_column_stable(
            new.columns[name].get_codes(new_rows), old.columns[other].get_codes(old_rows)
        )
    }
    return replace(links, pairs=pairs)


def can_identify_rows(
    table: CodedTable, names: ColumnPairs | list[str], identifying_columns: list[str]
) -> bool:
    """Return whether `names` distinguish rows nearly as well as `identifying_columns`."""
    return bool(names) and len(table.group_rows(names)) >= _MIN_DISTINCT_FRACTION * len(
        table.group_rows(identifying_columns)
    )


def _is_reliable(
    new: CodedTable,
    old: CodedTable,
    links: Links,
    identifying_columns: list[str],
    name_relation: NameRelation,
) -> bool:
    """Return whether rows that agree on the joined columns are the same record.

    Unrelated tables can share a column, such as a label named `y`.
    """
    old_identifying = (
        select_identifying_columns(old, find_row_number_columns(old))
        if len(links.joined_on) < len(old.names)
        else []
    )
    joined = list(links.joined_on.values())
    covers_old = set(old_identifying) <= set(joined)
    if can_identify_rows(new, links.joined_on, identifying_columns) and (
        covers_old or can_identify_rows(old, joined, old_identifying)
    ):
        return True
    # A row matches an unrelated table about as often as it has a duplicate in its own table.
    is_related = any(
        np.mean(has_match)
        > 1 - np.mean(np.bincount(groups)[groups] == 1) ** 2 + _MIN_EXCESS_MATCH_RATE
        for has_match, groups in (
            (links.old_group_ids >= 0, links.new_group_ids),
            (links.old_rows >= 0, old.group_rows(joined).group_ids),
        )
    )
    if covers_old:
        return is_related or name_relation == "same"
    if is_related:
        raise AmbiguousIdentityError(
            f"they have records in common, but the columns that they share, "
            f"{format_values(list(links.joined_on))}, do not tell which is which. Keep more of its "
            "columns, and choose among them when you build a fingerprint; or give a `key`."
        )
    return False
