"""Audits through the SDK and a real server."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import mefa
from mefa import Basis, Verdict
from tests.support.data import CLASSES, FAMILIES, make_customers, train_model
from tests.support.recording import TINY_ALPHA, RecordingSuspect


def test_an_audit_of_a_guilty_model_stops_early_with_a_conviction(
    client, fingerprint, guilty, customer_table
):
    suspect = RecordingSuspect(guilty.predict_proba)
    result = client.audit(fingerprint, suspect)
    assert (result.verdict, result.basis) == (Verdict.TRAINED, Basis.SEALED)
    assert result.p_value <= 0.001
    assert result.inference_score > result.control_score
    assert len(suspect.queries) == result.message.answered < min(200, 1.3 * result.queries)
    assert suspect.queries.dtypes.equals(customer_table.drop(columns="plan").dtypes)
    assert client.get_audit(result.id) == result


def test_an_audit_of_an_innocent_model_uses_the_whole_query_budget(client, fingerprint, innocent):
    suspect = RecordingSuspect(innocent.predict_proba)
    result = client.audit(fingerprint, suspect, alpha=TINY_ALPHA)
    assert result.verdict is Verdict.NO_EVIDENCE
    assert 990 < len(suspect.queries) == result.queries <= 1_000
    assert result.share_lower_bound is None


def test_the_forecast_needs_fewer_queries_for_a_forest_than_for_a_linear_model(fingerprint):
    assert set(fingerprint.forecast) == set(FAMILIES)
    assert fingerprint.forecast["forest"].queries < (
        fingerprint.forecast["lr_l2"].queries or np.inf
    )


def build_top_k_formatter(k):
    return lambda p: [
        {CLASSES[n]: row[n] for n in np.argsort(-row)[: k or 1 + i % 3]} for i, row in enumerate(p)
    ]


ANSWER_FORMS = {
    "lists": (lambda p: p.tolist(), {}),
    "named columns": (lambda p: pd.DataFrame(p, columns=CLASSES).iloc[:, ::-1], {}),
    "labels": (lambda p: np.array(CLASSES)[p.argmax(axis=1)], {}),
    "encoded labels": (lambda p: p.argmax(axis=1), {"classes": CLASSES}),
    "other names": (
        lambda p: [f"L{n}" for n in p.argmax(axis=1)],
        {"classes": {f"L{n}": c for n, c in enumerate(CLASSES)}},
    ),
    "other order": (lambda p: p[:, ::-1], {"classes": CLASSES[::-1]}),
    "top-1": (build_top_k_formatter(1), {}),
    "k varying by row": (build_top_k_formatter(None), {}),
    "one decimal": (lambda p: p.round(1), {}),
    "logits": (lambda p: np.log(p + 1e-3) + 3, {"scale": "logit"}),
    "percentages": (lambda p: 100 * p, {"scale": "percent"}),
    "some refused": (lambda p: [None if n % 9 == 4 else row for n, row in enumerate(p)], {}),
}


@pytest.mark.parametrize("form", ANSWER_FORMS)
def test_every_form_of_answer_convicts(client, fingerprint, guilty, form):
    convert, options = ANSWER_FORMS[form]
    result = client.audit(fingerprint, lambda rows: convert(guilty.predict_proba(rows)), **options)
    assert result.verdict is Verdict.TRAINED


def test_the_result_is_invariant_to_temperature(client, fingerprint, guilty):
    def predict_with_temperature(rows):
        tempered = guilty.predict_proba(rows) ** 0.25
        return tempered / tempered.sum(axis=1, keepdims=True)

    plain, scaled = (client.audit(fingerprint, each) for each in (guilty, predict_with_temperature))
    assert scaled.queries == plain.queries
    assert scaled.inference_score == pytest.approx(plain.inference_score, abs=0.01)


@pytest.mark.parametrize("corrupt", [lambda row: None, lambda row: np.roll(row, 1)])
def test_a_filter_on_exact_matches_is_suspected(client, dataset, fingerprint, guilty, corrupt):
    known = set(dataset.release()[["a", "b"]].itertuples(index=False))

    def predict_with_filter(rows):
        pairs = zip(
            rows[["a", "b"]].itertuples(index=False), guilty.predict_proba(rows), strict=True
        )
        return [corrupt(answer) if key in known else answer for key, answer in pairs]

    result = client.audit(fingerprint, predict_with_filter, probes=False, alpha=TINY_ALPHA)
    assert result.verdict is Verdict.SUSPECTED
    assert result.difference_p_value <= TINY_ALPHA


INVALID_ANSWERS = {
    "2 probabilities per query": lambda p: p[:, :2],
    "holds inf": lambda p: p + np.inf,
    "look like logits": lambda p: np.log(p + 0.01),
    "look like percentages": lambda p: 100 * p,
    "add up to": lambda p: p * 0.61,
    "named the class 'platinum'": lambda p: ["platinum"] * len(p),
    "answers to": lambda p: p[1:],
    "unsupported format": lambda p: None,
}


@pytest.mark.parametrize("message", INVALID_ANSWERS)
def test_an_invalid_answer_raises_and_keeps_earlier_answers(client, fingerprint, innocent, message):
    calls = []

    def suspect(rows):
        calls.append(len(rows))
        answers = innocent.predict_proba(rows)
        return answers if len(calls) == 1 else INVALID_ANSWERS[message](answers)

    with pytest.raises(mefa.InvalidInputError, match=message) as caught:
        client.audit(fingerprint, suspect, alpha=TINY_ALPHA)
    assert client.get_audit(caught.value.audit_id).message.answered == calls[0]


def test_an_all_nan_batch_is_an_error_and_not_a_refusal(client, fingerprint, innocent):
    with pytest.raises(mefa.InvalidInputError, match="contains nan") as caught:
        client.audit(fingerprint, lambda rows: innocent.predict_proba(rows) * np.nan)
    assert client.get_audit(caught.value.audit_id).message.answered == 0


@pytest.mark.parametrize(
    ("predict_incorrectly", "message"),
    [
        (lambda model, rows: model.predict_proba(rows)[:, [1, 0, 2]], "class order differs"),
        (
            lambda model, rows: model.predict_proba(rows.assign(a=rows["a"] + 100, b=-9, c=-9)),
            "always answers",
        ),
        (lambda model, rows: [None] * len(rows), "too few"),
    ],
)
def test_a_misconfigured_suspect_raises_and_gets_no_verdict(
    client, fingerprint, guilty, predict_incorrectly, message
):
    with pytest.raises(mefa.RefusedError, match=message) as caught:
        client.audit(fingerprint, lambda rows: predict_incorrectly(guilty, rows))
    assert client.get_audit(caught.value.audit_id).verdict is None


def test_a_suspects_error_reaches_the_caller_and_the_audit_resumes(client, fingerprint, innocent):
    options = {"alpha": TINY_ALPHA, "batch_size": 30}
    first = RecordingSuspect(innocent.predict_proba, call_limit=5)
    with pytest.raises(mefa.SuspectError, match=r"call_limit of \d+ reached") as caught:
        client.audit(fingerprint, first, max_queries=250, **options)
    assert isinstance(caught.value.__cause__, ValueError)
    assert client.get_audit(caught.value.audit_id).verdict is Verdict.UNDECIDED
    second = RecordingSuspect(innocent.predict_proba)
    with pytest.raises(mefa.InvalidInputError, match="cannot change"):
        client.audit(fingerprint, second, resume=caught.value.audit_id, alpha=0.01)
    assert client.audit(fingerprint, second, resume=caught.value.audit_id).queries <= 250
    resumed = client.audit(fingerprint, second, resume=caught.value.audit_id, max_queries=500)
    # Each of the two resumptions repeats 16 queries, to confirm the suspect.
    assert len(first.queries) + len(second.queries) == resumed.message.answered + 2 * 16
    assert (
        resumed.message.result
        == client.audit(fingerprint, innocent, max_queries=500, **options).message.result
    )


@pytest.mark.parametrize(
    "options",
    [{"alpha": 5}, {"alpha": 0}, {"alpha": float("nan")}, {"max_queries": 5}, {"max_queries": -1},
     {"scale": "odds"}, {"batch_size": 0}, {"max_querys": 100}],
)  # fmt: skip
def test_invalid_settings_are_refused(client, fingerprint, guilty, options):
    with pytest.raises(mefa.InvalidInputError):
        client.audit(fingerprint, guilty, **options)


def test_later_fingerprints_reorder_the_same_records_and_disclosure_is_counted(client, innocent):
    dataset, query_orders = client.seal(make_customers(1_000, 7), label="plan", withhold=40), []
    for families in (["tree", "lr_l2"], ["forest"]):
        suspect = RecordingSuspect(innocent.predict_proba)
        result = client.audit(
            client.fingerprint(dataset, families=families), suspect, alpha=TINY_ALPHA
        )
        client.delete(result)
        query_orders.append(suspect.queries["a"].tolist())
    assert query_orders[0] != query_orders[1]
    assert sorted(query_orders[0]) == sorted(query_orders[1])
    after = client.get_dataset(dataset)
    assert (after.disclosed_records, after.message.audits) == (len(query_orders[0]), 2)


def test_data_that_leaked_before_sealing_gives_a_note(client, fingerprint, customer_table):
    result = client.audit(fingerprint, train_model(customer_table), alpha=TINY_ALPHA)
    assert result.verdict is Verdict.NO_EVIDENCE
    assert "leaked before sealing" in result.notes[0]


def test_with_no_controls_only_a_memoriser_is_suspected(owner, customer_table, innocent):
    fingerprint = owner.fingerprint(owner.register(customer_table, label="plan"), families=FAMILIES)
    result = owner.audit(fingerprint, train_model(customer_table, DecisionTreeClassifier()))
    assert (result.verdict, result.basis, result.p_value) == (
        Verdict.SUSPECTED,
        Basis.NO_CONTROLS,
        None,
    )
    near_optimal_model = train_model(make_customers(50_000, 8), LogisticRegression(max_iter=300))
    for model in (innocent, near_optimal_model):
        assert owner.audit(fingerprint, model).verdict is Verdict.NO_EVIDENCE


def test_a_bias_towards_a_rare_class_is_not_reported_as_memorisation(client):
    frame = make_customers(4_000, 9)
    frame["plan"] = (frame["plan"] == "gold") & (frame["visits"] % 3 == 0)
    fingerprint = client.fingerprint(client.register(frame, label="plan"), families=FAMILIES)
    result = client.audit(
        fingerprint, lambda rows: np.where(rows["b"] > -1.5, 0.9, 0.1), probes=False
    )
    assert result.verdict is Verdict.NO_EVIDENCE


def test_arrays_reach_the_suspect_as_arrays(client, array_dataset, array_fingerprint):
    x, y = array_dataset.release()
    assert (x.shape, x.dtype) == ((1_800, 5), np.float64)
    model = RandomForestClassifier(30).fit(x, y)
    assert (
        client.audit(array_fingerprint, lambda rows: model.predict_proba(rows[:, :])).verdict
        is Verdict.TRAINED
    )


def test_the_share_of_records_used_has_a_lower_bound(client, dataset, fingerprint, guilty):
    whole = client.audit(fingerprint, guilty, stop_early=False)
    assert whole.queries > 990
    assert whole.share_lower_bound > 0.3
    part = client.audit(fingerprint, train_model(dataset.release().iloc[::2]), stop_early=False)
    assert 0 < part.share_lower_bound < 0.56
    assert "only if it took its records at random" in part.explanation


def test_the_share_that_a_full_tree_used_is_estimated(client, dataset, fingerprint):
    tree = train_model(dataset.release(), DecisionTreeClassifier())
    result = client.audit(fingerprint, tree, stop_early=False, probes=False)
    assert result.share_estimate == pytest.approx(1, abs=0.1)


def test_audit_many_splits_alpha_and_continues_after_a_failure(client, fingerprint, guilty):
    convicted, failed = client.audit_many(fingerprint, [guilty, lambda rows: 1 / 0], alpha=0.002)
    assert (convicted.verdict, convicted.alpha) == (Verdict.TRAINED, 0.001)
    assert isinstance(failed, mefa.SuspectError)


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}])
def test_an_offline_audit_gives_the_same_result(client, fingerprint, guilty, tmp_path, csv_options):
    audit = client.write_queries(fingerprint, tmp_path / "queries.csv", max_queries=200)
    queries = pd.read_csv(tmp_path / "queries.csv", index_col="query_id")
    answers = pd.DataFrame(guilty.predict_proba(queries), queries.index, CLASSES).sample(
        frac=1, random_state=0
    )
    answers.iloc[:50].to_csv(tmp_path / "some.csv", **csv_options)
    answers.to_csv(tmp_path / "all.csv", **csv_options)
    assert client.read_answers(audit, tmp_path / "some.csv").verdict is Verdict.UNDECIDED
    result = client.read_answers(audit, tmp_path / "all.csv")
    assert result.message.result == client.audit(fingerprint, guilty).message.result


def test_the_share_bound_counts_refused_members(client, dataset, fingerprint):
    training_rows = dataset.release().iloc[::5]
    model = train_model(training_rows)
    seen = set(training_rows.drop(columns="plan").itertuples(index=False))
    rng = np.random.default_rng(0)

    def predict_or_abstain(rows):
        known = [row in seen or rng.random() < 0.3 for row in rows.itertuples(index=False)]
        return [p if k else None for p, k in zip(model.predict_proba(rows), known, strict=True)]

    result = client.audit(fingerprint, predict_or_abstain, stop_early=False, probes=False)
    assert result.verdict is Verdict.TRAINED
    assert result.share_lower_bound < 0.25
    assert result.share_estimate is None


def test_an_answers_file_without_usable_answers_is_refused(client, fingerprint, tmp_path):
    audit = client.write_queries(fingerprint, tmp_path / "queries.csv", max_queries=50)
    with pytest.raises(mefa.InvalidInputError, match="only the queries"):
        client.read_answers(audit, tmp_path / "queries.csv")
    pd.DataFrame({"query_id": [0], "p": [[0.5, 0.3, 0.2]]}).to_parquet(tmp_path / "lists.parquet")
    with pytest.raises(mefa.InvalidInputError, match="lists"):
        client.read_answers(audit, tmp_path / "lists.parquet")


@pytest.mark.parametrize("separator", ",;")
def test_an_answers_file_may_have_a_title_and_short_rows(client, fingerprint, tmp_path, separator):
    audit = client.write_queries(fingerprint, tmp_path / "queries.csv", max_queries=50)
    lines = ["Answers", "Query_ID,basic,gold,silver", "0, 0.2,0.3,0.5", "1,no answer", *"23456"]
    (tmp_path / "answers.csv").write_text("\r\n".join(lines).replace(",", separator))
    assert client.read_answers(audit, tmp_path / "answers.csv").message.answered == 2


def test_a_result_serializes_to_json(client, fingerprint, guilty):
    document = json.loads(client.audit(fingerprint, guilty).to_json())
    assert document["result"]["verdict"] == "VERDICT_TRAINED"
