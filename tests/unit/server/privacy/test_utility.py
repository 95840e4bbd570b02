"""Utility estimates for classifiers and regressors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

from tests.support.data import CLASSES
from tests.support.tasks import create_label_space


@pytest.mark.slow
@given(st.integers(0, 1_000))
@settings(max_examples=10)
def test_utility_matches_scikit_learn_and_a_constant_model_fails_it(seed):
    rng = np.random.default_rng(seed)
    labels, values = rng.choice(3, 300, p=[0.6, 0.2, 0.2]), rng.lognormal(size=300)
    vectors, guesses = rng.dirichlet([1, 1, 1], 300), values + rng.normal(size=300)
    classes, quantity = create_label_space(CLASSES, labels), create_label_space([], values)
    assert classes.estimate_utility(vectors, labels, rng).score.value == pytest.approx(
        balanced_accuracy_score(labels, vectors.argmax(axis=1))
    )
    assert classes.compute_auc(vectors, labels) == pytest.approx(
        roc_auc_score(labels, vectors, multi_class="ovr")
    )
    assert quantity.estimate_utility(guesses[:, None], values, rng).score.value == pytest.approx(
        r2_score(values, guesses)
    )
    for result in (
        classes.estimate_utility(np.eye(3)[0 * labels], labels, rng),
        quantity.estimate_utility(np.full((300, 1), values.mean()), values, rng),
    ):
        assert result.score.value == pytest.approx(result.constant)


@pytest.mark.slow
def test_one_record_of_a_rare_class_hardly_moves_utility():
    labels, rng = np.append(np.arange(1_000) % 2, 2), np.random.default_rng(0)
    outcome, right = create_label_space(CLASSES, labels), np.eye(3)[labels]
    assert outcome.estimate_utility(np.eye(3)[labels % 2], labels, rng).score.value > 0.97
    assert outcome.estimate_utility(right, labels, rng).score.low < 1
