"""Detects altered copies of stored rows: near duplicates, and records whose key has changed.

Both tests compare the number of matches with the number that chance would explain.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from mefa_server.data.coded_table import (
    CodedColumn,
    CodedTable,
    Codes,
    ColumnPairs,
    combine_hashes,
    sample_evenly,
)
from mefa_server.stats.arrays import Bools, Ints

_SAMPLE_SIZE = 128  # rows that are looked up to test for near copies
_BASELINE_SAMPLE_SIZE = 512  # rows that estimate how often a row has a neighbor by chance
_MAX_BUCKET_SIZE = 2_000  # a hash that more rows share yields no candidates
# A tenth of a wide table's columns may differ, clamped to this range.
_MIN_DISTANCE_LIMIT, _MAX_DISTANCE_LIMIT = 3, 7

_MAX_PATTERNS = 64  # only the most frequent patterns are tested
_NEAR_COPY_ALPHA = 1e-4  # for each tested difference
_GRID_STEP = 0.125  # standard deviations


_Difference = int | np.uint64  # a count of differing columns, or a bit mask of them

_REKEYING_ALPHA = 1e-3
_MIN_REKEYED_FRACTION = 0.2  # of the rows that differ widely from the old row with their key


@dataclass(frozen=True)
class _Neighbors:
    """Pairs of a sampled row and a nearby row. Each array has one value per pair."""

    sample_indices: Ints
    rows: Ints
    distances: Ints
    patterns: Codes  # one bit per differing column, at the column's index modulo 64

    def filter_pairs(self, mask: Bools) -> _Neighbors:
        return _Neighbors(*(array[mask] for array in vars(self).values()))

    def list_differences(self) -> list[_Difference]:
        """Return every distance that occurs, and the most frequent column patterns."""
        patterns, counts = np.unique(self.patterns, return_counts=True)
        most_frequent = patterns[np.argsort(-counts, kind="stable")[:_MAX_PATTERNS]]
        return [*np.unique(self.distances).tolist(), *most_frequent]

    def match_difference(self, difference: _Difference, include_smaller: bool = False) -> Bools:
        """Return a mask of the pairs with `difference`, or at most that if `include_smaller`."""
        if isinstance(difference, int):
            return self.distances <= difference if include_smaller else self.distances == difference
        return np.asarray(
            (self.patterns | difference if include_smaller else self.patterns) == difference
        )

    def count_samples(self, difference: _Difference, include_smaller: bool = False) -> int:
        """Return the number of sampled rows that have a neighbor with `difference`."""
        return int(
            np.count_nonzero(
                np.bincount(self.sample_indices[self.match_difference(difference, include_smaller)])
            )
        )


def get_max_distance(column_count: int) -> int:
    """Return the maximum number of columns in which an altered copy differs from its record."""
    return min(max(_MIN_DISTANCE_LIMIT, column_count // 10), _MAX_DISTANCE_LIMIT, column_count // 2)


class NeighborIndex:
    """An index for finding near neighbors among `rows` of `table`, on the columns `names`."""

    def __init__(self, table: CodedTable, rows: Ints, names: list[str]) -> None:
        self.table, self.rows, self.names = table, rows, names
        self._max_distance = get_max_distance(len(names))
        self._blocks: list[tuple[list[int], Codes]] = []

    def get_codes(self, rows: Ints) -> list[Codes]:
        """Return the codes of `rows` in each of the indexed columns."""
        return [self.table.columns[name].get_codes(rows) for name in self.names]

    @cached_property
    def baseline(self) -> tuple[_Neighbors, int]:
        """The neighbors of a sample of the table's own rows, and the size of that sample."""
        rows = self.rows if len(self.rows) >= _BASELINE_SAMPLE_SIZE else np.arange(self.table.size)
        return self._find_baseline_neighbors(rows)

    @cached_property
    def own_baseline(self) -> tuple[_Neighbors, int]:
        """Like `baseline`, but sampled only from `rows`, which may be denser than the table."""
        return self._find_baseline_neighbors(self.rows)

    def _find_baseline_neighbors(self, rows: Ints) -> tuple[_Neighbors, int]:
        baseline_rows = sample_evenly(rows, _BASELINE_SAMPLE_SIZE)
        neighbors = self.find_neighbors(self.get_codes(baseline_rows))
        # If a row has a neighbor at distance 1, its exact duplicates can also arise by chance.
        # Otherwise they are repeats of the same record.
        is_coarse = np.isin(
            neighbors.sample_indices, neighbors.sample_indices[neighbors.distances == 1]
        )
        is_duplicate = is_coarse & (neighbors.rows != baseline_rows[neighbors.sample_indices])
        return neighbors.filter_pairs((neighbors.distances > 0) | is_duplicate), len(baseline_rows)

    def find_neighbors(self, samples: list[Codes]) -> _Neighbors:
        """Return the rows that differ from a row of `samples` in only a few columns.

        Such a row equals the sampled row in at least one block of columns.
        """
        candidates = [
            _find_equal_hashes(combine_hashes(samples[n] for n in block), h)
            for block, h in self._get_blocks()
        ]
        sample_ids, indices = (np.concatenate(arrays) for arrays in zip(*candidates, strict=True))
        rows = self.rows[indices]
        distances = np.zeros(len(sample_ids), np.int64)
        patterns = np.zeros(len(sample_ids), np.uint64)
        bits = np.uint64(1) << (np.arange(len(self.names)) % 64).astype(np.uint64)
        for name, cells, bit in zip(self.names, samples, bits, strict=True):
            differs = self.table.columns[name].get_codes(rows) != cells[sample_ids]
            distances, patterns = distances + differs, patterns | differs * bit
            if not (close := distances <= self._max_distance).all():
                sample_ids, rows = sample_ids[close], rows[close]
                distances, patterns = distances[close], patterns[close]
        return _Neighbors(sample_ids, rows, distances, patterns)

    def _get_blocks(self) -> list[tuple[list[int], Codes]]:
        """Return the column indices and row hashes of each block, computed on first use.

        There is one block more than the maximum distance, and the high-cardinality columns are
        distributed evenly among the blocks.
        """
        if not self._blocks:
            cardinalities = [
                len(np.unique(codes))
                for codes in self.get_codes(sample_evenly(self.rows, _BASELINE_SAMPLE_SIZE))
            ]
            blocks: list[list[int]] = [[] for _ in range(self._max_distance + 1)]
            for column in np.argsort(cardinalities)[::-1].tolist():
                min(blocks, key=lambda b: sum(np.log1p(cardinalities[n]) for n in b)).append(column)
            self._blocks = [
                (block, self.table.hash_rows((self.names[n] for n in block), self.rows))
                for block in blocks
            ]
        return self._blocks


def _find_equal_hashes(targets: Codes, hashes: Codes) -> tuple[Ints, Ints]:
    """Return each pair of an index in `targets` and an index in `hashes` with equal values."""
    may_be_target = np.zeros(2**16, bool)  # a prefilter, much faster than a search
    may_be_target[targets.view(np.uint16)[3::4]] = True
    indices = np.flatnonzero(may_be_target[hashes.view(np.uint16)[3::4]])
    ascending = np.argsort(targets)
    starts, ends = (targets[ascending].searchsorted(hashes[indices], s) for s in ("left", "right"))
    counts = ends - starts
    counts[np.bincount(starts, counts > 0)[starts] > _MAX_BUCKET_SIZE] = 0
    steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return ascending[starts.repeat(counts) + steps], indices.repeat(counts)


def count_near_copies(new: NeighborIndex, old: NeighborIndex) -> float:
    """Estimate how many rows of one side are altered copies of the other's, beyond chance."""
    small, large = (new, old) if len(new.rows) < len(old.rows) else (old, new)
    copy_count = 0.0
    samples = sample_evenly(small.rows, _SAMPLE_SIZE)
    neighbors = large.find_neighbors(small.get_codes(samples))
    for difference in neighbors.list_differences():
        hits, (baseline, baseline_size) = neighbors.count_samples(difference), large.baseline
        # Smaller differences count too, because rows of one batch share the batch's date.
        table_rate = (baseline.count_samples(difference, include_smaller=True) + 0.25) / (
            baseline_size + 1
        )
        # Both sides must be dense, as several copies of each record make one side dense alone.
        own_baselines = (side.own_baseline for side in (new, old))
        own_rate = min(
            own.count_samples(difference, include_smaller=True) / (count + 1)
            for own, count in own_baselines
        )
        # The rate is roughly doubled, as the sides may be distributed differently. It is never 0.
        rate = 1 - (1 - max(table_rate, own_rate)) ** 2
        if scipy.special.bdtrc(hits - 1, len(samples), rate) < _NEAR_COPY_ALPHA:
            excess = (hits / len(samples) - rate) / (1 - rate)
            copy_count = max(copy_count, excess * len(small.rows))
    return copy_count


def quantize_numbers(
    new: CodedTable, old: CodedTable, pairs: ColumnPairs
) -> tuple[CodedTable, CodedTable]:
    """Return both tables' paired columns, with numbers on a grid that hides rounding and noise."""
    sides: tuple[list[CodedColumn], list[CodedColumn]] = [], []
    for name, old_name in pairs.items():
        columns = [new.columns[name], old.columns[old_name]]
        if all(column.indices is None and column.values.dtype != np.uint64 for column in columns):
            sample = (
                columns[1]
                .values[sample_evenly(np.arange(old.size), _BASELINE_SAMPLE_SIZE)]
                .astype(np.float64)
            )
            if np.isfinite(sample).any() and (
                grid_step := _GRID_STEP * sample[np.isfinite(sample)].std()
            ):
                columns = [
                    CodedColumn(c.name, np.floor(c.values / grid_step) + 0.0) for c in columns
                ]
        for side, result in zip(sides, columns, strict=True):
            side.append(result)
    return CodedTable(sides[0]), CodedTable(sides[1])


def count_rekeyed_records(
    new: CodedTable, old: CodedTable, old_rows: Ints, shared: ColumnPairs, stable: ColumnPairs
) -> int:
    """Return how many records have moved to another key, or 0 if chance explains the count.

    Args:
        new: The new table.
        old: The stored table.
        old_rows: For each new row, the index of the old row with the same key, or -1.
        shared: The columns that the tables share, other than the key.
        stable: Those of `shared` whose values mostly agree under equal keys.
    """
    new_ids = np.flatnonzero(old_rows >= 0)
    old_ids = old_rows[new_ids]
    shared_distances, stable_distances = np.zeros(
        (2, len(new_ids)), np.int32
    )  # how many columns differ
    for name, other in shared.items():
        differs = new.columns[name].get_codes(new_ids) != old.columns[other].get_codes(old_ids)
        shared_distances += differs
        stable_distances += differs & (name in stable)
    comparisons = [(shared, shared_distances), (stable, stable_distances)][
        : 1 + (0 < len(stable) < len(shared))
    ]
    for on, distances in comparisons:
        if distances.any() and (
            moved_count := _count_exact_moves(new, old, new_ids, old_ids, distances > 0, on)
        ):
            return moved_count
    for on, distances in comparisons:  # moved records may also have been altered
        if len(on) > 1 and (is_far := distances > get_max_distance(len(on))).any():
            sides = (
                NeighborIndex(new, new_ids[is_far], list(on)),
                NeighborIndex(old, old_ids[is_far], list(on.values())),
            )
            if (
                copy_count := count_near_copies(*sides)
            ) >= _MIN_REKEYED_FRACTION * np.count_nonzero(is_far):
                return round(copy_count)
    return 0


def _count_exact_moves(
    new: CodedTable,
    old: CodedTable,
    new_ids: Ints,
    old_ids: Ints,
    has_changed: Bools,
    on: ColumnPairs,
) -> int:
    """Return how many changed rows have moved unaltered, or 0 if chance explains the count.

    The count is the larger of two: the changed rows whose new values another key has lost, and
    those whose old values another key has gained.
    """
    groups = new.group_rows(on)
    old_groups = groups.find_groups(old.hash_rows(on.values()))
    has_gained, has_lost = np.ones(new.size, bool), np.ones(old.size, bool)
    has_gained[new_ids], has_lost[old_ids] = has_changed, has_changed
    was_lost, was_gained = np.zeros((2, len(groups) + 1), bool)
    was_lost[old_groups[has_lost]], was_gained[groups.group_ids[has_gained]] = True, True
    moved_count = max(
        np.count_nonzero(was_lost[groups.group_ids[new_ids[has_changed]]]),
        np.count_nonzero(was_gained[old_groups[old_ids[has_changed]]]),
    )
    # A corrected row equals another row about as often as a row has a duplicate. That rate is
    # roughly doubled.
    unique_count = np.count_nonzero(np.bincount(groups.group_ids) == 1)
    chance = 1 - (unique_count / (new.size + 0.1)) ** 2
    is_significant = (
        moved_count
        and scipy.special.bdtrc(moved_count - 1, int(has_changed.sum()), chance) < _REKEYING_ALPHA
    )
    return int(moved_count) if is_significant else 0
