"""A record's rival is the wrong class that it is most likely to get."""

import numpy as np
import pytest

from mefa_server.models.rival_classes import (
    combine_rival_classes,
    compute_rival_classes,
    find_nearest_rival_classes,
)

LABELS = np.array([0, 2, 1])


def test_a_model_gives_its_best_wrong_class_and_that_share_of_the_wrong_probability():
    probabilities = np.array([[0.6, 0.1, 0.3], [0.7, 0.1, 0.2], [0, 1, 0]], np.float32)
    result = compute_rival_classes(probabilities, LABELS)
    assert result.get_classes(LABELS)[:2].tolist() == [2, 0]
    assert result.shares == pytest.approx([0.75, 0.875, 0])
    assert probabilities[0, 0] == pytest.approx(0.6)


def test_only_models_that_did_not_train_on_a_record_vote_on_it():
    first = compute_rival_classes(np.array([[0.2, 0.8, 0], [0.6, 0.2, 0.2], [0, 1, 0]]), LABELS)
    second = compute_rival_classes(np.array([[0.5, 0.2, 0.3], [0, 1, 0], [0, 1, 0]]), LABELS)
    voted = combine_rival_classes([(first, LABELS == 0), (second, LABELS == 2)])
    assert voted.get_classes(LABELS).tolist() == [2, 0, 2]  # the last has no vote
    assert voted.shares == pytest.approx([0.6, 0.75, 0])


def test_the_nearest_rival_is_that_of_a_brute_force_search():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(1_200, 3)), rng.integers(5, size=1_200)
    distances = np.square(x[:, None] - x).sum(axis=2) + 1e9 * (labels[:, None] == labels)
    result = find_nearest_rival_classes(x, labels, 5)
    assert np.array_equal(result.get_classes(labels), labels[distances.argmin(axis=1)])
