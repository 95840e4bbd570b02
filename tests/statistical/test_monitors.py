"""Simulations of a monitor's power and false-positive rate over many rounds."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from tests.support.data import make_arrays
from tests.support.monitors import SwitchableSuspect, add_noise, randomize_labels

pytestmark = pytest.mark.slow

MONTH_DAYS = 30


def test_a_year_of_monthly_models_convicts_the_tenth_in_its_first_round(
    client, array_dataset, array_fingerprint
):
    suspect, results = SwitchableSuspect(None), []
    rounds = client.watch(array_fingerprint, suspect, every=0, alpha=1e-5, name="year")
    for month in range(10):
        data = array_dataset.release() if month == 9 else make_arrays(2_000, seed=100 + month)
        suspect.model = RandomForestClassifier(10, random_state=month).fit(*data)
        results += [result for _, result in zip(range(MONTH_DAYS), rounds, strict=False)]
    assert len(results) == 9 * MONTH_DAYS + 1
    assert (results[-1].verdict, results[-1].alpha) == ("TRAINED", pytest.approx(1e-5 / 50, abs=0))
    assert len({each.id for each in results}) == 10


@pytest.mark.long
@pytest.mark.timeout(1_200)
def test_innocent_monitors_are_convicted_at_most_alpha_of_the_time(server):
    """Each monitor has its own controls, and a suspect that is retrained in most rounds."""
    alpha, monitor_count, round_count, rng = 0.2, 60, 40, np.random.default_rng(0)
    transforms = [np.asarray, partial(add_noise, rng=rng), partial(randomize_labels, rng=rng)]
    models = [
        DecisionTreeClassifier(min_samples_leaf=3).fit(*make_arrays(600, seed))
        for seed in range(200, 200 + round_count)
    ]
    conviction_count = audit_count = 0
    for index in range(monitor_count):
        with server.create_tenant_client() as owner:
            dataset = owner.seal(make_arrays(600, 300 + index), withhold=0.25)
            fingerprint = owner.fingerprint(dataset, families=["tree"])
            suspect = SwitchableSuspect(models[0], transforms[index % len(transforms)])
            options = {"every": 0, "alpha": alpha, "max_queries": 200, "probes": False}
            for model in models:  # A new watch continues the monitor after SUSPECTED too.
                suspect.model = model if rng.random() < 0.8 else suspect.model
                next(owner.watch(fingerprint, suspect, **options))
            (monitor,) = owner.list_monitors()
            assert monitor.spent_alpha < alpha
            conviction_count += bool(monitor.convicting_audit_id)
            audit_count += monitor.audit_count
            owner.delete(dataset)
    print(f"{conviction_count} of {monitor_count} monitors convicted, in {audit_count} audits")
    assert audit_count > monitor_count * round_count / 2
    assert conviction_count <= binom.ppf(0.999, monitor_count, alpha)
