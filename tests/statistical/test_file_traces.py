"""The probability that tracing a file names a recipient whose copy had no part in it."""

import numpy as np
import pytest
import scipy

from mefa_server.stats.copies import CopyTest, Deletion, RecipientCopy

pytestmark = pytest.mark.slow

ALPHA, RECIPIENT_COUNT, UNIT_COUNT = 0.1, 20, 3_000
NO_UNITS = np.zeros(UNIT_COUNT, bool)
IS_IN_REGION = np.arange(UNIT_COUNT) < UNIT_COUNT // 3
UNIFORM_RATES = np.full(UNIT_COUNT, 0.04)
MIXED_RATES = np.resize([0, 0, 0, 0, 0, 0, 0.2, 0.5], UNIT_COUNT)

# Each maps the omissions to the leaked units, the deleted units and the number of guilty
# recipients, who come first.
SCENARIOS = {
    "plain release": lambda omitted: (~NO_UNITS, NO_UNITS, 0),
    "excerpt of a copy": lambda omitted: (IS_IN_REGION & ~omitted[0], NO_UNITS, 1),
    "union": lambda omitted: (~omitted[0] | ~omitted[1], NO_UNITS, 2),
    "intersection": lambda omitted: (~omitted[0] & ~omitted[1], NO_UNITS, 2),
    "returned copy sealed again": lambda omitted: (~omitted[0], omitted[-1], 1),
    # The other deletions hide the excess of omitted units among the deleted ones.
    "selective deletion": lambda omitted: (
        IS_IN_REGION & ~omitted[0],
        np.where(IS_IN_REGION, omitted[-1], ~omitted[-1] & (np.arange(UNIT_COUNT) % 2 == 0)),
        1,
    ),
}


def count_false_positives(scenario, rates, trial_count):
    rng, false_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        omitted = rng.random((RECIPIENT_COUNT, UNIT_COUNT)) < rates
        is_leaked, is_deleted, guilty_count = SCENARIOS[scenario](omitted)
        copies = [RecipientCopy(np.ones(1, bool), np.flatnonzero(mask)) for mask in omitted]
        p_values = CopyTest(rates, np.zeros(UNIT_COUNT, int), copies).compute_p_values(
            is_leaked & ~is_deleted, [Deletion(np.flatnonzero(is_deleted), True)]
        )
        false_count += (p_values[guilty_count:] <= ALPHA).any()
    return false_count


@pytest.mark.parametrize("trial_count", [20, pytest.param(400, marks=pytest.mark.long)])
@pytest.mark.parametrize("rates", [UNIFORM_RATES, MIXED_RATES], ids=["uniform", "mixed"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_false_positive_rate_is_at_most_alpha(scenario, rates, trial_count):
    false_count = count_false_positives(scenario, rates, trial_count)
    assert false_count <= scipy.stats.binom.isf(0.001, trial_count, ALPHA)
