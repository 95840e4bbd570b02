"""Defines the query order, its looks, and the plan that accounts for missing records.

A look is a prefix of the order at which a suspect is tested. A record that a version no longer
holds keeps its position in the order. If it were dropped, the test would depend on which records
the owner deletes, and only members are ever the subject of complaints.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels

DEFAULT_BUDGET = 1_000  # Detects most models, and discloses a small part of most datasets.
INITIAL_PROBE_COUNT = 8  # Enough to distinguish a misconfiguration from one wrong answer.
_MAX_INITIAL_PROBES = 10  # With many classes, one probe per class would delay every conviction.
_LATER_PROBES_OFFSET = 500  # Most convictions come sooner, and do not need those probes.
# Each look is a quarter longer than the last, which caps the queries that overshoot a conviction.
_LOOK_SIZES_PER_DECADE = (100, 125, 160, 200, 250, 320, 400, 500, 640, 800)
_LOOK_SIZES = np.outer(10 ** np.arange(4), _LOOK_SIZES_PER_DECADE).ravel() // 10
_MIN_LOOK_RECORDS = 20  # A smaller look could hardly convict, and would only spend alpha.
_HARD_RECORDS_PER_EASY = 3  # A lower ratio would test label dependence sooner, and convict later.
# The last look adds at least this many records, or a change of score could reveal one record's
# role.
_MIN_LAST_LOOK_INCREMENT = 5

# Scores are clipped to this many standard deviations from their mean, so that a least favourable
# score exists. A wider bound makes each missing record cost more evidence; a narrower one weakens
# the other scores.
_CLIP_DEVIATIONS = 2.0


@serialized_keys(records="records", is_probe="is_probe", looks="looks")
@dataclass(frozen=True)
class QueryOrder:
    """The order in which records are queried. A query's id is its index in `records`."""

    records: Ints  # Indices into the pool.
    is_probe: Bools
    looks: Ints  # Prefix lengths, which never depend on a budget.


def order_queries(records: Ints, probes: Ints, labels: Labels) -> QueryOrder:
    """Return a query order that keeps `records` in the given order, and choose its looks.

    A few of `probes` come first, and the rest are inserted later. `labels` is indexed by pool
    record.
    """
    probes = probes[~np.isin(probes, records)]
    label_count = len(np.unique(labels[probes]))
    initial_count = min(len(probes), max(INITIAL_PROBE_COUNT, label_count), _MAX_INITIAL_PROBES)
    later_index = min(_LATER_PROBES_OFFSET - initial_count, len(records))
    indices = np.where(np.arange(len(probes)) < initial_count, 0, later_index)
    is_probe = np.insert(np.zeros(len(records), bool), indices, True)
    tested_counts = np.cumsum(~is_probe)[_LOOK_SIZES.clip(max=len(is_probe)) - 1]
    looks = _LOOK_SIZES[
        (tested_counts >= _MIN_LOOK_RECORDS)
        & (tested_counts <= len(records) - _MIN_LAST_LOOK_INCREMENT)
    ]
    return QueryOrder(
        np.insert(records, indices, probes), is_probe, np.append(looks, len(is_probe))
    )


@dataclass(frozen=True)
class Strata:
    """The pool's records, grouped by what the references predict. Arrays are indexed by record.

    Attributes:
        stratum: Equal for records that have about the same prediction.
        is_easy: Whether that prediction agrees with the record's label.
        priority: Higher for the easy records that should be queried first.
    """

    stratum: Ints
    is_easy: Bools
    priority: Floats


def mix_easy_records(order: QueryOrder, strata: Strata, cohorts: Ints) -> QueryOrder:
    """Move easy records forward, until each stratum has one for every three of its other records.

    The records, the probes and the looks stay the same, and no role is read.
    """
    ranked = order.records[~order.is_probe]
    positions, is_easy = np.arange(len(ranked), dtype=np.float64), strata.is_easy[ranked]
    group_ids = cohorts[ranked].astype(np.int64) << 32 | strata.stratum[ranked]
    for group_id in np.unique(group_ids):
        slots = np.flatnonzero((group_ids == group_id) & ~is_easy)[::_HARD_RECORDS_PER_EASY]
        easy_indices = np.flatnonzero((group_ids == group_id) & is_easy)
        easy_indices = easy_indices[
            np.argsort(-strata.priority[ranked[easy_indices]], kind="stable")
        ][: len(slots)]
        positions[easy_indices] = np.minimum(easy_indices, slots[: len(easy_indices)] + 0.5)
    records = order.records.copy()
    records[~order.is_probe] = ranked[np.argsort(positions, kind="stable")]
    return replace(order, records=records)


@dataclass(frozen=True)
class MatchedRecords:
    """The records of a test in matched-set order: by cohort, and then by planned position."""

    records: Ints
    cohort_sizes: Ints
    # Each record's index among the answered queries, or -1. None stands for the identity mapping.
    answers: Ints | None

    @property
    def has_gaps(self) -> bool:
        """Whether any record has no answer."""
        return self.answers is not None and bool((self.answers < 0).any())

    def impute_scores(self, answered: Floats, is_withheld: Bools) -> Floats:
        """Return a score for every record, given the scores of the `answered` queries.

        A record without an answer gets the score that is least favourable to a conviction: the
        highest if `is_withheld` is true for it, and otherwise the lowest. Either can only raise a
        permutation test's p-value, so the p-value is at least what the true scores would give.
        """
        if self.answers is None or not self.has_gaps:
            return answered if self.answers is None else answered[self.answers]
        mean, max_deviation = answered.mean(), _CLIP_DEVIATIONS * answered.std()
        known = answered.clip(mean - max_deviation, mean + max_deviation)[self.answers]
        return np.where(
            self.answers >= 0, known, mean + np.where(is_withheld, max_deviation, -max_deviation)
        )


class PowerLosses(NamedTuple):
    """Counts of the records that weigh against a conviction."""

    missing_count: int  # Records that were missing when the fingerprint was built.
    discounted_count: int  # Records that have stopped counting since then.


@dataclass(frozen=True)
class QueryPlan:
    """A query order and its missing records. The arrays are indexed by pool record."""

    order: QueryOrder  # Includes the missing records.
    cohorts: Ints
    is_missing: Bools  # Missing records, which are never sent.
    # Records that are missing, or were skipped by an audit of a version that lacks them. A suspect
    # with a cache may have seen all the other records, so its answers for these do not count.
    is_unknown: Bools
    # False if the owner declares that the changes are independent of the roles.
    penalizes_unknown: bool = True

    @cached_property
    def sent_order(self) -> QueryOrder:
        """The query order as clients see it, without the missing records."""
        looks = np.unique(self._sent_by_look[self._sent_by_look > 0])
        return QueryOrder(
            self.order.records[self._sent_indices], self.order.is_probe[self._sent_indices], looks
        )

    def get_skipped_records(self, sent_count: int) -> Ints:
        """Return the missing records that are skipped once `sent_count` queries have been sent.

        These are the missing records that precede the next query in `order`.
        """
        preceding = self.order.records[
            : self._sent_indices[sent_count] if sent_count < len(self._sent_indices) else None
        ]
        return preceding[self.is_missing[preceding]]

    def count_losses(self, sent_count: int) -> PowerLosses:
        """Count the records that weigh against a conviction after `sent_count` queries."""
        if self._is_complete_single_cohort or not (sent_count and self.penalizes_unknown):
            return PowerLosses(0, 0)
        planned = self.order.records[: self.get_planned_size(sent_count)]
        missing_count, unknown_count = (
            int(mask[planned].sum()) for mask in (self.is_missing, self.is_unknown)
        )
        return PowerLosses(missing_count, unknown_count - missing_count)

    def get_planned_size(self, size: int) -> int:
        """Return the length, including missing records, of the look of `size` sent queries."""
        return int(self.order.looks[self._sent_by_look.searchsorted(size, "right") - 1])

    def filter_counted_queries(self, queries: Ints) -> Ints:
        """Return the subset of `queries` whose answers count."""
        return (
            queries
            if self._is_complete_single_cohort
            else queries[~self.is_unknown[self.sent_order.records[queries]]]
        )

    def get_matched_records(
        self, size: int, queries: Ints, eligible_mask: Bools | None = None
    ) -> MatchedRecords:
        """Return the records to test at a look: those of `queries`, and the unknown ones.

        Args:
            size: The number of sent queries in the look.
            queries: The ids of the queries that have a score.
            eligible_mask: If given, a mask over the pool of the unknown records to include.
        """
        if self._is_complete_single_cohort:
            return MatchedRecords(self.order.records[queries], np.array([len(queries)]), None)
        planned = self.order.records[: self.get_planned_size(size)]
        is_gap = self.is_unknown[planned] & ~self.order.is_probe[: len(planned)]
        is_gap &= self.penalizes_unknown
        gaps = np.flatnonzero(is_gap if eligible_mask is None else is_gap & eligible_mask[planned])
        indices = np.concatenate([self._sent_indices[queries], gaps])
        cohorts = self.cohorts[planned[indices]]
        sort_order = np.lexsort((indices, cohorts))
        answers = np.where(sort_order < len(queries), sort_order, -1)
        return MatchedRecords(
            planned[indices[sort_order]], np.unique(cohorts, return_counts=True)[1], answers
        )

    @cached_property
    def _is_complete_single_cohort(self) -> bool:
        return not self.is_unknown.any() and not np.ptp(self.cohorts)

    @cached_property
    def _sent_indices(self) -> Ints:
        """The index in `order` of each sent query."""
        return np.flatnonzero(~self.is_missing[self.order.records])

    @cached_property
    def _sent_by_look(self) -> Ints:
        return self._sent_indices.searchsorted(self.order.looks)
