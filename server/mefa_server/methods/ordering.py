"""Builds every method's query order. No model that was trained on the release affects it."""

from dataclasses import replace

import numpy as np

from mefa_server.formats.cohorts import LINED_UP, NOT_IN_LINEUP
from mefa_server.formats.fingerprints import FingerprintArrays, PoolMetadata
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.stats.lineup import rank_erased_first, rank_queries
from mefa_server.stats.query_order import QueryOrder
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks.base import LabelledTask
from mefa_server.tasks.references import choose_probe_records

_MIN_SCORED_RECORDS = 10  # The minimum for a look, since the mean of fewer scores is uninformative.


def order_lineup(
    task: LabelledTask,
    metadata: PoolMetadata,
    statistics: Statistics,
    priority: Floats,
    *,
    include_non_lineup_members: bool = False,
) -> QueryOrder:
    """Choose probes and order the line-up, with the highest `priority` first.

    The probes also come from the line-up, so that every fingerprint queries the same records.
    """
    probes = choose_probe_records(
        task, statistics, np.flatnonzero(metadata.lineup_status != NOT_IN_LINEUP), metadata.labels
    )
    return order_by_priority(
        metadata, probes, priority, include_non_lineup_members=include_non_lineup_members
    )


def order_by_priority(
    metadata: PoolMetadata,
    probes: Ints,
    priority: Floats,
    *,
    include_non_lineup_members: bool,
    candidate_mask: Bools | bool = True,
) -> QueryOrder:
    """Return a query order of `probes` and the line-up, with the highest `priority` first.

    `include_non_lineup_members` adds the other members that a copy can omit, and `candidate_mask`
    restricts the records to a mask over the pool.
    """
    is_queried = (metadata.lineup_status == LINED_UP) | (
        include_non_lineup_members & ~metadata.is_control & metadata.get_candidate_mask()
    )
    records = np.flatnonzero(is_queried & candidate_mask)
    priority = rank_erased_first(priority, metadata.is_erased)
    return rank_queries(records, probes, priority, metadata.cohorts, metadata.labels)


def find_scorable_records(
    metadata: PoolMetadata, order: QueryOrder, size: int | None = None
) -> Bools:
    """Return a mask of the non-probe pool records that are sent in the first `size` queries."""
    is_queried = np.zeros(len(metadata.indices), bool)
    is_queried[order.records[:size][~order.is_probe[:size]]] = True
    return is_queried & ~metadata.is_missing


def build_subset_arrays(
    fingerprint_pool: FingerprintPool, order: QueryOrder, records: Ints
) -> FingerprintArrays:
    """Return the arrays for a method that scores only `records`.

    The order keeps the looks from the first that has enough of `records` to the first that has all
    of them.
    """
    metadata = fingerprint_pool.pool_metadata
    is_scored = np.isin(np.arange(len(metadata.indices)), records)
    counts = is_scored[order.records].cumsum()[order.looks - 1]
    first, last = counts.searchsorted([min(_MIN_SCORED_RECORDS, len(records)), len(records)])
    looks = order.looks[first : last + 1]
    prefix = replace(
        order, records=order.records[: looks[-1]], is_probe=order.is_probe[: looks[-1]], looks=looks
    )
    return FingerprintArrays(
        prefix,
        is_missing=metadata.is_missing,
        is_scored=is_scored,
        is_changed=fingerprint_pool.is_changed,
    )


def count_sent_queries(metadata: PoolMetadata, order: QueryOrder) -> int:
    """Count the queries in `order` whose records are not missing."""
    return int(np.count_nonzero(~metadata.is_missing[order.records]))
