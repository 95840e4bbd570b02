"""The false-positive rate and its assumptions, measured over many draws of the roles."""

from dataclasses import astuple, replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binom
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

from mefa_server.data.encoding import fit_encoding
from mefa_server.formats.cohorts import OMISSION_RATE, Tracing
from mefa_server.methods.calibrated.sequential import (
    SHARE_BOUND_ALPHA,
    CalibratedTest,
    TracingTest,
    compute_min_trained_count,
)
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Pool
from mefa_server.stats import looks as stretches
from mefa_server.stats.arrays import draw_pool_rows
from mefa_server.stats.lineup import draw_lineup, rank_queries
from mefa_server.stats.query_order import QueryPlan
from mefa_server.tasks.classification.answers import ClassAnswers, ClassGrouping, ScoreAnswers
from mefa_server.tasks.references import choose_probe_records, fit_references
from mefa_server.tasks.regression.scoring import RegressionAnswers
from tests.support.data import CLASSES, FAMILIES, make_arrays, make_customers, make_spending
from tests.support.tasks import CLASSIFICATION, REGRESSION

pytestmark = pytest.mark.slow

RECORD_COUNT = 200
ALPHA = 0.1
DRAW_COUNT = 1_000


def get_omission_mask(key, recipient, units):
    return Tracing(key, []).get_omission_mask(recipient, units)


def run_inline(stage, work, shared, items):
    return [work(shared, item) for item in items]


def make_pool(count, seed):
    x, y = make_arrays(count, seed)
    return Pool(x.astype(np.float32), np.searchsorted(CLASSES, y), 3)


@pytest.fixture(scope="module")
def pool():
    return make_pool(RECORD_COUNT, 3)


@pytest.fixture(scope="module")
def references(pool):
    return fit_references(CLASSIFICATION, pool, FAMILIES, np.random.default_rng(0), run_inline)


def build_plan(lineup, references, pool, exposure=None):
    """Return the query plan of one cohort with no deleted records."""
    cohorts = np.zeros(RECORD_COUNT, int)
    exposure = references.exposure if exposure is None else exposure
    order = rank_queries(
        lineup,
        choose_probe_records(references.held_out.task, references.statistics, lineup, pool.y),
        exposure,
        cohorts,
        pool.y,
    )
    return QueryPlan(order, cohorts, cohorts > 0, cohorts > 0)


@pytest.fixture(scope="module")
def draw_test(pool, references):
    return create_test_factory(CLASSIFICATION, pool, references)


def create_test_factory(task, pool, references):
    """Return a function that draws roles and a line-up, and returns their sequential test."""
    models = [OnnxModel(each) for each in references.authenticators]
    scorer = task.create_trained_scorer(references.statistics, pool.y, models, references.rivals)

    def draw_and_create_test(rng, controls=40):
        is_control = rng.permutation(RECORD_COUNT) < controls
        lineup = draw_lineup(np.flatnonzero(~is_control), np.flatnonzero(is_control), rng)
        return CalibratedTest(
            plan=build_plan(lineup, references, pool),
            labels=pool.y,
            scorer=scorer,
            is_control=is_control,
            control_share=is_control[lineup].mean(),
        )

    return draw_and_create_test


def list_results(sequential_test, answers):
    looks = sequential_test.iterate_looks(
        ClassAnswers(answers.astype(np.float32), CLASSES), len(answers)
    )
    return [look.result for look in looks if look.result]


def compute_p_value(sequential_test, answers):
    return min(each.p_value for each in list_results(sequential_test, answers))


def compute_two_sided_p_value(sequential_test, answers):
    """The tests for better and for worse predictions on members share one alpha."""
    results = list_results(sequential_test, answers)
    return min(min(each.p_value, each.difference_p_value) for each in results)


def assert_rate_at_most(rate, accused_count, draws):
    assert accused_count <= binom.ppf(0.999, draws, rate)


@pytest.fixture(scope="module")
def innocents(pool):
    """Suspects by name. Each takes a sequential test and a generator, and returns its answers."""
    others = make_pool(20_000, 4)
    best = LogisticRegression().fit(others.x, others.y).predict_proba(pool.x)
    sharp = best**8 / (best**8).sum(axis=1, keepdims=True)
    perfect = 0.97 * np.eye(3)[pool.y] + 0.01

    def drifting(sequential_test, rng):  # a cache that warms up, or a model replaced mid-audit
        warm = np.linspace(0, 1, len(sequential_test.order.records))[:, None]
        return (
            warm * perfect[sequential_test.order.records]
            + (1 - warm) * best[sequential_test.order.records]
        )

    def refusing(sequential_test, rng):
        return np.where(pool.x[:, :1] > 0.5, np.nan, best)[sequential_test.order.records]

    return {
        "overconfident": lambda sequential_test, rng: sharp[sequential_test.order.records],
        "constant": lambda sequential_test, rng: np.tile(
            [0.5, 0.3, 0.2], (len(sequential_test.order.records), 1)
        ),
        "random": lambda sequential_test, rng: rng.dirichlet(
            np.ones(3), len(sequential_test.order.records)
        ),
        "better than the references": lambda sequential_test, rng: ((best + perfect) / 2)[
            sequential_test.order.records
        ],
        "drifting": drifting,
        "refusing": refusing,
    }


@pytest.mark.parametrize(
    "kind",
    ["overconfident", "constant", "random", "better than the references", "drifting", "refusing"],
)
def test_innocents_are_accused_at_most_alpha_of_the_time(draw_test, innocents, kind):
    rng = np.random.default_rng(1)
    sequential_tests = (draw_test(rng, controls=rng.choice([20, 100])) for _ in range(DRAW_COUNT))
    accused_count = sum(
        compute_two_sided_p_value(each, innocents[kind](each, rng)) <= ALPHA
        for each in sequential_tests
    )
    assert_rate_at_most(ALPHA, accused_count, DRAW_COUNT)


def test_a_cache_that_has_seen_an_earlier_fingerprint_is_not_accused(pool, references, draw_test):
    rng, accused_count = np.random.default_rng(2), 0
    for _ in range(DRAW_COUNT):
        sequential_test = draw_test(rng, controls=20)
        lineup = sequential_test.order.records
        first, second = (
            build_plan(lineup, references, pool, rng.random(RECORD_COUNT)) for _ in range(2)
        )
        records = second.order.records
        cached = np.isin(records, first.order.records[: first.order.looks[0]])
        answers = np.where(cached[:, None], 0.7 * np.eye(3)[pool.y[records]] + 0.1, 1 / 3)
        accused_count += compute_p_value(replace(sequential_test, plan=second), answers) <= ALPHA
    assert_rate_at_most(ALPHA, accused_count, DRAW_COUNT)


def test_the_same_test_convicts_a_guilty_model(pool, draw_test):
    rng, p_values = np.random.default_rng(3), []
    for _ in range(10):
        sequential_test = draw_test(rng, controls=100)
        members = pool.take(~sequential_test.is_control)
        answers = (
            RandomForestClassifier(30, random_state=0)
            .fit(members.x, members.y)
            .predict_proba(pool.x)
        )
        p_values.append(compute_p_value(sequential_test, answers[sequential_test.order.records]))
    assert max(p_values) < 0.001


@pytest.mark.parametrize(("controls", "share"), [(20, 0.25), (150, 0.5)])
def test_a_control_is_equally_likely_at_each_index_of_the_order(draw_test, controls, share):
    rng, roles = np.random.default_rng(4), []
    for _ in range(1_000):
        sequential_test = draw_test(rng, controls)
        queried_roles = sequential_test.is_control[
            sequential_test.order.records[~sequential_test.order.is_probe]
        ]
        roles.append([*queried_roles[:10], *queried_roles[-10:]])
    assert np.mean(roles, axis=0) == pytest.approx([share] * 20, abs=0.055)


def test_reusing_an_earlier_look_does_not_change_the_scores(
    pool, draw_test, innocents, monkeypatch
):
    monkeypatch.setattr(stretches, "FIRST_STRETCH_SIZE", 64)
    rng, earlier = np.random.default_rng(7), None
    sequential_test = draw_test(rng, controls=100)
    answers = ClassAnswers(innocents["refusing"](sequential_test, rng).astype(np.float32), CLASSES)
    for size in sequential_test.order.looks:
        earlier, recomputed = (
            sequential_test.evaluate_look(answers, size, each) for each in (earlier, None)
        )
        assert all(
            map(
                np.array_equal,
                *(astuple(each.scored.scores) for each in (earlier, recomputed)),
                strict=True,
            )
        )
        assert np.array_equal(earlier.scored.queries, recomputed.scored.queries)
    assert len(stretches.get_stretch_ends(sequential_test.order.looks, size)) > 4


def test_nothing_before_the_lineup_changes_when_roles_are_permuted():
    frame = make_customers(RECORD_COUNT, 5)
    table = pa.Table.from_pandas(frame.drop(columns="plan"))
    labels = np.searchsorted(CLASSES, frame["plan"])

    def train_with_roles(is_control):
        rng = np.random.default_rng(0)
        rows = draw_pool_rows(np.ones(RECORD_COUNT, bool), is_control, rng)
        x = fit_encoding(table.take(rows))[0].encode(table.take(rows))
        trained = fit_references(
            CLASSIFICATION, Pool(x, labels[rows], 3), ["tree", "lr_l2"], rng, run_inline
        )
        return [
            rows,
            *astuple(trained.statistics),
            trained.exposure,
            choose_probe_records(
                CLASSIFICATION, trained.statistics, np.arange(RECORD_COUNT), labels[rows]
            ),
            *trained.authenticators,
        ]

    roles = np.arange(RECORD_COUNT) < 50
    assert all(
        map(np.array_equal, train_with_roles(roles), train_with_roles(roles[::-1]), strict=True)
    )


def test_innocent_recipients_are_named_at_most_alpha_of_the_time(pool, draw_test):
    """The suspect has trained on the release, so it does tell members from sealed controls."""
    rng = np.random.default_rng(5)
    sequential_test = draw_test(rng)
    members = pool.take(~sequential_test.is_control)
    answers = (
        RandomForestClassifier(30, random_state=0).fit(members.x, members.y).predict_proba(pool.x)
    )
    named_count = 0
    for _ in range(400):
        omitted = np.array(
            [get_omission_mask(rng.bytes(32), name, np.arange(RECORD_COUNT)) for name in "abcde"]
        )
        rates = np.full(omitted.shape[1], OMISSION_RATE)
        tracer = TracingTest(omitted=omitted, omission_rates=rates, **vars(sequential_test))
        named_count += compute_p_value(tracer, answers[sequential_test.order.records]) <= ALPHA
    assert_rate_at_most(ALPHA, named_count, 400)


@pytest.mark.parametrize("trained_share", [0.0, 0.3])
def test_the_bound_on_the_share_holds_and_is_useful(trained_share):
    rng, violation_count, bounds = np.random.default_rng(6), 0, []
    for _ in range(500):
        is_control = rng.permutation(2_000) < 500
        seen = ~is_control & (rng.random(2_000) < trained_share)
        bounds.append(
            compute_min_trained_count(
                rng.normal(-1, 1.5, 2_000) + 8 * seen, is_control, 0.25, looks=1
            )
        )
        violation_count += bounds[-1] > seen.sum()
    assert_rate_at_most(SHARE_BOUND_ALPHA, violation_count, 500)
    assert np.median(bounds) >= 1_500 * trained_share * 0.7


@pytest.fixture(scope="module")
def regression():
    frame = make_spending(RECORD_COUNT, 8)
    pool = Pool(frame[list("abcde")].to_numpy(np.float32), frame["spend"].to_numpy(), 0)
    references = fit_references(REGRESSION, pool, FAMILIES, np.random.default_rng(0), run_inline)
    return pool, references, create_test_factory(REGRESSION, pool, references)


def compute_min_p_value(sequential_test, answers):
    looks = sequential_test.iterate_looks(answers, len(sequential_test.order.records))
    return min(min(each.result.p_value, each.result.difference_p_value) for each in looks)


@pytest.mark.parametrize("kind", ["knowing", "logarithmic", "random", "refusing"])
@pytest.mark.long
def test_innocent_regressors_are_accused_at_most_alpha_of_the_time(regression, kind):
    (pool, _, draw_test), rng, accused_count = regression, np.random.default_rng(9), 0
    for _ in range(DRAW_COUNT // 2):
        knowing = pool.y * rng.lognormal(0, 0.05, RECORD_COUNT)
        values = {
            "knowing": knowing,
            "logarithmic": pool.x[:, 0],
            "random": rng.standard_cauchy(RECORD_COUNT),
            "refusing": np.where(pool.x[:, 0] > 0.8, np.nan, knowing),
        }[kind].astype(np.float32)
        sequential_test = draw_test(rng, controls=rng.choice([20, 100]))
        accused_count += (
            compute_min_p_value(
                sequential_test, RegressionAnswers(values[sequential_test.order.records])
            )
            <= ALPHA
        )
    assert_rate_at_most(ALPHA, accused_count, DRAW_COUNT // 2)


def test_the_same_test_convicts_a_guilty_regressor(regression):
    (pool, _, draw_test), rng = regression, np.random.default_rng(10)
    for _ in range(10):
        sequential_test = draw_test(rng, controls=100)
        members = pool.take(~sequential_test.is_control)
        model = RandomForestRegressor(30, random_state=0).fit(members.x, members.y)
        answers = RegressionAnswers(model.predict(pool.x)[sequential_test.order.records])
        assert compute_min_p_value(sequential_test, answers) < 0.01


@pytest.mark.parametrize("kind", ["score", "merged"])
@pytest.mark.long
def test_innocents_with_other_answers_are_accused_at_most_alpha_of_the_time(
    pool, draw_test, innocents, kind
):
    rng, accused_count = np.random.default_rng(11), 0
    for _ in range(DRAW_COUNT // 2):
        sequential_test = draw_test(rng, controls=rng.choice([20, 100]))
        order = sequential_test.order
        vectors = innocents["better than the references"](sequential_test, rng)
        probes = np.flatnonzero(order.is_probe[: order.looks[0]])
        answers = ScoreAnswers(-vectors[:, 1], np.eye(3, dtype=bool), probes, order.records[probes])
        if kind == "merged":
            merged = (vectors @ [[1, 0, 0], [0, 1, 0], [0, 1, 0]]).astype(np.float32)
            grouping = ClassGrouping(np.array([0, 1, 1]), False, pool.y[order.records])
            answers = ClassAnswers(merged, CLASSES, grouping)
        accused_count += compute_min_p_value(sequential_test, answers) <= ALPHA
    assert_rate_at_most(ALPHA, accused_count, DRAW_COUNT // 2)
