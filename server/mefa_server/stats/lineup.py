"""Draws the line-up, which hides the controls among a bounded number of members, and ranks it."""

import numpy as np

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.query_order import QueryOrder, order_queries

# A higher ratio convicts hardly any more models, and needs more queries.
MAX_MEMBERS_PER_CONTROL = 3
# The number of records of one cohort that are queried consecutively. A record that is alone in its
# matched set provides no evidence.
_BLOCK_SIZE = 16


def draw_lineup(members: Ints, controls: Ints, rng: np.random.Generator) -> Ints:
    """Return a cohort's line-up in ascending order, which reveals no role.

    Every subset of its records is equally likely to be the controls. If `controls` is empty, the
    line-up is all of `members`.

    Draw it only once per cohort. After a second draw only the controls would recur, and a suspect
    with a cache could detect that.
    """
    kept_controls = rng.permutation(controls)[: len(members)]
    member_count = MAX_MEMBERS_PER_CONTROL * len(kept_controls) if len(controls) else None
    return np.union1d(kept_controls, rng.permutation(members)[:member_count])


def rank_erased_first(exposure: Floats, is_erased: Bools | None) -> Floats:
    """Return `exposure` with the erased records ranked above all others.

    An erased record's exposure is unknown, so it must count against a conviction at every look.
    """
    return exposure if is_erased is None else np.where(is_erased, exposure.max() + 1, exposure)


def rank_queries(
    records: Ints, probes: Ints, exposure: Floats, cohorts: Ints, labels: Labels
) -> QueryOrder:
    """Return a query order of `probes` and the other `records`, the most exposed first.

    Records are ranked within their cohort and split into blocks, which are ordered by mean
    exposure. `exposure`, `cohorts` and `labels` are indexed by pool record.
    """
    records = np.setdiff1d(records, probes)
    ranked = records[np.lexsort((-exposure[records], cohorts[records]))]
    rank_in_cohort = np.arange(len(ranked)) - cohorts[ranked].searchsorted(cohorts[ranked])
    block = np.cumsum(rank_in_cohort % _BLOCK_SIZE == 0) - 1
    mean_exposure = np.bincount(block, exposure[ranked]) / np.bincount(block)
    return order_queries(ranked[np.argsort(-mean_exposure[block], kind="stable")], probes, labels)
