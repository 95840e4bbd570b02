"""The exact tails, against enumeration and closed forms."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from mefa_server.stats import tail


def enumerate_control_masks(records, controls):
    return [
        np.isin(np.arange(records), indices)
        for indices in itertools.combinations(range(records), controls)
    ]


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=4), min_size=1, max_size=6))
def test_the_tail_equals_enumeration(terms):
    sums = np.array([sum(draw) for draw in itertools.product(*terms)])
    observed = np.arange(-1, sums.max() + 2)
    probabilities = [np.bincount(levels) / len(levels) for levels in terms]
    assert tail.compute_lower_tail(probabilities, observed) == pytest.approx(
        (sums <= observed[:, None]).mean(1)
    )


def test_trimming_keeps_a_long_tail_exact():
    observed = np.array([1_300, 1_400, 1_500])
    result = tail.compute_lower_tail([np.array([0.5, 0.5])] * 3_000, observed)
    assert result == pytest.approx(binom.cdf(observed, 3_000, 0.5), rel=1e-9)


def assert_exact(p_values):
    assert p_values.min() < 0.02
    for level in np.unique(p_values[p_values < 0.1]):
        assert (p_values <= level * (1 + 1e-9)).mean() == pytest.approx(level)


@pytest.mark.parametrize("seed", range(4))
def test_p_values_are_exact_over_every_assignment_of_the_controls(seed):
    scores = np.random.default_rng(seed).normal(size=13).round(seed)  # with ties
    assert_exact(
        np.array(
            [
                tail.MatchedSets(each).compute_p_value(scores)
                for each in enumerate_control_masks(13, 4 + seed)
            ]
        )
    )


def test_p_values_are_exact_over_several_sets_with_heavy_tails(monkeypatch):
    monkeypatch.setattr(tail, "_MAX_SET_SIZE", 6)
    scores = np.random.default_rng(0).standard_t(2, 18) + np.arange(18) // 6 * 5
    combinations = itertools.product(
        enumerate_control_masks(6, 1), enumerate_control_masks(6, 3), enumerate_control_masks(6, 4)
    )
    p_values = np.array(
        [tail.MatchedSets(np.concatenate(each)).compute_p_value(scores) for each in combinations]
    )
    assert_exact(p_values)


@pytest.mark.parametrize("records", [20, 120])
def test_perfect_separation_gives_the_smallest_possible_p_value(records):
    is_control, size = np.arange(records) % 4 == 0, min(records, 40)
    smallest = math.comb(size, size // 4) ** -(records / size)
    assert tail.MatchedSets(is_control).compute_p_value(1.0 - is_control) == pytest.approx(
        smallest, 1e-9, abs=0
    )


def test_a_set_with_one_role_does_not_affect_the_p_value():
    is_control = np.r_[np.zeros(40, bool), np.arange(40) < 3, np.ones(40, bool)]
    result = tail.MatchedSets(is_control).compute_p_value(1.0 - is_control)
    assert result == pytest.approx(1 / math.comb(40, 3))


def test_constant_scores_give_a_p_value_of_one():
    assert tail.MatchedSets(np.arange(40) % 2 == 0).compute_p_value(np.ones(40)) == 1


def test_omission_p_values_are_valid_over_every_omission():
    scores, rate = np.random.default_rng(0).standard_t(3, 12), 0.2
    omitted = np.array(list(itertools.product([False, True], repeat=12)))
    probabilities = np.array([math.prod(np.where(row, rate, 1 - rate)) for row in omitted])
    p_values = tail.compute_omission_p_values(scores, omitted, rate)
    for level in np.unique(p_values):
        assert probabilities[p_values <= level].sum() == pytest.approx(level)


@pytest.mark.parametrize("seed", range(5))
def test_omission_p_values_are_valid_when_records_have_different_rates(seed):
    rng = np.random.default_rng(seed)
    scores, rates = rng.normal(size=12), rng.choice([0, 0.04, 0.25], 12)
    omitted = np.array(list(itertools.product([False, True], repeat=12)))
    probabilities = np.where(omitted, rates, 1 - rates).prod(axis=1)
    omitted, probabilities = omitted[probabilities > 0], probabilities[probabilities > 0]
    p_values = tail.compute_omission_p_values(scores, omitted, rates)
    assert p_values.min() < 0.2
    for level in np.unique(p_values):  # Each p-value is exactly the tail probability.
        assert probabilities[p_values <= level].sum() == pytest.approx(level)
