"""The likelihood ratio for a subset's sum, checked by enumerating every subset."""

from itertools import combinations

import numpy as np
import pytest

from mefa_server.stats.subset_sums import compute_likelihood_ratio, compute_log_factors

RECORD_COUNT, CONTROL_COUNT = 9, 3
ROLE_DRAWS = [
    np.isin(np.arange(RECORD_COUNT), controls)
    for controls in combinations(range(RECORD_COUNT), CONTROL_COUNT)
]


@pytest.mark.parametrize("scale", [0, 0.1, 30])
def test_the_mean_likelihood_ratio_is_one_for_any_vectors_and_target(scale):
    rng = np.random.default_rng(0)
    vectors, target = scale * rng.standard_cauchy((RECORD_COUNT, 2)), rng.normal(size=2)
    ratios = [np.exp(compute_log_factors(vectors, target, each).sum(axis=1)) for each in ROLE_DRAWS]
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, rtol=1e-5)


def test_the_p_value_is_valid_at_every_level_and_smallest_for_the_matching_subset():
    vectors = np.random.default_rng(1).normal(size=(RECORD_COUNT, 5))
    hypotheses = [(vectors, vectors[ROLE_DRAWS[index]].sum(axis=0)) for index in (7, 7)]
    p_values = np.array(
        [compute_likelihood_ratio(hypotheses, each).compute_p_value(1) for each in ROLE_DRAWS]
    )
    assert (p_values.argmin(), p_values.min() < 0.2) == (7, True)
    assert all(np.mean(p_values <= level) <= level for level in p_values)
