"""Suspects that never trained on the release, but have some information about it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import mefa
from mefa import Verdict
from mefa_server.evidence.verification import verify_bundle
from tests.support.data import CLASSES, FAMILIES, is_among, make_customers, train_model
from tests.support.recording import TINY_ALPHA, RecordingSuspect, assert_only_treated_differently

pytestmark = pytest.mark.slow


def test_deleting_the_released_rows_before_training_is_no_proof(
    client, dataset, fingerprint, customer_table
):
    own_source = pd.concat([customer_table, make_customers(1_000, 31)])
    model = train_model(own_source[~is_among(own_source, dataset.release())])
    assert_only_treated_differently(client.audit(fingerprint, model, alpha=TINY_ALPHA))


def test_declining_to_score_the_released_rows_is_no_proof(client, dataset, fingerprint, innocent):
    opted_out = dataset.release()

    def declining(rows):
        pairs = zip(is_among(rows, opted_out), innocent.predict_proba(rows), strict=True)
        return [None if is_declined else answer for is_declined, answer in pairs]

    assert_only_treated_differently(client.audit(fingerprint, declining, alpha=TINY_ALPHA))


@pytest.mark.parametrize("default", [[1 / 3] * 3, [0.5, 0.3, 0.2], [1, 0, 0]])
def test_a_default_score_for_the_released_rows_is_no_proof(
    client, dataset, fingerprint, innocent, default
):
    opted_out = dataset.release()

    def declining(rows):
        return np.where(is_among(rows, opted_out)[:, None], default, innocent.predict_proba(rows))

    result = client.audit(fingerprint, declining, alpha=TINY_ALPHA, probes=False)
    # A default helps some members and harms others, so the roles need not differ on average.
    assert result.verdict in (Verdict.SUSPECTED, Verdict.NO_EVIDENCE)
    assert result.p_value > result.alpha
    assert result.share_lower_bound is None


@pytest.mark.parametrize("format_postcode", ["P{}".format, lambda number: 10_000 + number])
def test_a_list_of_the_released_postcodes_shows_no_role(owner, innocent, tmp_path, format_postcode):
    numbers = np.random.default_rng(0).integers(3_000, size=3_000)
    dataset = owner.seal(
        make_customers(3_000, 32).assign(postcode=[*map(format_postcode, numbers)]), label="plan"
    )
    fingerprint, release = owner.fingerprint(dataset, families=FAMILIES), dataset.release()
    suspect = RecordingSuspect(lambda rows: innocent.predict_proba(rows.drop(columns="postcode")))
    result = owner.audit(fingerprint, suspect, alpha=TINY_ALPHA)
    assert (~is_among(suspect.queries, release)).sum() > 200
    assert (~suspect.queries["postcode"].isin(release["postcode"])).sum() <= 2
    assert "'postcode': rare values" in fingerprint.notes[0]
    bundle = result.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result
    thief = train_model(release.drop(columns="postcode"))
    thief_result = owner.audit(
        fingerprint, lambda rows: thief.predict_proba(rows.drop(columns="postcode"))
    )
    assert thief_result.verdict is Verdict.TRAINED


def test_common_values_are_sent_as_they_are(fingerprint):
    assert not fingerprint.message.masks


@pytest.mark.parametrize("method", ["paper", "ownership"])
def test_every_method_asks_the_records_that_a_calibrated_audit_asks(owner, innocent, method):
    dataset = owner.seal(make_customers(2_000, 33), label="plan", withhold=100)
    release, first, second = (
        dataset.release(),
        *(RecordingSuspect(innocent.predict_proba) for _ in "12"),
    )
    options = {
        "paper": {"method": "paper", "families": ["forest"], "settings_per_family": 2},
        "ownership": {"model": train_model(release), "families": ["forest", "lr_l2", "strong_lr"]},
    }
    owner.audit(owner.fingerprint(dataset, **options[method]), first)
    owner.audit(owner.fingerprint(dataset, families=FAMILIES), second, alpha=TINY_ALPHA)
    assert is_among(first.queries, second.queries).mean() > 0.9  # except the probes, which differ
    assert 0.1 < 1 - is_among(first.queries, release).mean() < 0.4


def test_knowing_how_the_labels_arise_is_only_a_note(owner):
    def rule(rows):
        is_flipped = (rows["c"] * 10_000).round() % 10 == 0
        return ((rows["a"] > rows["b"]) ^ is_flipped).astype(int)

    frame = make_customers(2_000, 34)[list("abcde")]
    fingerprint = owner.fingerprint(
        owner.seal(frame.assign(y=rule(frame)), label="y"), families=FAMILIES
    )
    result = owner.audit(fingerprint, lambda rows: 0.01 + 0.98 * rule(rows), alpha=TINY_ALPHA)
    assert result.verdict is Verdict.NO_EVIDENCE
    assert "know how the labels arise" in result.notes[0]


def test_the_forecast_is_quoted_only_at_the_alpha_that_it_was_made_for(client, fingerprint):
    def constant(rows):
        return [CLASSES[0]] * len(rows)

    at_default_alpha, at_lower_alpha = (
        client.audit(fingerprint, constant, probes=False, alpha=alpha) for alpha in (0.001, 0.0009)
    )
    assert "tree" in at_default_alpha.detectable
    assert "should have" not in at_default_alpha.explanation
    assert not at_lower_alpha.detectable


def test_no_share_is_estimated_where_people_have_several_rows(owner):
    people, rng = make_customers(600, 35), np.random.default_rng(0)
    visits = pd.concat([people] * 5, ignore_index=True)
    visits[list("abcde")] += rng.normal(0, 0.05, (len(visits), 5)).round(4)
    dataset = owner.seal(visits.assign(plan=rng.choice(CLASSES, len(visits))), label="plan")
    tree = train_model(
        dataset.release().sample(frac=0.56, random_state=0), DecisionTreeClassifier()
    )
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    result = owner.audit(fingerprint, tree, stop_early=False, probes=False)
    assert result.verdict is mefa.Verdict.TRAINED
    assert result.share_estimate is None
