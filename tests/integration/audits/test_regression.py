"""Audits of regressors."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor

import mefa
from mefa import Verdict
from mefa_server.data.encoding import ColumnEncoding, Encoding
from mefa_server.evidence.verification import verify_bundle
from tests.support.data import FAMILIES, is_among, make_spending, train_model
from tests.support.recording import TINY_ALPHA, assert_only_treated_differently
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow


def train_forest(frame):
    return train_model(frame, RandomForestRegressor(20, random_state=0), "spend")


@pytest.fixture(scope="module")
def regression_owner(server):
    with server.create_tenant_client() as connected:
        yield connected


@pytest.fixture(scope="module")
def dataset(regression_owner):
    return regression_owner.seal(make_spending(2_500, 80), label="spend", withhold=0.2)


@pytest.fixture(scope="module")
def fingerprint(regression_owner, dataset):
    return regression_owner.fingerprint(dataset)


@pytest.fixture(scope="module")
def guilty(dataset):
    return train_forest(dataset.release())


@pytest.fixture(scope="module")
def innocent():
    return train_forest(make_spending(2_500, 81))


def test_a_label_with_one_decimal_is_a_regression_target(dataset, fingerprint):
    assert (dataset.task, dataset.classes, fingerprint.task) == ("regression", [], "regression")
    assert "spend: a quantity" in dataset._repr_html_()
    assert fingerprint.forecast["forest"].queries <= 200
    assert fingerprint.forecast["forest"].label_queries is None


def test_the_guilty_regressor_is_convicted_with_evidence(
    regression_owner, dataset, fingerprint, guilty, tmp_path
):
    result = regression_owner.audit(fingerprint, guilty)
    assert result.verdict is Verdict.TRAINED
    bundle = result.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result
    assert "a quantity" in result.save_report(tmp_path / "r.html").read_text()


def test_an_innocent_regressor_is_not_convicted(regression_owner, fingerprint, innocent):
    result = regression_owner.audit(fingerprint, innocent.predict, alpha=TINY_ALPHA)
    assert (result.verdict, result.notes) == (Verdict.NO_EVIDENCE, [])


ANSWER_FORMS = {
    "logarithm": np.log,
    "rounded": lambda values: values.round(-1).astype(int),
    "one column": lambda values: pd.DataFrame({"spend": values}),
    "rows": lambda values: [{"prediction": value} for value in values],
    "text": lambda values: [str(value) for value in values],
    "bfloat16": lambda values: torch.tensor(values)[:, None].bfloat16(),
    "a regression head": lambda values: [[{"label": "LABEL_0", "score": v}] for v in values],
    "with gaps": lambda values: np.where(np.arange(len(values)) % 9, values, np.nan),
}


@pytest.mark.parametrize("form", ANSWER_FORMS)
def test_every_form_of_answer_convicts(regression_owner, fingerprint, guilty, form):
    result = regression_owner.audit(
        fingerprint, lambda rows: ANSWER_FORMS[form](guilty.predict(rows))
    )
    assert result.verdict is Verdict.TRAINED


def test_the_result_is_invariant_to_units(regression_owner, fingerprint, guilty):
    plain = regression_owner.audit(fingerprint, guilty, stop_early=False, max_queries=100)
    other = regression_owner.audit(
        fingerprint, lambda rows: guilty.predict(rows) / 1024, stop_early=False, max_queries=100
    )
    assert other.inference_score == pytest.approx(plain.inference_score, abs=0.01)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda values: -values, "scale='monotone'"),
        (lambda values: values * 0 + 7, "answers 7 to every probe"),
        (lambda values: np.random.default_rng(0).random(len(values)), "probes in order"),
    ],
)
def test_a_misconfigured_regressor_is_an_error(
    regression_owner, fingerprint, innocent, convert, cause
):
    with pytest.raises(mefa.RefusedError, match=cause):
        regression_owner.audit(
            fingerprint, lambda rows: convert(innocent.predict(rows)), alpha=TINY_ALPHA
        )


def test_a_decreasing_score_convicts_with_the_monotone_scale(regression_owner, fingerprint, guilty):
    result = regression_owner.audit(
        fingerprint, lambda rows: 1 / guilty.predict(rows), scale="monotone"
    )
    assert result.verdict is Verdict.TRAINED


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([0.2, 0.8], "2 numbers per query"),
        ("gold", "'gold'"),
        (np.inf, "is inf"),
        pytest.param(10**400, "one number", id="huge"),
    ],
)
def test_answers_other_than_one_finite_number_are_refused(
    regression_owner, fingerprint, answer, cause
):
    with pytest.raises(mefa.InvalidInputError, match=cause):
        regression_owner.audit(fingerprint, lambda rows: [answer] * len(rows))


def test_a_default_answer_for_the_released_rows_is_not_convicted(
    regression_owner, dataset, fingerprint, innocent
):
    opted_out = dataset.release()
    for default in opted_out["spend"].quantile([0.5, 0.99]):
        result = regression_owner.audit(
            fingerprint,
            lambda rows: np.where(is_among(rows, opted_out), default, innocent.predict(rows)),  # noqa: B023
            alpha=TINY_ALPHA,
            probes=False,
        )
        assert result.verdict is not Verdict.TRAINED


def test_a_default_answer_for_one_copy_traces_no_recipient(
    regression_owner, dataset, fingerprint, innocent
):
    opted_out = dataset.release(recipient="acme")
    for default in opted_out["spend"].quantile([0.01, 0.5, 0.99]):
        trace = regression_owner.trace(
            fingerprint,
            lambda rows: np.where(is_among(rows, opted_out), default, innocent.predict(rows)),  # noqa: B023
            max_queries=2_500,
            probes=False,
        )
        assert trace.recipients == []


def test_deleting_the_released_rows_before_training_is_not_convicted(
    regression_owner, dataset, fingerprint
):
    source = pd.concat([make_spending(2_500, 80), make_spending(1_000, 82)])
    model = train_forest(source[~is_among(source, dataset.release())])
    assert_only_treated_differently(regression_owner.audit(fingerprint, model, alpha=TINY_ALPHA))


def test_only_the_same_regressor_resumes_an_audit(regression_owner, fingerprint, guilty, innocent):
    first = regression_owner.audit(fingerprint, innocent, max_queries=50, alpha=TINY_ALPHA)
    with pytest.raises(mefa.RefusedError, match="not the suspect"):
        regression_owner.audit(fingerprint, guilty, resume=first, max_queries=100)
    again = regression_owner.audit(
        fingerprint, lambda x: innocent.predict(x), resume=first, max_queries=100
    )
    assert again.queries == 100


def test_an_offline_audit_convicts(regression_owner, fingerprint, guilty, tmp_path):
    audit = regression_owner.write_queries(fingerprint, tmp_path / "q.csv")
    queries = pd.read_csv(tmp_path / "q.csv")
    queries.assign(predicted=guilty.predict(queries)).to_csv(tmp_path / "a.csv", index=False)
    assert regression_owner.read_answers(audit, tmp_path / "a.csv").verdict is Verdict.TRAINED


def test_a_leak_is_traced(regression_owner, dataset, fingerprint):
    copies = [dataset.release(recipient=name) for name in ("acme", "bolt", "core")]
    trace = regression_owner.trace(
        fingerprint, train_forest(copies[1]), max_queries=2_500, alpha=1e-4
    )
    assert trace.recipients == ["bolt"]


def test_each_reference_model_answers_in_the_labels_units(fingerprint):
    rows = make_spending(300, 83)
    columns = json.loads(fingerprint.download("encoding.json"))["columns"]
    x = Encoding([ColumnEncoding(**each) for each in columns]).encode(pa.Table.from_pandas(rows))
    for family in fingerprint.forecast:
        session = onnxruntime.InferenceSession(fingerprint.download(f"reference_{family}.onnx"))
        [predicted] = session.run(["prediction"], {"x": x})
        assert np.median(np.abs(predicted[:, 0] / rows["spend"] - 1)) < 0.45, family


def test_whole_numbers_are_classes_until_the_task_is_given(server, owner):
    frame = make_spending(1_500, 84)
    dataset = owner.seal(frame.assign(spend=(frame["spend"] / 100).round()), label="spend")
    model = train_forest(dataset.release())
    as_classes = owner.fingerprint(dataset, families=["tree"])
    with pytest.raises(mefa.InvalidInputError, match=r"'\d+\.\d+'.*task=\"regression\""):
        owner.audit(as_classes, model.predict)
    fingerprint = owner.fingerprint(dataset, task="regression", families=FAMILIES)
    assert owner.audit(fingerprint, model.predict).verdict is Verdict.TRAINED


def test_fractions_are_classes_if_the_task_is_classification(owner):
    frame = make_spending(400, 85)
    dataset = owner.seal(frame.assign(spend=np.where(frame["a"] > 0, 0.5, 1.5)), label="spend")
    assert owner.fingerprint(dataset, task="classification", families=["tree"]).classes == [
        0.5,
        1.5,
    ]


def test_options_that_do_not_match_the_task_are_refused(server, regression_owner, dataset):
    for call, cause in (
        (lambda: regression_owner.fingerprint(dataset, method="paper"), "for classifiers"),
        (lambda: regression_owner.fingerprint(dataset, model=len), "for classifiers"),
        (
            lambda: regression_owner.fingerprint(dataset, label="region", task="regression"),
            "of numbers",
        ),
        (lambda: regression_owner.fingerprint(dataset, task="classification"), "distinct value"),
        (
            lambda: regression_owner.fingerprint(dataset, task="ranking"),
            "classification, regression",
        ),
    ):
        with pytest.raises(mefa.InvalidInputError, match=cause):
            call()
    assert "--task" in run_cli("fingerprint", "--help").stdout


def test_supplied_controls_are_checked_for_cleaning_and_drift(owner):
    members, controls = make_spending(1_500, 86), make_spending(500, 87)
    with pytest.raises(mefa.RefusedError, match="drift"):
        owner.register(
            members, controls=controls.assign(spend=controls["spend"] * 2), label="spend"
        )
    error = (members["spend"] - 250 * np.exp(0.6 * members["a"])).abs()
    with pytest.raises(mefa.RefusedError, match="cleaning"):
        owner.register(members[error < error.quantile(0.8)], controls=controls, label="spend")


def test_with_no_controls_a_memoriser_is_only_suspected(owner, innocent):
    frame = make_spending(1_500, 88)
    frame.loc[:50, "spend"] = np.nan
    fingerprint = owner.fingerprint(owner.register(frame, label="spend"), families=FAMILIES)
    memoriser = train_model(frame.dropna(), RandomForestRegressor(3, bootstrap=False), "spend")
    assert owner.audit(fingerprint, memoriser).verdict is Verdict.SUSPECTED
    assert owner.audit(fingerprint, innocent).verdict is Verdict.NO_EVIDENCE
