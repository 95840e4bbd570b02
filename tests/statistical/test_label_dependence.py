"""A policy that ignores labels is not convicted, and training is. Without the rule, both are."""

import numpy as np
import pytest
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from mefa_server.methods.calibrated import sequential
from mefa_server.models.inference import OnnxModel
from mefa_server.models.pool import Pool
from mefa_server.tasks.references import fit_references
from tests.support import policies
from tests.support.data import FAMILIES
from tests.support.tasks import CLASSIFICATION, REGRESSION

pytestmark = pytest.mark.slow

POOL_SIZE = 1_600
FORMS = {2: ("numbers", "labels", "score"), 4: ("numbers", "labels"), 0: ("numbers",)}


class Scenario:
    """A pool with 2 or 4 unequal classes, or a regression pool for 0, and an innocent model."""

    def __init__(self, class_count):
        self.class_count, self.forms = class_count, FORMS[class_count]
        if class_count:
            x, y = make_classification(
                2 * POOL_SIZE, 10, n_informative=6, n_classes=class_count, flip_y=0.12,
                weights=[0.75] if class_count == 2 else None, random_state=0,
            )  # fmt: skip
        else:
            x, y = make_friedman1(2 * POOL_SIZE, 8, noise=2, random_state=0)
        task = CLASSIFICATION if class_count else REGRESSION
        self.pool = Pool(x[:POOL_SIZE].astype(np.float32), y[:POOL_SIZE], class_count)
        references = fit_references(
            task, self.pool, FAMILIES, np.random.default_rng(0),
            lambda stage, work, shared, items: [work(shared, item) for item in items],
        )  # fmt: skip
        models = [OnnxModel(each) for each in references.authenticators]
        scorer = task.create_trained_scorer(
            references.statistics, self.pool.y, models, references.rivals
        )
        self.simulator = policies.Simulator(task, scorer, POOL_SIZE // 4)
        self.honest = self.predict_pool(x[POOL_SIZE:], y[POOL_SIZE:])

    def predict_pool(self, x, y):
        if self.class_count:
            return RandomForestClassifier(30, random_state=0).fit(x, y).predict_proba(self.pool.x)
        return RandomForestRegressor(30, random_state=0).fit(x, y).predict(self.pool.x)[:, None]

    def audit_policies(self):
        rng = np.random.default_rng(1)
        build = (
            policies.build_class_policies
            if self.class_count
            else policies.build_regression_policies
        )
        return [
            self.simulator.convicts_policy(self.honest, changed, share, form, rng, trace=trace)
            for _, changed in build(self.honest, self.pool.y, rng)
            for share, trace in [(1, False), (None, False), (0.7, False), (1, True)]
            for form in (self.forms if share == 1 and not trace else self.forms[:1])
        ]


@pytest.fixture(scope="module")
def scenarios():
    return [Scenario(class_count) for class_count in FORMS]


def test_label_blind_policies_are_not_convicted(scenarios):
    outcomes = [outcome for scenario in scenarios for outcome in scenario.audit_policies()]
    assert len(outcomes) > 150
    assert sum(outcomes) <= 1  # the rate is measured, and not proved


def test_the_permutation_test_alone_convicts_them(scenarios, monkeypatch):
    monkeypatch.setattr(sequential, "is_label_dependent", lambda *arguments: True)
    counts = [sum(scenario.audit_policies()) for scenario in scenarios]
    assert min(counts) >= 1
    assert sum(counts) >= 15


@pytest.mark.parametrize("trace", [False, True])
def test_training_is_convicted_in_every_form(scenarios, trace):
    for scenario in scenarios:
        draw = scenario.simulator.draw_test(np.random.default_rng(2), trace=trace)
        copy = scenario.pool.take(~draw.is_withheld)
        predictions = scenario.predict_pool(copy.x, copy.y)
        assert all(draw.convicts(predictions, form) for form in scenario.forms)


@pytest.mark.parametrize("trace", [False, True])
def test_a_lookup_table_that_generalises_to_nothing_is_convicted(scenarios, trace):
    for scenario in scenarios:
        draw = scenario.simulator.draw_test(np.random.default_rng(3), trace=trace)
        labels = scenario.pool.y
        known = np.eye(scenario.class_count)[labels] if scenario.class_count else labels[:, None]
        predictions = np.where(draw.is_withheld[:, None], known.mean(axis=0), known)
        assert draw.convicts(predictions, "numbers")
