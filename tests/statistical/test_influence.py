"""The influence test's power, false-positive rate and gate, on redrawn roles with no server."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import (
    GammaRegressor,
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mefa_server.formats import archive
from mefa_server.methods.calibrated.influence.scoring import SealedTable, score_lineup
from mefa_server.methods.calibrated.influence.surrogate import fit_surrogate
from mefa_server.stats.subset_sums import SubsetScores
from tests.support.policies import build_class_policies, build_regression_policies

pytestmark = pytest.mark.slow

ROW_COUNT, LINEUP_SIZE, CONTROL_COUNT, QUERY_COUNT = 1_500, 600, 150, 200
# The first gets the likelihood ratio, and the second the permutation test.
NARROW, WIDE = 14, 50


def make_records(column_count, is_classification, seed, row_count=ROW_COUNT):
    """Return skewed features, and labels that no linear model fits exactly."""
    rng = np.random.default_rng(seed)
    x = rng.gamma(4, 0.5, (row_count, column_count))
    signal = (x - 2) @ np.linspace(0.1, 0.4, column_count) * 4 / column_count**0.5
    signal += 0.3 * np.abs(x[:, 0] - 2) + rng.normal(size=row_count)
    return x, (signal > 0).astype(int) if is_classification else np.exp(signal / 3)


def to_table(x):
    return pa.Table.from_pandas(pd.DataFrame(x).rename(columns=str))


def predict_outputs(model, x):
    outputs = getattr(model, "predict_proba", model.predict)(x)
    return outputs.reshape(len(x), -1).astype(np.float32)


def draw_roles(rng):
    """Return the roles of all rows. The line-up is the first `LINEUP_SIZE` of them."""
    return np.pad(rng.permutation(LINEUP_SIZE) < CONTROL_COUNT, (0, ROW_COUNT - LINEUP_SIZE))


def score_model(model, x, y, is_control, units=None):
    surrogate = fit_surrogate(to_table(x[:QUERY_COUNT]), predict_outputs(model, x[:QUERY_COUNT]))
    units = np.arange(len(x)) if units is None else units
    table = SealedTable(to_table(x), y, np.where(units < LINEUP_SIZE, units, -1), 0.1, seed=0)
    return score_lineup(surrogate, table, is_control[:LINEUP_SIZE])


@pytest.mark.parametrize(
    ("estimator", "column_count", "family"),
    [
        (LinearRegression(), NARROW, "linear regression"),
        (LinearRegression(), WIDE, "linear regression"),
        (Ridge(100), NARROW, "linear regression"),
        (Lasso(0.01), NARROW, "linear regression"),
        (PoissonRegressor(alpha=0.01), NARROW, "Poisson regression"),
        (GammaRegressor(alpha=0.01), NARROW, "gamma regression"),
        (LogisticRegression(), NARROW, "logistic regression"),
        (LinearDiscriminantAnalysis(), WIDE, "linear discriminant analysis"),
        (GaussianNB(), NARROW, "naive Bayes"),
    ],
)
def test_a_model_of_the_release_is_identified_and_convicted(estimator, column_count, family):
    x, y = make_records(column_count, hasattr(estimator, "predict_proba"), seed=0)
    is_control = draw_roles(np.random.default_rng(0))
    model = make_pipeline(StandardScaler(), estimator).fit(x[~is_control], y[~is_control])
    identified, scores = score_model(model, x, y, is_control)
    assert identified == family
    assert archive.load(archive.dump(scores), SubsetScores).compute_p_value(1) < 1e-5


def test_a_unit_with_several_rows_counts_once_with_all_of_them():
    x, y = make_records(NARROW, False, seed=0, row_count=2 * ROW_COUNT)
    units, is_control = np.arange(len(x)) % ROW_COUNT, draw_roles(np.random.default_rng(0))
    model = LinearRegression().fit(x[~is_control[units]], y[~is_control[units]])
    _, scores = score_model(model, x, y, is_control, units)
    assert len(scores.scores) == LINEUP_SIZE
    assert scores.compute_p_value(1) < 1e-15


def test_the_permutation_scores_do_not_depend_on_the_roles():
    (x, y), rng = make_records(WIDE, True, seed=0), np.random.default_rng(0)
    model = LogisticRegression().fit(x, y)
    first, second = (score_model(model, x, y, draw_roles(rng))[1] for _ in range(2))
    assert (first.is_control != second.is_control).any()
    np.testing.assert_array_equal(first.scores, second.scores)


@pytest.mark.parametrize("column_count", [NARROW, WIDE])
@pytest.mark.parametrize("is_rescaled", [False, True])
def test_innocent_models_get_uniform_or_larger_p_values(column_count, is_rescaled):
    """One model is fitted to another draw's release, and one only has a scaler of the release."""
    (x, y), rng, p_values = make_records(column_count, False, seed=0), np.random.default_rng(1), []
    is_used = ~draw_roles(rng)
    others = make_records(column_count, False, seed=1, row_count=20_000)
    model = make_pipeline(StandardScaler(), LinearRegression())
    model.fit(*(others if is_rescaled else (x[is_used], y[is_used])))
    for _ in range(30):
        is_control = draw_roles(rng)
        if is_rescaled:
            model[0].fit(x[~is_control])
        p_values.append(score_model(model, x, y, is_control)[1].compute_p_value(1))
    assert min(p_values) > 1e-3
    assert np.count_nonzero(np.array(p_values) <= 0.1) <= 7


@pytest.mark.parametrize("estimator", [LinearRegression(), LogisticRegression(), GaussianNB()])
def test_every_label_blind_policy_fails_the_gate(estimator):
    is_classification = hasattr(estimator, "predict_proba")
    (x, y), rng = make_records(NARROW, is_classification, 0, QUERY_COUNT), np.random.default_rng(0)
    model = estimator.fit(*make_records(NARROW, is_classification, seed=1))
    queries, honest = to_table(x), predict_outputs(model, x)
    assert fit_surrogate(queries, honest)
    build_policies = build_class_policies if is_classification else build_regression_policies
    policies = [changed for _, changed in build_policies(honest, y, rng)]
    # Saturated answers are not fitted, and refusals are not answers.
    policies += [np.eye(2)[np.ones(QUERY_COUNT, int)]] * is_classification + [honest * np.nan]
    for changed in policies:
        for listed_fraction in (0.05, 0.25, 0.75):
            is_listed = rng.random((QUERY_COUNT, 1)) < listed_fraction
            assert fit_surrogate(queries, np.where(is_listed, changed, honest)) is None


def test_other_models_and_coarse_answers_fail_the_gate():
    x, y = make_records(NARROW, True, 0, QUERY_COUNT)
    linear = predict_outputs(LogisticRegression().fit(x, y), x)
    forest = predict_outputs(RandomForestClassifier(10, random_state=0).fit(x, y), x)
    for outputs in (forest, linear.round(), linear.round(2), 0 * linear + 0.5):
        assert fit_surrogate(to_table(x), outputs) is None


def test_an_answer_that_no_other_answer_confirms_is_not_used():
    x, y = make_records(NARROW, False, 0, QUERY_COUNT)
    outputs = predict_outputs(LinearRegression().fit(x, y), x)
    queries = to_table(x).append_column("city", [["rare"] + ["a", "b", None] * 66 + ["a"]])
    expected = fit_surrogate(queries, outputs)
    outputs[0] += 5
    np.testing.assert_array_equal(
        fit_surrogate(queries, outputs).coefficients, expected.coefficients
    )
