"""`Client.watch` spends alpha on each model, and not on each round."""

from functools import partial

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

import mefa
from mefa._client.audits import SuspectSpec
from mefa._client.monitors import MonitoredSuspect
from mefa.v1.monitors_pb2 import MonitorSettings
from tests.support.data import make_customers, make_spending, train_model
from tests.support.monitors import SwitchableSuspect, add_noise, randomize_labels

ALPHA = 1e-5
CHECK_QUERY_COUNT = 32


@pytest.fixture
def watch(client, fingerprint, request):
    options = {"every": 0, "alpha": ALPHA, "name": request.node.name, "max_queries": 320}
    return partial(client.watch, fingerprint, **options)


def get_monitor(client, result):
    return client.get_monitor(result.message.monitor_id)


def test_an_unchanged_round_repeats_32_queries_and_discloses_nothing(
    client, dataset, watch, innocent
):
    suspect = SwitchableSuspect(innocent)
    first = next(rounds := watch(suspect))
    disclosed_count, suspect.query_count = client.get_dataset(dataset).disclosed_records, 0
    assert [next(rounds), next(watch(suspect))] == [first, first]  # The second is a restart.
    assert suspect.query_count == 2 * CHECK_QUERY_COUNT
    assert client.get_dataset(dataset).disclosed_records == disclosed_count
    monitor = get_monitor(client, first)
    assert (monitor.round_count, monitor.audit_count, monitor.verdict) == (3, 1, "NO_EVIDENCE")
    assert monitor.spent_alpha == first.alpha == pytest.approx(ALPHA / 50, abs=0)
    assert first.message.shared_alpha == monitor.alpha == ALPHA


@pytest.mark.parametrize("noise", [None, add_noise, randomize_labels])
def test_a_switch_to_a_guilty_model_is_convicted_in_the_next_round(
    client, watch, innocent, guilty, noise
):
    suspect = SwitchableSuspect(innocent)
    if noise:
        suspect.transform = partial(noise, rng=np.random.default_rng(0))
    rounds = watch(suspect, probes=False)
    assert len({next(rounds).id for _ in range(6)}) == 1
    suspect.model = guilty
    (result,) = rounds
    assert result.verdict == "TRAINED"
    assert get_monitor(client, result).convicting_audit_id == result.id


def test_an_old_deleted_or_differently_configured_audit_is_repeated(client, watch, innocent):
    results = list(watch(innocent, max_queries=60, max_audit_age=0, rounds=2))
    results += watch(innocent, max_queries=100, rounds=1)
    client.delete(results[-1])
    results += watch(innocent, max_queries=100, rounds=1)
    assert len({each.id for each in results}) == 4
    assert get_monitor(client, results[0]).spent_alpha == pytest.approx(4 * ALPHA / 50, abs=0)


def test_outages_spend_no_alpha(client, watch, innocent):
    suspect, audit_ids = SwitchableSuspect(None), set()
    for _ in range(3):
        with pytest.raises(mefa.SuspectError) as caught:
            next(watch(suspect))
        audit_ids.add(caught.value.audit_id)
    assert get_monitor(client, client.get_audit(*audit_ids)).failure == "The suspect failed."
    suspect.model = innocent
    result = next(watch(suspect))
    monitor = get_monitor(client, result)
    assert {result.id} == audit_ids
    assert (monitor.audit_count, monitor.failure, monitor.message.failure_count) == (1, None, 3)


def test_a_namesake_never_continues_an_audit_even_if_it_passes_the_check(watch, innocent):
    def fail_during_the_audit(rows):
        if counter.query_count > 2 * CHECK_QUERY_COUNT:
            raise ConnectionError
        return counter(rows)

    counter = SwitchableSuspect(innocent)
    with pytest.raises(mefa.SuspectError) as caught:
        next(watch(fail_during_the_audit))
    counter.query_count = -10_000
    assert next(watch(fail_during_the_audit)).id != caught.value.audit_id


def test_a_misconfigured_suspect_spends_alpha_once_until_it_changes(client, fingerprint, innocent):
    suspect = SwitchableSuspect(innocent, lambda values: np.roll(values, 1, axis=1))
    runner, target = client._monitor_runner, client.get_fingerprint(fingerprint)
    monitored = MonitoredSuspect(target, SuspectSpec(suspect, None, "probability", None))
    settings = MonitorSettings(alpha=ALPHA, interval_seconds=0, max_queries=60)
    monitor_id = runner.apply_monitor("misconfigured", monitored, settings).id
    for _ in range(3):
        with pytest.raises(mefa.RefusedError, match="probes") as caught:
            runner.run_round(monitor_id, monitored)
    assert caught.value.reason == "AUDIT_FAILED"
    assert client.get_monitor(monitor_id).audit_count == 1
    assert "misconfigured" in client.get_monitor(monitor_id).failure
    suspect.transform = np.asarray
    assert runner.run_round(monitor_id, monitored).monitor.audit_count == 2


def test_a_model_that_is_replaced_during_its_audit_is_audited_again(watch, innocent, guilty):
    def switch_late(rows):
        suspect.model = guilty if suspect.query_count > 2 * CHECK_QUERY_COUNT + 240 else innocent
        return suspect(rows)

    suspect = SwitchableSuspect(innocent)
    assert [each.verdict for each in watch(switch_late, rounds=2)] == ["NO_EVIDENCE", "TRAINED"]


@pytest.mark.parametrize("check_count", [1, 2])
def test_a_model_that_returns_after_another_was_audited_is_a_change(
    watch, innocent, guilty, check_count
):
    def switch_after_checks(rows):
        is_audited = suspect.query_count >= check_count * CHECK_QUERY_COUNT and not results
        suspect.model = innocent if is_audited else guilty
        return suspect(rows)

    suspect, results = SwitchableSuspect(None), []
    for result in watch(switch_after_checks, rounds=2):
        results.append(result.verdict)
    assert results == ["NO_EVIDENCE", "TRAINED"]


def test_refusing_every_query_is_an_outage_and_spends_no_alpha(watch, innocent):
    first = next(watch(suspect := SwitchableSuspect(innocent)))
    suspect.transform = lambda values: [None] * len(values)
    with pytest.raises(mefa.RefusedError, match="refused every query"):
        next(watch(suspect))
    suspect.transform = np.asarray
    assert next(watch(suspect)) == first


@pytest.mark.slow
def test_a_check_never_sends_an_erased_record(owner, innocent):
    table = make_customers(600, 70).assign(customer=range(600))
    dataset = owner.seal(table, label="plan", key="customer")
    fingerprint, seen = owner.fingerprint(dataset, families=["tree"]), []

    def suspect(rows):
        seen.append(rows)
        return innocent.predict_proba(rows)

    rounds = owner.watch(fingerprint, suspect, every=0, alpha=ALPHA, max_queries=60, probes=False)
    next(rounds)
    erased = table.merge(seen[0][["a", "b"]].head(1))
    owner.erase(dataset, erased["customer"].tolist())
    seen.clear()
    next(rounds)
    assert seen
    assert all(rows.merge(erased[["a", "b"]]).empty for rows in seen)


@pytest.mark.slow
def test_a_regressor_in_other_units_is_watched(owner):
    dataset = owner.seal(make_spending(1_500, 71), label="spend")
    fingerprint = owner.fingerprint(dataset, families=["forest"])
    models = [
        train_model(frame, RandomForestRegressor(20, random_state=0), "spend")
        for frame in (make_spending(1_500, 72), dataset.release())
    ]
    rounds = owner.watch(
        fingerprint, lambda rows: 1e-6 * models[0].predict(rows), every=0, alpha=ALPHA
    )
    assert next(rounds) == next(rounds)
    del models[0]
    assert next(rounds).verdict == "TRAINED"
