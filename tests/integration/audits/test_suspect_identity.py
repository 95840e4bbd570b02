"""An audit's result comes only from the suspect that the audit names."""

import copy
from functools import partial

import pandas as pd
import pytest

import mefa
from mefa import Endpoint, Verdict
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import NoAnswer, Predictions
from tests.support.data import CLASSES, make_customers
from tests.support.http_suspects import serve_http
from tests.support.released.suspects import guesser
from tests.support.suspect_keys import BatchSizeRecorder

SMALL_AUDIT = {"alpha": 1e-7, "max_queries": 100}
NOT_THE_SUSPECT = "not the suspect whose answers.*Start a new audit"


def broken(rows):
    raise ZeroDivisionError


@pytest.fixture
def endpoint(innocent):
    """A factory of endpoints for one innocent model, which records each request's size."""
    model = BatchSizeRecorder(innocent.predict_proba)
    with serve_http(lambda body, headers: model(pd.DataFrame(body["rows"])).tolist()) as url:

        def make(path_and_query, **options):
            return Endpoint(url + path_and_query, template={"rows": "{{records}}"}, **options)

        make.url, make.sizes = url, model.sizes
        yield make


def test_a_watch_does_not_reuse_the_result_of_a_model_with_the_same_name(
    client, fingerprint, guilty, innocent
):
    options = {"every": 0, "rounds": 1, "alpha": 1e-6, "name": "namesakes", "max_queries": 320}
    results = [next(client.watch(fingerprint, m, **options)) for m in (guilty, innocent, guilty)]
    assert [each.verdict for each in results] == ["TRAINED", "NO_EVIDENCE", "TRAINED"]
    assert [each.alpha for each in results] == pytest.approx([1e-6 / 50] * 3, abs=0)


def test_watched_urls_are_distinguished_by_their_query_string(client, fingerprint, endpoint):
    results = [
        next(client.watch(fingerprint, endpoint(f"/?key=secret&model={m}"), every=0, **SMALL_AUDIT))
        for m in "ab"
    ]
    assert [r.message.suspect for r in results] == [f"{endpoint.url}/?model={m}" for m in "ab"]
    assert sum(endpoint.sizes) == 2 * (64 + 100)  # Two checks precede each audit.
    assert results[0].message.monitor_id == results[1].message.monitor_id
    assert "secret" not in str([each.message for each in results])


@pytest.mark.parametrize("other", ["/b?model=a", "/a?model=b", "/a"])
def test_another_url_is_refused_without_a_query(client, fingerprint, endpoint, other):
    first = client.audit(fingerprint, endpoint("/a?model=a"), **SMALL_AUDIT)
    with pytest.raises(mefa.InvalidInputError, match="Start a new audit"):
        client.audit(fingerprint, endpoint(other), resume=first, max_queries=200)
    assert sum(endpoint.sizes) == 100
    assert client.get_audit(first) == first


def test_a_new_api_key_is_confirmed_once(client, fingerprint, endpoint):
    first = client.audit(fingerprint, endpoint("/a?key=1", headers={"Key": "1"}), **SMALL_AUDIT)
    for budget in (125, 160):
        rotated = endpoint("/a/?key=2", headers={"Key": "2"})
        client.audit(fingerprint, rotated, resume=first, max_queries=budget)
        assert sum(endpoint.sizes) == budget + 16


def test_labels_that_agree_at_first_do_not_confirm_a_suspect(client, fingerprint, innocent):
    first = client.audit(fingerprint, innocent.predict, **SMALL_AUDIT)

    def predict_with_one_change(rows):
        labels = innocent.predict(rows)
        labels[40:41] = [CLASSES[CLASSES.index(each) - 1] for each in labels[40:41]]
        return labels

    with pytest.raises(mefa.RefusedError, match=NOT_THE_SUSPECT):
        client.audit(fingerprint, predict_with_one_change, resume=first, max_queries=200)
    resumed = client.audit(
        fingerprint, lambda x: innocent.predict(x), resume=first, max_queries=200
    )
    assert resumed.queries == 200


@pytest.mark.parametrize("budget", [None, 2_000])
def test_another_model_cannot_resume_or_change_an_audit(
    client, fingerprint, guilty, innocent, budget
):
    first = client.audit(fingerprint, guilty)
    with pytest.raises(mefa.RefusedError, match=NOT_THE_SUSPECT):
        client.audit(fingerprint, innocent, resume=first, max_queries=budget)
    assert client.get_audit(first) == first
    assert client.audit(fingerprint, copy.deepcopy(guilty), resume=first).verdict is Verdict.TRAINED


def test_confirmation_tolerates_rounding_but_not_a_refusal(client, fingerprint, innocent):
    first = client.audit(fingerprint, innocent, **SMALL_AUDIT)
    rounded = BatchSizeRecorder(lambda rows: innocent.predict_proba(rows).round(3))
    client.audit(fingerprint, rounded, resume=first)
    assert rounded.sizes == [16]
    with pytest.raises(mefa.RefusedError, match=NOT_THE_SUSPECT):
        client.audit(fingerprint, lambda r: [None, *innocent.predict_proba(r)[1:]], resume=first)


def test_confirmation_prefers_answered_queries_to_refused_ones(client, fingerprint):
    def predict_or_refuse(rows):
        return [p if a > 0 else None for a, p in zip(rows["a"], guesser(rows), strict=True)]

    first, requeried = client.audit(fingerprint, predict_or_refuse, probes=False, **SMALL_AUDIT), []
    client.audit(
        fingerprint,
        lambda rows: requeried.extend(rows["a"]) or predict_or_refuse(rows),
        resume=first,
    )
    assert len(requeried) == 16
    assert min(requeried) > 0


def test_resuming_an_unanswered_audit_with_another_suspect_needs_its_name(
    client, fingerprint, innocent
):
    with pytest.raises(mefa.SuspectError) as caught:
        client.audit(fingerprint, broken, **SMALL_AUDIT)
    resume = partial(client.audit, fingerprint, innocent, resume=caught.value.audit_id)
    with pytest.raises(mefa.InvalidInputError, match="name='broken'"):
        resume()
    assert resume(name="broken").verdict is Verdict.NO_EVIDENCE


def test_audits_and_traces_do_not_resume_each_other(owner):
    dataset = owner.seal(make_customers(600, 7), label="plan")
    dataset.release(recipient="Acme")
    fingerprint = owner.fingerprint(dataset, families=["tree"])
    for open_with, other in ((owner.audit, owner.trace), (owner.trace, owner.audit)):
        first = open_with(fingerprint, guesser, probes=False, alpha=1e-7)
        with pytest.raises(mefa.InvalidInputError, match=f"Resume it with `{open_with.__name__}`"):
            other(fingerprint, guesser, resume=first)


def test_resuming_a_live_audit_offline_needs_its_name(client, fingerprint, innocent, tmp_path):
    write = partial(client.write_queries, fingerprint, tmp_path / "queries.csv")
    live = client.audit(fingerprint, innocent, **SMALL_AUDIT)
    with pytest.raises(mefa.InvalidInputError, match="name='Pipeline'"):
        write(resume=live, max_queries=200)
    assert client.get_audit(live) == live
    assert write(resume=live, max_queries=200, name="Pipeline").message.unanswered == 100
    assert (
        write(resume=write(name="by hand", **SMALL_AUDIT), max_queries=200).message.unanswered
        == 200
    )


def test_confirmation_refuses_a_long_key_and_incomplete_answers(client, fingerprint, innocent):
    audit, connection = client.audit(fingerprint, innocent, **SMALL_AUDIT), client._connection

    def confirm(**fields):
        request = pb.ConfirmSuspectRequest(audit_id=audit.id, **fields)
        return connection.call(connection.audits.ConfirmSuspect, request)

    ids = confirm().queries.ids
    assert len(ids) == 16
    with pytest.raises(mefa.InvalidInputError, match="at most 128"):
        confirm(suspect_key="k" * 129)
    for query_ids in ([], ids[:1], [10**9]):
        with pytest.raises(mefa.InvalidInputError, match="Answer each"):
            confirm(predictions=[Predictions(query_ids=query_ids, no_answer=NoAnswer())])
    assert client.get_audit(audit) == audit
