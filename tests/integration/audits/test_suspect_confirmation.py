"""A suspect in this process is confirmed by its answers, and never by its key."""

from functools import partial

import pandas as pd
import pytest

import mefa
from tests.support.http_suspects import serve_http
from tests.support.monitors import SwitchableSuspect

ALPHA = 1e-7
AUDIT_OPTIONS = {"alpha": ALPHA, "max_queries": 100}
CONFIRMATION_QUERY_COUNT = 16


def test_resuming_with_the_same_callable_repeats_queries(client, fingerprint, innocent):
    suspect = SwitchableSuspect(innocent)
    audit = client.audit(fingerprint, suspect, **AUDIT_OPTIONS)
    resumed = client.audit(fingerprint, suspect, resume=audit, max_queries=200)
    assert (resumed.id, resumed.queries) == (audit.id, 200)
    assert suspect.query_count == 200 + CONFIRMATION_QUERY_COUNT


def test_a_callable_whose_model_changed_cannot_resume(client, fingerprint, guilty, innocent):
    suspect = SwitchableSuspect(guilty)
    audit = client.audit(fingerprint, suspect)
    suspect.model = innocent
    with pytest.raises(mefa.RefusedError, match="not the suspect"):
        client.audit(fingerprint, suspect, resume=audit)
    assert client.get_audit(audit) == audit


def test_a_named_audit_without_answers_resumes_by_its_name(client, fingerprint, innocent):
    suspect = SwitchableSuspect(None)
    with pytest.raises(mefa.SuspectError) as caught:
        client.audit(fingerprint, suspect, name="vendor", **AUDIT_OPTIONS)
    suspect.model = innocent
    resume = partial(client.audit, fingerprint, suspect, resume=caught.value.audit_id)
    with pytest.raises(mefa.InvalidInputError, match="name='vendor'"):
        resume()
    assert resume(name="vendor").queries == 100


def test_a_restarted_watch_of_an_endpoint_continues_its_audit(client, fingerprint, innocent):
    remaining_batch_count = 0

    def respond(body, headers):
        nonlocal remaining_batch_count
        if not remaining_batch_count:
            return {"error": "unavailable"}
        remaining_batch_count -= 1
        return innocent.predict_proba(pd.DataFrame(body["rows"])).tolist()

    with serve_http(respond) as url:
        endpoint = mefa.Endpoint(url, template={"rows": "{{records}}"})
        watch = partial(client.watch, fingerprint, endpoint, every=0, **AUDIT_OPTIONS)
        failed_audit_ids = set()
        for batch_count in (0, 1, 3, 2):
            remaining_batch_count = batch_count
            with pytest.raises(mefa.SuspectError) as caught:
                next(watch())
            failed_audit_ids.add(caught.value.audit_id)
        remaining_batch_count = 100
        assert {next(watch()).id} == failed_audit_ids
