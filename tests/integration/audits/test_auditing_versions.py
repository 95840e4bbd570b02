"""Audits of fingerprints that are built for any label and any version of a dataset."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import mefa
from mefa_server.evidence.verification import verify_bundle
from tests.support.data import FAMILIES, make_customers, train_model
from tests.support.http_suspects import serve_http

pytestmark = pytest.mark.slow

NUMERIC_COLUMNS = list("abcde")


class QueryRecorder:
    def __init__(self, predict):
        self.predict_rows, self.queries = predict, pd.DataFrame()

    def __call__(self, rows):
        self.queries = pd.concat([self.queries, rows])
        return self.predict_rows(rows)


def verify_and_read_bundle(result, tmp_path, dataset):
    bundle = result.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result
    with zipfile.ZipFile(bundle) as files:
        return b"".join(map(files.read, files.namelist()))


def test_an_audit_uses_the_label_and_columns_of_its_fingerprint(owner, tmp_path):
    frame = make_customers(2_000, 80).assign(secret=[f"needle{n}" for n in range(2_000)])
    dataset = owner.seal(frame, exclude=["visits"], withhold=0.25)
    assert (dataset.label, dataset.classes) == (None, [])
    with pytest.raises(mefa.InvalidInputError, match="which column is the label"):
        owner.fingerprint(dataset)
    copy = dataset.release(recipient="acme")
    dataset.release(recipient="bolt")
    for label, columns in (
        ("plan", NUMERIC_COLUMNS[::-1]),
        ("region", ["visits", *NUMERIC_COLUMNS]),
    ):
        fingerprint = owner.fingerprint(dataset, label=label, columns=columns, families=FAMILIES)
        thief = QueryRecorder(
            DecisionTreeClassifier().fit(copy[columns], copy[label]).predict_proba
        )
        result = owner.audit(fingerprint, thief, probes=False)
        assert (result.verdict, list(thief.queries.columns)) == ("TRAINED", columns)
        assert b"needle" not in verify_and_read_bundle(result, tmp_path, dataset)
        trace = owner.trace(fingerprint, thief, probes=False, max_queries=2_000)
        assert trace.recipients == ["acme"]
        verify_and_read_bundle(trace, tmp_path, dataset)
    assert "visits" not in owner.fingerprint(dataset, label="plan", families=["tree"]).columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "churn"}, "not among"),
        ({"label": "a", "task": "classification"}, "2 to 1,000 classes"),
        ({"columns": ["a", "plan"]}, "cannot be among"),
        ({"columns": ["a", "A"]}, "twice"),
        ({"columns": ["a"], "independent": ["b"]}, "independent column"),
    ],
)
def test_invalid_label_or_column_options_are_refused(client, dataset, options, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        client.fingerprint(dataset, **options)


def test_a_model_trained_on_every_versions_copy_is_convicted_and_traced(owner, tmp_path):
    frame, copies = make_customers(2_400, 81).astype({"region": "category"}), []
    for month, share in enumerate([0.1, 0.4, 0.2], 1):
        rows = frame[: 800 * month].astype({"visits": float if month == 3 else int})
        dataset = owner.seal(rows, label="plan", name="d", withhold=share)
        copies.append(dataset.release(recipient="acme"))
    dataset.release(recipient="bolt")
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    thief = QueryRecorder(train_model(pd.concat(copies).drop_duplicates()).predict_proba)
    result = owner.audit(fingerprint, thief)
    assert (result.verdict, result.queries <= 125) == ("TRAINED", True)
    assert thief.queries.dtypes.equals(copies[-1].drop(columns="plan").dtypes)
    trace = owner.trace(fingerprint, thief, max_queries=2_400)
    assert trace.recipients == ["acme"]
    for each in (result, trace):
        verify_and_read_bundle(each, tmp_path, dataset)
    assert (
        owner.get_dataset(dataset).disclosed_records
        == thief.queries["a"].size - result.message.answered
    )
    assert 0 < owner.list_datasets()[0].disclosed_records <= 800


@pytest.fixture
def released_dataset(owner, innocent):
    """The table, its released dataset, a mask of mispredicted members, and the predictions."""
    frame = make_customers(3_000, 82).assign(id=range(3_000))
    dataset = owner.seal(frame, label="plan", key="id", name="d", withhold=0.25)
    predictions = innocent.predict(frame)
    is_mispredicted = frame["id"].isin(dataset.release()["id"]) & (predictions != frame["plan"])
    return frame, dataset, is_mispredicted & (frame["id"] % 4 > 0), predictions


def test_corrections_and_deletions_do_not_convict_an_innocent_model(
    owner, released_dataset, innocent, tmp_path
):
    frame, _, is_mispredicted, predictions = released_dataset
    is_deleted = is_mispredicted & (frame["id"] % 2 == 0)
    is_overwritten = is_mispredicted & (frame["id"] % 8 == 1)
    corrected = frame.assign(
        plan=frame["plan"].mask(is_mispredicted, predictions), e=frame["e"] + is_overwritten
    )
    second = owner.seal(corrected[~is_deleted], name="d")
    suspect = QueryRecorder(innocent.predict_proba)
    fingerprint = owner.fingerprint(second, families=FAMILIES)
    assert "deleted or changed" in fingerprint.notes[0]
    with pytest.raises(mefa.RefusedError, match="allow_power_loss=True"):
        owner.audit(fingerprint, suspect, max_queries=3_000)
    result = owner.audit(fingerprint, suspect, alpha=1e-6, max_queries=3_000, allow_power_loss=True)
    assert result.verdict == "NO_EVIDENCE"
    unchanged = frame[~(is_deleted | is_overwritten)]
    assert len(suspect.queries) == len(suspect.queries.merge(unchanged)) == len(unchanged)
    verify_and_read_bundle(result, tmp_path, second)
    conviction = owner.audit(
        fingerprint,
        train_model(
            frame[frame["id"].isin(second.release()["id"]) | is_deleted].drop(columns="id")
        ),
    )
    assert conviction.verdict == "TRAINED"
    verify_and_read_bundle(conviction, tmp_path, second)


def test_a_caching_suspect_queried_on_a_later_version_is_not_convicted(
    owner, released_dataset, innocent, tmp_path
):
    frame, first, _, predictions = released_dataset
    is_deleted = (
        frame["id"].isin(first.release()["id"])
        & (predictions == frame["plan"])
        & (frame["id"] % 4 == 0)
    )
    seen = set()

    def predict_with_cache(rows):
        is_cached = rows["a"].isin(seen).to_numpy()[:, None]
        seen.update(rows["a"])
        return np.where(is_cached, [0.4, 0.3, 0.3], innocent.predict_proba(rows))

    options = {"alpha": 1e-6, "probes": False}
    old = owner.fingerprint(first, families=FAMILIES)
    # Its answers change, so it can resume an audit only under an endpoint's stable key.
    with serve_http(lambda body, _: predict_with_cache(pd.DataFrame(body["rows"])).tolist()) as url:
        endpoint = mefa.Endpoint(url, template={"rows": "{{records}}"})
        started_audit = owner.audit(old, endpoint, max_queries=100, **options)
        later = owner.fingerprint(owner.seal(frame[~is_deleted], name="d"), families=FAMILIES)
        owner.audit(later, endpoint, max_queries=3_000, allow_power_loss=True, **options)
        result = owner.audit(old, endpoint, resume=started_audit, max_queries=3_000)
    assert result.verdict == "NO_EVIDENCE"
    assert result.message.result.looks[-1].scored < 0.9 * result.queries
    verify_and_read_bundle(result, tmp_path, first)


def test_a_later_column_gives_suspected_unless_it_is_declared_independent(
    owner, released_dataset, tmp_path
):
    frame, _, _, _ = released_dataset
    second = owner.seal(frame.assign(grade=frame["plan"].str[0]), name="d")
    copy = second.release(recipient="acme")
    thief = DecisionTreeClassifier().fit(copy[NUMERIC_COLUMNS], copy["grade"])
    for independent, basis, verdict in (
        (None, "LATE_COLUMNS", "SUSPECTED"),
        ("grade", "SEALED", "TRAINED"),
    ):
        fingerprint = owner.fingerprint(
            second,
            label="grade",
            columns=NUMERIC_COLUMNS,
            independent=independent,
            families=FAMILIES,
        )
        result = owner.audit(fingerprint, thief)
        assert (result.basis, result.verdict) == (basis, verdict)
        page = result.save_report(tmp_path / "r.html").read_text()
        assert "“<bdi>grade</bdi>” was added after" in page
        verify_and_read_bundle(result, tmp_path, second)
        assert owner.trace(fingerprint, thief, max_queries=3_000).verdict == verdict
    assert owner.fingerprint(second, columns=NUMERIC_COLUMNS, families=["tree"]).basis == "SEALED"


def test_changes_before_the_first_release_are_not_penalised(owner):
    frame = make_customers(2_000, 83).assign(id=range(2_000))
    owner.seal(frame.drop(columns="e"), label="plan", key="id", name="d", withhold=0.25)
    cleaned = frame[frame["d"] > -0.3].assign(a=lambda f: f["a"].round(1))
    dataset = owner.seal(cleaned, name="d")
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    thief = QueryRecorder(train_model(dataset.release().drop(columns="id")).predict_proba)
    assert (owner.audit(fingerprint, thief).verdict, fingerprint.notes) == ("TRAINED", [])
    assert len(thief.queries.merge(cleaned)) == len(thief.queries)


def test_a_small_subset_of_a_released_dataset_refers_to_the_full_version(owner, released_dataset):
    frame, first, _, _ = released_dataset
    part = owner.seal(frame[:600], name="sample", label="plan")
    assert any(first.id in note for note in part.notes)
    with pytest.raises(mefa.RefusedError, match="Fingerprint a version that has them"):
        owner.fingerprint(part)


def test_an_audit_without_controls_caps_later_verdicts_at_suspected(owner):
    members, controls = make_customers(1_000, 84), make_customers(500, 85)
    members_only_fingerprint = owner.fingerprint(
        owner.register(members, label="plan"), families=["tree"]
    )
    dataset = owner.register(members, label="plan", controls=controls, random_split=True)
    fingerprint, thief = owner.fingerprint(dataset, families=FAMILIES), train_model(members)
    assert owner.audit(fingerprint, thief).verdict == "TRAINED"
    owner.audit(members_only_fingerprint, thief)
    result = owner.audit(fingerprint, thief)
    assert (result.verdict, result.basis) == ("SUSPECTED", "SHOWN_MEMBERS")


def test_supplied_controls_are_checked_under_a_label_that_is_chosen_later(owner):
    members, controls = make_customers(2_500, 86), make_customers(2_500, 87)
    is_hard = (
        members[["a", "b", "c"]].idxmax(axis=1).map({"a": "basic", "b": "gold", "c": "silver"})
        != members["plan"]
    )
    is_hard &= members[["a", "b", "c"]].max(axis=1) - members[["a", "b", "c"]].median(axis=1) > 1
    dataset = owner.register(
        members[~is_hard], controls=controls, exclude=["plan"], random_split=True
    )
    with pytest.raises(mefa.RefusedError, match="cleaning"):
        owner.fingerprint(dataset, label="plan", families=["tree"])
