"""The influence test, for stable models such as linear regression, which one record hardly changes.

It runs at one look, and only if the answers pass the gate in `surrogate.py`. It then takes the
alpha of the reversed-residual test at that look and all later ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from mefa_server.methods.calibrated.influence.design import TermKind, list_terms
from mefa_server.methods.calibrated.influence.surrogate import Surrogate, fit_surrogate
from mefa_server.stats.looks import Answers, InfluenceResult
from mefa_server.stats.query_order import DEFAULT_BUDGET, QueryOrder

_MIN_QUERIES = 200  # Fewer answers would cover fewer categories, and make the gate easier to pass.
# The look has this many queries per linear term, and this many more.
_QUERIES_PER_TERM, _SPARE_QUERIES = 1.5, 80

# Tests the line-up against a suspect's coefficients, with the given Bonferroni factor. It returns
# None if the test cannot run.
type LineupTest = Callable[[Surrogate, float], InfluenceResult | None]


@dataclass(frozen=True)
class InfluenceTest:
    """The influence test of one fingerprint.

    Attributes:
        look_size: The size of the look at which it runs.
        queries: The first `look_size` queries.
        test_lineup: The part of the test that needs records that were not queried.
    """

    look_size: int
    queries: pa.Table
    test_lineup: LineupTest

    def run_test(self, answers: Answers, test_count: float) -> InfluenceResult | None:
        """Return the result with the Bonferroni factor `test_count`, or None if it does not run."""
        outputs = answers.get_model_outputs(self.look_size)
        surrogate = None if outputs is None else fit_surrogate(self.queries, outputs)
        return self.test_lineup(surrogate, test_count) if surrogate else None


def choose_look_size(features: pa.Table, order: QueryOrder) -> int | None:
    """Return the first look whose queries determine a linear model of `features`, or None."""
    for size in order.looks[(order.looks >= _MIN_QUERIES) & (order.looks <= DEFAULT_BUDGET)]:
        terms = list_terms(features.take(order.records[:size]))
        term_count = sum(term.kind != TermKind.SQUARE for term in terms)
        if term_count > 1 and size >= _QUERIES_PER_TERM * term_count + _SPARE_QUERIES:
            return int(size)
    return None
