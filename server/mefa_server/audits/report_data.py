"""The data that an audit's report shows: odds, query counts and deliveries."""

import math
from dataclasses import dataclass

import numpy as np

from mefa._common.conventions import fold_name
from mefa.v1.datasets_pb2 import Dataset, Delivery
from mefa_server.audits.session import AuditSession
from mefa_server.datasets.resources import list_dataset_cohorts
from mefa_server.stats.arrays import Floats
from mefa_server.storage.catalogue import Catalogue

_POWER_NAMES = {6: "million", 9: "billion", 12: "trillion", 15: "quadrillion", 18: "quintillion"}
_DEFAULT_MAX_EXPONENT = 12  # A higher value would push the alpha line to the bottom of the plot.
_ROUNDING_FACTOR = 1 + 1e-12  # 1 / 1e-5 is 99,999.99999999999


class OddsScale:
    """A logarithmic scale of odds whose upper end depends on an audit's `alpha`."""

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha
        # The scale ends at 10**top, which is always above 1 / alpha.
        self.max_exponent = max(
            _DEFAULT_MAX_EXPONENT, 3 * (math.floor(-math.log10(alpha) * _ROUNDING_FACTOR / 3) + 1)
        )

    @property
    def alpha_odds(self) -> str:
        """The significance level, formatted as "1 in N"."""
        return self.format_odds(self._alpha)

    def get_height(self, p_value: float) -> float:
        """Return -log10 of `p_value`, clipped to the top of the scale."""
        return -math.log10(max(p_value, 10.0**-self.max_exponent))

    def format_odds(self, p_value: float) -> str:
        """Format `p_value` as "1 in N". N is rounded down, so that "at most" remains true."""
        denominator = math.floor(_ROUNDING_FACTOR / max(p_value, 10.0**-self.max_exponent))
        for power, name in reversed(_POWER_NAMES.items()):
            if denominator >= 10**power:
                return f"1 in {denominator // 10 ** (power - 1) / 10:g} {name}"
        return f"1 in {denominator:,}"


@dataclass(frozen=True)
class QueryBreakdown:
    """Query counts. Each query is in exactly one score array or one of the first five counts."""

    included: Floats  # the scores of members or, in a trace, of those in `copy`
    withheld: Floats  # the scores of controls or, in a trace, of members that `copy` lacks
    probes: int
    refused_members: int
    refused_controls: int
    discounted: int  # skipped by this audit, or by one of another version
    ignored: int  # answered, but not needed by the method, or of a class that the suspect lacks
    missing_count: int  # records that this version lacks, which were not sent
    copy: str  # in a trace, the recipient with the smallest p-value at this look
    has_most_significant_copy: bool  # false if all recipients are tied at a p-value of 1

    @property
    def scored(self) -> int:
        """The number of queries that have a score."""
        return len(self.included) + len(self.withheld)


def compute_query_breakdown(session: AuditSession) -> QueryBreakdown:
    """Return the breakdown of the queries that the result of the session's audit covers."""
    audit, buffer, query_count = (
        session.audit,
        session.response_buffer,
        session.audit.result.queries,
    )
    test_result, order = buffer.compute_latest_look(audit).result, buffer.sequential_test.order
    scores = test_result.scores if test_result else np.zeros(0, np.float32)
    withheld = test_result.is_withheld if test_result else np.zeros(0, bool)
    _, answers = buffer.get_test_and_answers(audit)
    records = order.records[:query_count]
    is_probe = order.is_probe[:query_count]
    is_given = answers.get_answered_mask(query_count)
    is_handled = is_given | buffer.is_skipped[:query_count]
    refused = records[~is_handled & ~is_probe]
    discounted_count = int(session.discounted[records[is_handled & ~is_probe]].sum())
    probe_count = int(is_probe.sum())
    refused_control_count = int(session.loaded.pool_metadata.is_control[refused].sum())
    recipient, is_ahead = "", False
    if test_result and test_result.recipient_p_values is not None:
        recipient = audit.recipients[int(test_result.recipient_p_values.argmin())]
        is_ahead = test_result.p_value != 1
    return QueryBreakdown(
        included=scores[~withheld],
        withheld=scores[withheld],
        probes=probe_count,
        refused_members=len(refused) - refused_control_count,
        refused_controls=refused_control_count,
        discounted=discounted_count,
        ignored=query_count - probe_count - len(refused) - discounted_count - len(scores),
        missing_count=len(buffer.sequential_test.plan.get_skipped_records(query_count)),
        copy=recipient,
        has_most_significant_copy=is_ahead,
    )


@dataclass(frozen=True)
class Deliveries:
    """The deliveries of related datasets, and those datasets."""

    deliveries: list[Delivery]  # oldest first
    datasets: dict[str, Dataset]  # by id

    def filter_by_recipient(self, recipient: str) -> list[Delivery]:
        """Return the deliveries to `recipient`, comparing normalized names."""
        return [
            delivery
            for delivery in self.deliveries
            if fold_name(delivery.recipient) == fold_name(recipient)
        ]


def list_related_deliveries(catalogue: Catalogue, dataset_id: str) -> Deliveries:
    """Return the deliveries of all datasets that share a cohort with `dataset_id`."""
    dataset_ids = {dataset_id}.union(
        *(cohort.holders for cohort in list_dataset_cohorts(catalogue, dataset_id))
    )
    datasets = {
        each.id: each for each in catalogue.list_resources(Dataset) if each.id in dataset_ids
    }
    deliveries = [
        each for each in catalogue.list_resources(Delivery) if each.dataset_id in datasets
    ]
    return Deliveries(deliveries, datasets)
