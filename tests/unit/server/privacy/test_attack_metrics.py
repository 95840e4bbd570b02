"""Attack metrics, compared with scikit-learn and with closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score, roc_auc_score, roc_curve

from mefa._common.claims import is_fpr_measurable
from mefa_server.privacy import metrics
from mefa_server.privacy.design import ATTACKS
from mefa_server.privacy.metrics import estimate_tpr
from mefa_server.stats.intervals import INTERVAL_ALPHA

MEMBER_COUNT = 1_000


@pytest.mark.slow
@given(st.integers(0, 1_000), st.sampled_from([0, 1, 5]))
def test_metrics_match_scikit_learn_with_any_ties(seed, decimals):
    rng = np.random.default_rng(seed)
    members, labels = np.arange(600) < 300, rng.integers(3, size=600)
    scores = (rng.normal(size=600) + members).round(decimals)
    result = metrics.compute_attack_metrics(scores, members, labels, 0.5, attack_count=1)
    false_rates, true_rates, _ = roc_curve(members, scores, drop_intermediate=False)
    assert result.auc.value == pytest.approx(roc_auc_score(members, scores))
    assert result.f1.value == pytest.approx(f1_score(members, scores > 0.5))
    assert result.true_positive_rates[0].value == pytest.approx(
        true_rates[false_rates <= 0.01].max()
    )
    assert result.classes[1].auc == pytest.approx(
        roc_auc_score(members[labels == 1], scores[labels == 1])
    )
    in_classes = [
        each.true_positive_rate * (members & (labels == each.label)).sum()
        for each in result.classes
    ]
    assert sum(in_classes) == pytest.approx(300 * result.true_positive_rates[0].value)
    assert result.classes[1].accuracy == pytest.approx(
        ((scores > 0.5) == members)[labels == 1].mean()
    )


@pytest.mark.slow
def test_a_leak_of_a_few_records_beats_chance_though_the_auc_does_not():
    rng, members = np.random.default_rng(0), np.arange(4_000) < 2_000
    scores = rng.normal(size=4_000)
    scores[:80] = np.tile([9, -9], 40)
    result = metrics.compute_attack_metrics(scores, members, members * 0, attack_count=1)
    assert result.auc.low < 0.5
    assert result.p_value < 1e-6


@pytest.mark.slow
def test_the_attack_upper_bound_equals_that_of_randomised_response():
    upper_bound = metrics.compute_attack_upper_bound(1.0, 0.0)
    assert (upper_bound.accuracy, upper_bound.auc) == pytest.approx((expit(1), expit(1)))
    assert upper_bound.true_positive_rates == pytest.approx([np.e * 0.01, np.e * 0.001])


@pytest.mark.parametrize(("fpr", "required_count"), [(0.01, 600), (0.001, 6_000)])
def test_the_minimum_non_member_count_gives_an_informative_lower_limit(fpr, required_count):
    assert is_fpr_measurable(fpr, required_count)
    assert not is_fpr_measurable(fpr, required_count - 1)
    non_member_scores = np.linspace(0, 1, required_count)
    tpr = estimate_tpr(
        np.full(MEMBER_COUNT, 2.0), non_member_scores, fpr, INTERVAL_ALPHA / len(ATTACKS)
    )
    assert 0.99 < tpr.low < tpr.value == 1
