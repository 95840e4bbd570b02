"""The shares of a monitor's alpha, and its detection of a changed suspect."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mefa_server.stats.repeated_audits import get_alpha_share, has_changed, has_noise
from tests.support.monitors import add_noise, randomize_labels

NOISE_FUNCTIONS = {
    "probabilities": add_noise,
    "labels": randomize_labels,
    "heavy tails": lambda values, rng: values + 0.01 * rng.standard_cauchy(values.shape),
    "refusals": lambda values, rng: np.where(rng.random((len(values), 1)) < 0.1, np.nan, values),
}


def draw_model(rng):
    return rng.dirichlet([0.5] * 3, 32)


def test_the_first_25_audits_get_a_50th_and_all_shares_sum_to_less_than_one():
    shares = [get_alpha_share(number) for number in range(1, 100_001)]
    assert shares[:25] == [1 / 50] * 25
    assert shares == sorted(shares, reverse=True)
    assert math.fsum(shares) == pytest.approx(1 - 12.5 / 100_000, abs=1e-12)
    assert get_alpha_share(2**32) > 0


@given(st.integers(0, 31), st.floats(1e-9, 1e9), st.floats(-1e3, 1e3))
def test_one_different_answer_is_a_change_of_a_deterministic_suspect(query, unit, offset):
    answers = (np.linspace(0, 1, 32)[:, None] + offset) * unit
    replicates = np.stack([answers, answers])
    assert not has_noise(replicates)
    assert not has_changed(replicates, answers[None] + 1e-5 * unit, is_noisy=False)
    for value in (answers[query] + 0.01 * unit, np.nan):
        changed = answers.copy()
        changed[query] = value
        assert has_changed(replicates, changed[None], is_noisy=False)


@pytest.mark.parametrize("value", [0.5, np.nan])
@pytest.mark.parametrize("query_count", [0, 32])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_constant_and_absent_answers_are_unchanged(value, query_count, is_noisy):
    replicates = np.full((2, query_count, 3), value)
    assert not has_changed(replicates, replicates, is_noisy=is_noisy)


@pytest.mark.parametrize("noise", NOISE_FUNCTIONS)
def test_noise_is_seldom_a_change_and_another_model_nearly_always_is(noise):
    rng, trial_count = np.random.default_rng(0), 60
    false_count = detected_count = 0
    for trial in range(trial_count):
        model = draw_model(rng)
        models = [model] * (4 + trial % 6) + [draw_model(rng)]
        *replicates, same, other = (NOISE_FUNCTIONS[noise](each, rng) for each in models)
        false_count += has_changed(np.stack(replicates), same[None], is_noisy=True)
        detected_count += has_changed(np.stack(replicates), other[None], is_noisy=True)
    assert false_count <= 1
    assert detected_count >= 0.9 * trial_count


def test_a_small_shift_of_a_whole_batch_is_not_a_change_of_a_noisy_suspect():
    model = draw_model(np.random.default_rng(0))
    assert not has_changed(np.stack([model, model]), model[None] + 0.008, is_noisy=True)


def test_rare_noise_is_no_change_but_one_label_that_differs_twice_is():
    labels = np.eye(2)[np.arange(32) % 2]
    first, second = labels.copy(), labels.copy()
    first[0], second[1] = first[1], second[0]
    replicates = np.stack([labels, labels])
    assert not has_changed(replicates, np.stack([first, second]), is_noisy=False)
    assert has_changed(replicates, np.stack([first, first]), is_noisy=True)
