"""The paper's method, model ownership and tracing."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import mefa
from mefa import Basis, Verdict
from mefa_server.evidence.verification import verify_bundle
from tests.support.data import PAPER_OPTIONS, make_customers, train_model

pytestmark = pytest.mark.slow


def test_the_papers_method_suspects_a_guilty_forest_and_a_merely_confident_one(
    client, dataset, guilty, innocent
):
    fingerprint = client.fingerprint(dataset, external=make_customers(3_000, 20), **PAPER_OPTIONS)
    result = client.audit(fingerprint, guilty)
    assert (result.verdict, result.basis, result.p_value) == (
        Verdict.SUSPECTED,
        Basis.PAPER_METHOD,
        None,
    )
    assert (
        result.inference_score
        > fingerprint.message.threshold
        > client.audit(fingerprint, innocent).inference_score
    )
    top_two = client.audit(fingerprint, lambda rows: [
        dict(sorted(zip(guilty.classes_, row, strict=True), key=lambda pair: -pair[1])[:2])
        for row in guilty.predict_proba(rows)
    ])  # fmt: skip
    assert top_two.verdict is Verdict.SUSPECTED
    confident = client.audit(
        fingerprint,
        lambda rows: (
            0.3 * innocent.predict_proba(rows)
            + 0.7 * np.eye(3)[innocent.predict_proba(rows).argmax(axis=1)]
        ),
    )
    assert confident.verdict is Verdict.SUSPECTED


@pytest.mark.parametrize("external", ["controls", "noise", "statistics", "autoencoder"])
def test_each_kind_of_external_data_gives_a_threshold_between_the_references(
    client, dataset, external
):
    fingerprint = client.fingerprint(
        dataset, external=external, threshold_rule="mean", **PAPER_OPTIONS
    ).message
    mean_scores = [
        np.mean(side)
        for side in (fingerprint.external_reference_scores, fingerprint.target_reference_scores)
    ]
    assert mean_scores[0] < mean_scores[1]
    assert fingerprint.threshold == pytest.approx(np.mean(mean_scores))
    assert client.get_dataset(dataset).controls == 300


@pytest.mark.parametrize(
    "options",
    [{"method": "best"}, {"external": "noise"}, {"families": ["cnn"]}, {"method": "ownership"}],
)
def test_inapplicable_options_are_refused(client, dataset, options):
    with pytest.raises(mefa.InvalidInputError):
        client.fingerprint(dataset, **options)


OWNERSHIP_OPTIONS = {"families": ["forest", "shallow_boosting", "lr_l2", "strong_lr"]}


def test_a_copy_of_the_owners_model_is_recognised(client, dataset, guilty, innocent):
    fingerprint = client.fingerprint(dataset, model=guilty.predict_proba, **OWNERSHIP_OPTIONS)
    result = client.audit(fingerprint, lambda rows: guilty.predict_proba(rows).round(1))
    assert (result.verdict, result.basis) == (Verdict.SUSPECTED, Basis.OWN_MODEL)
    assert "trained on the same data can both" in result.explanation
    assert client.audit(fingerprint, innocent).verdict is Verdict.NO_EVIDENCE


def test_ownership_of_a_model_without_distinctive_predictions_is_refused(client, dataset):
    with pytest.raises(mefa.RefusedError):
        client.fingerprint(
            dataset,
            model=train_model(dataset.release(), LogisticRegression(max_iter=300)),
            **OWNERSHIP_OPTIONS,
        )


@pytest.fixture(scope="module")
def traceable_dataset(client):
    dataset = client.seal(make_customers(8_000, 21), label="plan", withhold=2_000)
    fingerprint = client.fingerprint(dataset, families=["forest", "tree", "lr_l2"])
    with pytest.raises(mefa.RefusedError, match="recipient"):
        client.trace(fingerprint, print)
    return (
        dataset,
        fingerprint,
        {name: dataset.release(recipient=name) for name in ("acme", "bolt", "core")},
    )


def test_a_recipient_always_gets_the_same_unaltered_copy(traceable_dataset):
    dataset, _, copies = traceable_dataset
    assert dataset.release(recipient=" ACME").equals(copies["acme"])
    assert not copies["acme"].equals(copies["bolt"])
    assert 0.94 < len(copies["acme"]) / dataset.members < 0.98
    assert len(copies["acme"].merge(dataset.release())) == len(copies["acme"])


@pytest.mark.parametrize("sources", [["bolt"], ["acme", "core"], []])
def test_a_trace_names_the_copies_that_were_used(client, traceable_dataset, sources):
    dataset, fingerprint, copies = traceable_dataset
    training_rows = pd.concat([copies[name] for name in sources] or [dataset.release()])
    result = client.trace(fingerprint, train_model(training_rows), max_queries=8_000, alpha=1e-5)
    assert result.recipients == sources
    assert result.verdict is (Verdict.TRAINED if sources else Verdict.NO_EVIDENCE)


def test_a_trace_has_a_report_and_verifies(client, traceable_dataset, tmp_path):
    dataset, fingerprint, _ = traceable_dataset
    result = client.trace(
        fingerprint, train_model(dataset.release(recipient="late")), max_queries=2_500
    )
    assert "late" in result.recipients
    assert "made for “<bdi>late</bdi>”" in result.save_report(tmp_path / "report.html").read_text()
    bundle = result.save_evidence(tmp_path / "trace.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result
