"""Simulations of privacy accounting, attack intervals, the placebo check and canary bounds."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LinearRegression

from mefa_server.errors import InvalidInputError
from mefa_server.models.pool import Pool
from mefa_server.privacy import metrics
from mefa_server.privacy.accounting import (
    Accountant,
    compute_canary_p_value,
    compute_epsilon_lower_bound,
    compute_gaussian_epsilon,
    compute_gaussian_lower_bound,
)
from mefa_server.privacy.design import (
    ATTACKS,
    StudySettings,
    check_placebo,
    draw_design,
    draw_halves_design,
)
from mefa_server.privacy.planning import TrainingPlanner, select_twin_epochs
from mefa_server.privacy.training import Study, train_canary_model
from tests.support.data import CLASSES, make_arrays
from tests.support.peers import PEERS
from tests.support.tasks import create_label_space

pytestmark = pytest.mark.slow

SETTINGS = StudySettings(epsilons=(1.0,), delta=1e-5, model="mlp", shadow_models=4, attacks=ATTACKS)
SHIFT_AT_8 = 1.666  # of a Gaussian mechanism with ε = 8 at δ = 1e-5


@settings(max_examples=8)
@given(st.floats(0.2, 40), st.sampled_from([0.01, 0.1, 1.0]), st.integers(1, 2_000))
def test_spent_epsilon_never_passes_the_target_and_wastes_little(epsilon, rate, steps):
    accountant = Accountant(rate, 1e-5)
    noise = accountant.get_noise_multiplier(epsilon, steps)
    assert 0.98 * epsilon <= accountant.get_epsilon(noise, steps) <= epsilon
    max_steps = accountant.get_max_steps(epsilon, noise)
    assert 0.98 * epsilon <= accountant.get_epsilon(noise, max_steps) <= epsilon
    assert accountant.get_max_steps(2 * epsilon, noise, max_steps=steps) == steps


def test_intervals_cover_chance_for_uninformative_scores_with_unequal_groups():
    rng, members, covered, rejections = np.random.default_rng(0), np.arange(800) < 600, [], []
    for _ in range(100):
        result = metrics.compute_attack_metrics(
            rng.normal(size=800), members, members * 0, attack_count=1
        )
        covered.append([each.low <= 0.5 <= each.high for each in (result.auc, result.accuracy)])
        rejections.append(result.p_value <= 0.05)
    assert np.mean(covered, axis=0).min() > 0.88
    assert np.mean(rejections) < 0.1


@pytest.mark.parametrize("zeros", [0, 0.95])
def test_the_placebo_passes_a_weak_model_of_a_skewed_quantity(zeros):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(2_000, 3))
        y = rng.lognormal(0, 1.5, 2_000) * (rng.random(2_000) > zeros)
        design = draw_halves_design(y, outcome := create_label_space([], y), 2, rng)
        fits = [LinearRegression().fit(x[e.trained], e.labels) for e in design.assignments]
        check_placebo(design, outcome, [[each.predict(x)[:, None]] for each in fits])
        with pytest.raises(InvalidInputError, match="ignore its data"):
            check_placebo(design, outcome, [[fits[0].predict(x)[:, None]]] * len(fits))


def test_the_twin_stops_early_only_where_it_would_overfit():
    rng, planner = np.random.default_rng(0), TrainingPlanner(SETTINGS, 800)
    x = rng.normal(size=(800, 60)).astype(np.float32)
    noisy = Pool(x, (x[:, 0] + 2 * rng.normal(size=800) > 0).astype(int), 2)
    hard = Pool(x[:, :2].copy(), (x[:, 0] * x[:, 1] > 0).astype(int), 2)
    assert select_twin_epochs(planner, noisy, 0) < 12
    assert select_twin_epochs(planner, hard, 0) == 50


def test_the_bound_is_valid_and_near_tight_for_the_worst_mechanism():
    rng, bounds = np.random.default_rng(0), []
    for _ in range(300):
        included = rng.random(1_000) < 0.5
        responses = included == (rng.random(1_000) < expit(1))
        bounds.append(
            compute_epsilon_lower_bound(responses + rng.random(1_000) / 2, included, 1e-5)
        )
    assert np.mean(np.array(bounds) > 1) <= 0.05
    assert np.median(bounds) > 0.75


def test_the_gaussian_bound_is_valid_and_far_tighter_for_a_gaussian_mechanism():
    rng, bounds = np.random.default_rng(0), []
    for _ in range(40):
        included = rng.random(2_000) < 0.5
        scores = rng.normal(size=2_000) + SHIFT_AT_8 * included
        bounds.append(
            [
                f(scores, included, 1e-5)
                for f in (compute_gaussian_lower_bound, compute_epsilon_lower_bound)
            ]
        )
    gaussian, general = np.transpose(bounds)
    assert gaussian.max() < 8
    assert np.median(gaussian) > max(4, 1.3 * np.median(general))


# Correct guesses, guesses, canaries, δ and the significance level.
GUESSES = [(290, 300, 2_000, 1e-5, 0.05), (100, 100, 250, 1e-6, 0.01), (70, 120, 500, 1e-5, 0.05)]
GUESSES += [(55, 100, 1_000, 1e-5, 0.05), (700, 800, 2_000, 1e-3, 0.05 / 3)]


@pytest.mark.peers
def test_both_bounds_are_those_of_jax_privacy():
    script = f"""
from jax_privacy import auditing
print([[float(auditing._epsilon_one_run_fdp(0, m, n, right, level, delta)),
        float(auditing._one_run_p_value(m, n, right, 2, delta))]
       for right, n, m, delta, level in {GUESSES}])"""
    expected = json.loads(subprocess.check_output([PEERS / "jax-privacy/bin/python", "-c", script]))
    for (correct, guesses, canaries, delta, level), (epsilon, p_value) in zip(
        GUESSES, expected, strict=True
    ):
        assert compute_gaussian_epsilon(correct, guesses, canaries, delta, level) == pytest.approx(
            epsilon, abs=0.005
        )
        assert min(
            compute_canary_p_value(correct, guesses, canaries, 2, delta), 1
        ) == pytest.approx(p_value)


def iterate_canary_bounds(seeds, epsilon, noise_share=1, model="mlp", records=1_600):
    study_settings = replace(SETTINGS, epsilons=(epsilon,), model=model, epochs=50)
    planner = TrainingPlanner(study_settings, records // 4)
    training_run = planner.plan_private_run(planner.compute_budget((epsilon,)), records // 4)
    training_run = replace(
        training_run,
        config=replace(training_run.config, noise=noise_share * training_run.config.noise),
    )
    for seed in range(seeds):
        x, y = make_arrays(records, seed)
        pool = Pool(x.astype(np.float32), np.searchsorted(CLASSES, y), 3)
        design = draw_design(
            pool.y, create_label_space(CLASSES, y), study_settings, np.random.default_rng(seed)
        )
        canaries = design.assignments[-1]
        [canary_sums] = train_canary_model(Study(pool, design), canaries, training_run, seed)
        yield compute_gaussian_lower_bound(canary_sums, canaries.training_mask, 1e-5)


@pytest.mark.long
def test_canaries_rarely_exceed_a_true_claim():
    assert np.mean(np.array(list(iterate_canary_bounds(60, 0.3))) > 0.3) <= 0.05


def test_canaries_show_nearly_half_of_a_true_claim():
    assert 3.2 < np.median(list(iterate_canary_bounds(3, 8, model="logistic", records=24_000))) < 8


@pytest.mark.parametrize("model", ["mlp", "logistic"])
def test_canaries_expose_training_with_a_twentieth_of_its_noise(model):
    assert min(iterate_canary_bounds(5, 1, noise_share=0.05, model=model)) > 1
