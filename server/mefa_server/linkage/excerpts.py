"""Links an excerpt, which is a table of unknown origin, to the rows of a stored table.

An excerpt may have any of the stored rows and columns, under any names, with rounded numbers, and
among rows and columns from elsewhere. Several pairings of the columns are tried on a sample of its
rows. The best is refined on the rows that nearly match, and then used for an exact join.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import scipy

from mefa_server.data.coded_table import (
    CodedColumn,
    CodedTable,
    ColumnPairs,
    find_first_rows,
    sample_evenly,
)
from mefa_server.data.table import get_finite_values, get_value_type
from mefa_server.formats.cell_codes import compute_column_codes, compute_table_codes
from mefa_server.linkage.links import find_row_number_columns, pair_by_name
from mefa_server.linkage.near_duplicates import NeighborIndex
from mefa_server.linkage.precision import TIE_RULES, Precision, infer_precision
from mefa_server.stats.arrays import Bools, Floats, Ints

NO_MATCH, AMBIGUOUS = -1, -2

_SAMPLE_SIZE = 512  # rows on which columns are compared
_SCORED_ROW_COUNT = 5_000  # rows on which a pairing is scored
_MAX_COLUMN_COMPARISONS = 500**2  # Wider tables are paired only by name or by position.
_PROBE_COUNT = 64  # rows whose values are looked up in every stored column
_MAX_LOOKUPS_PER_PROBE, _MAX_VOTES_PER_PROBE = 2_000, 250_000
_PROBE_QUANTILES = (0.9, 0.5)  # of their scores, since rows from elsewhere score lower
_MAX_REFINEMENTS = 5
_MAX_DROPPED_CANDIDATES = 3  # per refinement
_SUFFICIENT_MATCH_RATE = 0.99  # ends the search
_MIN_IMPROVEMENT = 1.02  # for a pairing that has fewer columns than the best so far
# The fractions of a column's values that must occur in its partner. Each gives one pairing.
_CONTAINMENT_THRESHOLDS = (0.02, 0.5, 0.95)
# Likewise for the fractions of nearly matching rows in which two columns must be equal.
_AGREEMENT_THRESHOLDS = (0.8, 0.99)
_ABSENT_VALUE_COUNT = 0.01  # the pseudo-count of a value that a stored column lacks
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 2e-7, 1e-15


@dataclass(frozen=True)
class ExcerptLinks:
    """The result of a join.

    Attributes:
        pairs: The columns that were joined.
        identities: For each row, the identity of its stored rows, `NO_MATCH` or `AMBIGUOUS`.
        chance_count: The estimated number of unambiguous matches that are coincidences.
    """

    pairs: ColumnPairs
    identities: Ints
    chance_count: float

    @property
    def excess_count(self) -> float:
        """The number of unambiguous matches beyond those that chance explains."""
        return np.count_nonzero(self.identities >= 0) - self.chance_count


class Excerpt:
    """The codes of an excerpt, and the precision of its numeric columns."""

    def __init__(self, arrow: pa.Table) -> None:
        self.table = table = compute_table_codes(arrow)
        # A copy has gaps in its ids, so consecutive integers do not identify its rows.
        counters = [
            name
            for name in find_row_number_columns(table)
            if np.ptp(table.columns[name].values.astype(np.int64)) == table.size - 1
        ]
        self.names = [name for name in table.names if name not in counters]
        self.sample_rows = sample_evenly(np.arange(table.size), _SAMPLE_SIZE)
        self.precisions: dict[str, Precision] = {}
        for name in _list_numeric_columns(arrow):
            is_narrow = arrow[name].type == pa.float32()
            tolerance = _FLOAT32_TOLERANCE if is_narrow else _FLOAT64_TOLERANCE
            if precision := infer_precision(get_finite_values(arrow[name]), tolerance):
                self.precisions[name] = precision

    def get_intervals(self, rows: Ints, is_rounded: bool) -> tuple[Floats, Floats]:
        """Return the bounds of the values that the cells stand for, with shape [column, row]."""
        values = np.array([_get_values(self.table.columns[name], rows) for name in self.names])
        radii = np.zeros_like(values)
        with np.errstate(invalid="ignore", over="ignore"):
            for index, name in enumerate(self.names):
                if is_rounded and (precision := self.precisions.get(name)):
                    step = 10 ** -precision.get_decimals(values[index])
                    # Fractions are coded at float32 precision, and integers exactly.
                    error = _FLOAT32_TOLERANCE * np.abs(values[index]) * (step < 1)
                    radii[index] = step / 2 + error
            return values - radii, values + radii


def link_excerpt(excerpt: Excerpt, stored: pa.Table, identities: Ints) -> ExcerptLinks:
    """Link the rows of `excerpt` to those of `stored`.

    Args:
        excerpt: The table to link.
        stored: The stored rows.
        identities: A non-negative integer for each stored row. A row of `excerpt` is `AMBIGUOUS` if
            it matches stored rows that differ in it.

    Returns:
        The links, which are empty if chance explains half of the matches.
    """
    if excerpt.names and len(stored):
        links = _ExcerptLinker(excerpt, stored, identities).link_rows()
        if links and links.excess_count >= links.chance_count:
            return links
    return ExcerptLinks({}, np.full(excerpt.table.size, NO_MATCH), 0)


def join_identities(new: CodedTable, old: CodedTable, rows: Ints, identities: Ints) -> ExcerptLinks:
    """Join `rows` of `new` to `old`, on all columns of `old`, which have the names of `new`."""
    groups = old.group_rows(old.names)
    lowest, highest = np.full(len(groups), identities.max()), np.zeros(len(groups), np.int64)
    np.minimum.at(lowest, groups.group_ids, identities)
    np.maximum.at(highest, groups.group_ids, identities)
    is_unambiguous = lowest == highest
    found = groups.find_groups(new.hash_rows(old.names, rows))
    matches = np.where(found < 0, NO_MATCH, np.where(is_unambiguous, lowest, AMBIGUOUS)[found])
    # By the Good-Turing estimate, another row of the same population matches nothing as often as a
    # stored row is unique, and matches one row as often as a stored row has exactly one duplicate.
    pair_count = np.count_nonzero((np.bincount(groups.group_ids) == 2) & ~is_unambiguous)
    odds = 2 * pair_count / max(int(np.count_nonzero(is_unambiguous)), 1)
    return ExcerptLinks({}, matches, float(odds * np.count_nonzero(found < 0)))


def _list_numeric_columns(arrow: pa.Table) -> list[str]:
    return [
        field.name
        for field in arrow.schema
        if get_value_type(field.type) in ("INTEGER", "NUMBER")
        and not (pa.types.is_nested(field.type) or pa.types.is_temporal(field.type))
    ]


def _get_values(column: CodedColumn, rows: Ints | slice) -> Floats:
    """Return the codes as floats, which for numbers are their values."""
    return column.get_codes(rows).view(np.float64)


class _ExcerptLinker:
    """The search for the pairing of columns that links the most rows."""

    def __init__(self, excerpt: Excerpt, arrow: pa.Table, identities: Ints) -> None:
        self._excerpt, self._arrow, self._identities = excerpt, arrow, identities
        self._stored = compute_table_codes(arrow)
        self._numeric_names = set(_list_numeric_columns(arrow))
        self._scored_rows = sample_evenly(np.arange(excerpt.table.size), _SCORED_ROW_COUNT)
        self._can_compare_all = (
            len(excerpt.names) * len(self._stored.names) <= _MAX_COLUMN_COMPARISONS
        )
        self._rounded_columns: dict[tuple[str, Precision, int], CodedColumn] = {}
        self._tried: list[tuple[ColumnPairs, int]] = []
        self._best: ExcerptLinks | None = None
        self._best_tie_rule = 0

    def link_rows(self) -> ExcerptLinks | None:
        """Return the join on the best pairing, or None if no columns can be paired."""
        for pairs, tie_rule in self._generate_candidates():
            self._score_pairs(pairs, tie_rule)
            if self._best and (
                self._best.excess_count >= _SUFFICIENT_MATCH_RATE * len(self._scored_rows)
            ):
                break
        rows = np.arange(self._excerpt.table.size)
        return self._best and self._join_rows(self._best.pairs, self._best_tie_rule, rows)

    def _generate_candidates(self) -> Iterator[tuple[ColumnPairs, int]]:
        """Yield pairings with the index of a tie rule. Later ones depend on the best so far."""
        new_names, old_names = self._excerpt.names, self._stored.names
        by_name = pair_by_name(new_names, old_names)
        if len(by_name) == len(new_names):
            yield by_name, 0
        seeds = list(self._pair_by_likelihood(by_name)) if self._can_compare_all else []
        by_position = dict(zip(new_names, old_names, strict=False))
        yield from ((pairs, 0) for pairs in [*seeds, by_name, by_position])
        # Until a pairing matches rows, the likeliest is a better start than the best.
        start, refined = seeds[0] if seeds else by_name, list[ColumnPairs]()
        yield from ((start, index) for index in range(len(TIE_RULES)))
        if seeds:
            yield from ((pairs, self._best_tie_rule) for pairs in self._pair_by_rare_values(start))
        while seeds and start not in refined and len(refined) < _MAX_REFINEMENTS:
            yield from ((pairs, self._best_tie_rule) for pairs in self._refine_pairs(start))
            refined.append(start)
            start = self._best.pairs if self._best else start
        if best := self._best:
            yield from ((best.pairs, index) for index in range(len(TIE_RULES)))

    def _score_pairs(self, pairs: ColumnPairs, tie_rule: int) -> None:
        if not pairs or (pairs, tie_rule) in self._tried:
            return
        self._tried.append((pairs, tie_rule))
        links = self._join_rows(pairs, tie_rule, self._scored_rows)
        if best := self._best:
            is_narrower = len(pairs) < len(best.pairs)
            margin = (_MIN_IMPROVEMENT - 1) * abs(best.excess_count) * is_narrower
            if links.excess_count <= best.excess_count + margin:
                return
        self._best, self._best_tie_rule = links, tie_rule

    def _join_rows(self, pairs: ColumnPairs, tie_rule: int, rows: Ints) -> ExcerptLinks:
        aligned = self._align_columns(pairs, tie_rule)
        links = join_identities(self._excerpt.table, aligned, rows, self._identities)
        return replace(links, pairs=pairs)

    def _align_columns(self, pairs: ColumnPairs, tie_rule: int) -> CodedTable:
        """Return the paired stored columns, with the excerpt's names and precision."""
        columns = []
        for name, old_name in pairs.items():
            column, precision = self._stored.columns[old_name], self._excerpt.precisions.get(name)
            if precision and old_name in self._numeric_names:
                if (key := (old_name, precision, tie_rule)) not in self._rounded_columns:
                    values = get_finite_values(self._arrow[old_name])
                    rounded = precision.round_values(values, TIE_RULES[tie_rule])
                    self._rounded_columns[key] = (
                        column
                        if np.array_equal(rounded, values, equal_nan=True)
                        else compute_column_codes(name, pa.chunked_array([rounded]))
                    )
                column = self._rounded_columns[key]
            columns.append(replace(column, name=name))
        return CodedTable(columns)

    def _compare_distributions(self) -> tuple[Floats, Floats]:
        """Compare each column's values with each stored column.

        Returns:
            Their log-likelihood up to a constant, and the fraction that the stored column contains.
        """
        rows = self._excerpt.sample_rows
        intervals = [self._excerpt.get_intervals(rows, each) for each in (False, True)]
        likelihoods, containments = [], []
        for name, column in self._stored.columns.items():
            lower, upper = intervals[name in self._numeric_names]
            values = np.sort(_get_values(column, slice(None)))
            counts = values.searchsorted(upper, "right") - values.searchsorted(lower, "left")
            likelihoods.append(np.log1p(counts / _ABSENT_VALUE_COUNT).mean(axis=1))
            containments.append((counts > 0).mean(axis=1))
        return np.transpose(likelihoods), np.transpose(containments)

    def _pair_by_likelihood(self, by_name: ColumnPairs) -> Iterator[ColumnPairs]:
        """Yield pairings by the columns' distributions: first respecting `by_name`, then not."""
        likelihoods, containments = self._compare_distributions()
        is_named = self._to_matrix(by_name) * (containments >= _CONTAINMENT_THRESHOLDS[0])
        for scores in (likelihoods + is_named * likelihoods.sum(), likelihoods):
            for threshold in _CONTAINMENT_THRESHOLDS:
                yield self._assign_columns(scores, containments >= threshold)

    def _refine_pairs(self, pairs: ColumnPairs) -> Iterator[ColumnPairs]:
        """Yield pairings of the columns that agree on the rows that nearly match on `pairs`."""
        if len(pairs) < 2:
            return
        excerpt, stored = self._excerpt, self._stored
        aligned = self._align_columns(pairs, self._best_tie_rule)
        index = NeighborIndex(aligned, np.arange(stored.size), list(pairs))
        found = index.find_neighbors(
            [excerpt.table.columns[name].get_codes(excerpt.sample_rows) for name in pairs]
        )
        order = np.argsort(found.distances, kind="stable")
        first = find_first_rows(found.sample_indices[order], len(excerpt.sample_rows))
        nearest = order[first[first >= 0]]
        rows = excerpt.sample_rows[found.sample_indices[nearest]]
        # Rows from elsewhere have more distant neighbors, so each cutoff gives its own estimate.
        cutoffs = np.unique(distances := found.distances[nearest])
        agreements = self._measure_agreement(
            rows, found.rows[nearest], distances <= cutoffs[:, None]
        )
        yield from self._pair_by_agreement(agreements, pairs)
        # False neighbors also disagree in correct pairs, so the worst pairs are dropped singly too.
        for agreement in agreements[cutoffs > 0][:1]:
            disagreement = ((1 - agreement) * self._to_matrix(pairs)).sum(axis=1)
            for worst in np.argsort(-disagreement)[:_MAX_DROPPED_CANDIDATES]:
                yield {name: old for name, old in pairs.items() if name != excerpt.names[worst]}

    def _pair_by_rare_values(self, pairs: ColumnPairs) -> Iterator[ColumnPairs]:
        """Yield pairings from the stored rows that have a row's rare values in any columns.

        This distinguishes columns that have one distribution, such as standardized features.
        """
        rows, size = sample_evenly(self._excerpt.sample_rows, _PROBE_COUNT), self._stored.size
        intervals = [self._excerpt.get_intervals(rows, each) for each in (False, True)]
        orders, bounds = [], []
        for name, column in self._stored.columns.items():
            lower, upper = intervals[name in self._numeric_names]
            values = _get_values(column, slice(None))
            orders.append(np.argsort(values).astype(np.int32))
            values = values[orders[-1]]
            bounds.append([values.searchsorted(lower, "left"), values.searchsorted(upper, "right")])
        stored_rows, scores = np.zeros(len(rows), np.int64), np.zeros(len(rows))
        # Both have the shape [stored column, column].
        for index, (starts, ends) in enumerate(np.transpose(bounds, (3, 1, 0, 2))):
            counts, votes = (ends - starts).ravel(), np.zeros(size)
            rarest = np.flatnonzero(counts)[np.argsort(counts[counts > 0])[:_MAX_LOOKUPS_PER_PROBE]]
            for cell in rarest[counts[rarest].cumsum() <= _MAX_VOTES_PER_PROBE]:
                voters = orders[cell // starts.shape[1]][starts.flat[cell] : ends.flat[cell]]
                votes[voters] += np.log(size / len(voters))
            stored_rows[index], scores[index] = votes.argmax(), votes.max()
        is_selected = scores >= np.quantile(scores, _PROBE_QUANTILES)[:, None]
        agreements = self._measure_agreement(rows, stored_rows, is_selected)
        yield from self._pair_by_agreement(agreements, pairs)

    def _measure_agreement(self, rows: Ints, stored_rows: Ints, is_selected: Bools) -> Floats:
        """Return how often each column of `rows` equals each column of `stored_rows`.

        `is_selected` has the shape [selection, row], and the result [selection, column, stored].
        """
        weights = is_selected / is_selected.sum(axis=1, keepdims=True)
        intervals = [self._excerpt.get_intervals(rows, each) for each in (False, True)]
        agreements = []
        for name, column in self._stored.columns.items():
            lower, upper = intervals[name in self._numeric_names]
            values = _get_values(column, stored_rows)
            is_equal = (lower <= values) & (values <= upper) | np.isnan(lower) & np.isnan(values)
            agreements.append(weights @ is_equal.T)
        return np.stack(agreements, axis=-1)

    def _pair_by_agreement(self, agreements: Floats, pairs: ColumnPairs) -> Iterator[ColumnPairs]:
        """Yield the pairings that `agreements` supports. Ties are broken in favor of `pairs`."""
        for agreement in agreements:
            for threshold in _AGREEMENT_THRESHOLDS:
                scores = agreement + 1e-6 * self._to_matrix(pairs)
                yield self._assign_columns(scores, agreement >= threshold)

    def _assign_columns(self, scores: Floats, is_allowed: Bools) -> ColumnPairs:
        """Return the allowed pairs that maximize the sum of `scores`."""
        rows, columns = scipy.optimize.linear_sum_assignment(scores * is_allowed, maximize=True)
        return {
            self._excerpt.names[row]: self._stored.names[column]
            for row, column in zip(rows, columns, strict=True)
            if is_allowed[row, column]
        }

    def _to_matrix(self, pairs: ColumnPairs) -> Bools:
        partners = np.array([pairs.get(name) for name in self._excerpt.names], object)
        return np.asarray(partners[:, None] == np.array(self._stored.names, object))
