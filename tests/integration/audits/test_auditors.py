"""An auditor's token reveals no record's role, and gives access only to its own audits."""

import grpc
import pytest

import mefa
from mefa import Verdict
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import Predictions
from tests.support import raw
from tests.support.data import PAPER_OPTIONS
from tests.support.recording import TINY_ALPHA


@pytest.fixture
def auditor(server):
    with server.create_client(token=server.create_tenant_token("default", "auditor")) as connected:
        yield connected


def test_an_auditor_gets_the_verdict_without_statistics(client, auditor, fingerprint, guilty):
    result = auditor.audit(fingerprint.id, guilty)
    assert result.verdict is Verdict.TRAINED
    for visible in (result, auditor.get_audit(result), *auditor.list_audits()):
        fields = {field.name for field, _ in visible.message.result.ListFields()}
        assert fields == {"verdict", "basis", "queries", "explanation"}
        assert not any(each.isdigit() for each in visible.explanation)
    assert client.get_audit(result).p_value <= 0.001


def test_answering_one_query_does_not_reveal_its_role(auditor, fingerprint):
    distinct_results = set()
    for answered_id in range(20):
        audit = raw.open_audit(auditor, fingerprint, alpha=TINY_ALPHA, skip_probes=True)
        other_ids = [query for query in range(20) if query != answered_id]
        refusals = Predictions(query_ids=other_ids, no_answer={})
        *_, visible = raw.send_predictions(
            auditor, audit, raw.build_predictions([answered_id], [1, 0, 0]), refusals
        )
        distinct_results.add(visible.result.SerializeToString())
    assert len(distinct_results) == 1


def test_an_auditor_cannot_access_audits_of_other_tokens(server, client, auditor, fingerprint):
    with server.create_client(
        token=server.create_tenant_token("default", "auditor")
    ) as other_auditor:
        audits = [raw.open_audit(each, fingerprint) for each in (client, other_auditor)]
    assert not auditor.list_audits()
    for audit in audits:
        with pytest.raises(mefa.NotFoundError):
            auditor.audit(fingerprint.id, lambda rows: ["gold"] * len(rows), resume=audit.id)
        for method, request in (
            ("RaiseBudget", pb.RaiseBudgetRequest(id=audit.id, max_queries=2_000)),
            ("ListQueries", pb.ListQueriesRequest(audit_id=audit.id)),
            ("ConfirmSuspect", pb.ConfirmSuspectRequest(audit_id=audit.id)),
        ):
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                raw.call_rpc(auditor, method, request)
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            raw.send_predictions(auditor, audit, raw.build_predictions([0], [1, 0, 0]))
        after = client.get_audit(audit.id).message
        assert (after.answered, after.max_queries) == (0, audit.max_queries)


def test_an_auditor_cannot_trace_or_use_a_method_without_controls(
    client, auditor, dataset, fingerprint, innocent
):
    with pytest.raises(mefa.AccessError, match="A trace needs an owner's token"):
        auditor.trace(fingerprint.id, innocent)
    with pytest.raises(mefa.AccessError, match="needs an owner's token"):
        auditor.audit(client.fingerprint(dataset, **PAPER_OPTIONS).id, innocent)


def test_deleting_an_audit_does_not_restore_an_auditors_alpha_budget(
    client, auditor, fingerprint, guilty
):
    for _ in range(2):
        client.delete(auditor.audit(fingerprint.id, guilty, alpha=0.02))
    with pytest.raises(mefa.MefaError, match=r"may add up to 0\.05, and this token has used 0\.04"):
        auditor.audit(fingerprint.id, guilty, alpha=0.02)
    assert auditor.audit(fingerprint.id, guilty, alpha=0.01).verdict is Verdict.TRAINED


def test_lists_and_page_tokens_contain_only_the_auditors_own_audits(client, auditor, fingerprint):
    own_ids = []
    for _ in range(3):
        raw.open_audit(client, fingerprint)
        own_ids.append(raw.open_audit(auditor, fingerprint, alpha=TINY_ALPHA).id)
    list_audits = auditor._connection.audits.ListAudits
    pages = list(auditor._connection.iter_pages(list_audits, pb.ListAuditsRequest(page_size=1)))
    assert [[audit.id for audit in page.audits] for page in pages] == [[each] for each in own_ids]
    assert [page.next_page_token.partition("-")[2] for page in pages] == [*own_ids[:2], ""]


def test_the_name_of_a_hidden_audit_does_not_shadow_an_id_prefix(client, auditor, fingerprint):
    own = raw.open_audit(auditor, fingerprint, alpha=TINY_ALPHA)
    raw.open_audit(client, fingerprint, suspect=own.id[:14])
    assert auditor.get_audit(own.id[:14]).id == own.id


def test_an_auditor_gets_a_fingerprint_without_statistics(auditor, fingerprint):
    for visible in (auditor.get_fingerprint(fingerprint.id), *auditor.list_fingerprints()):
        assert not any([visible.forecast, visible.notes, visible.files, visible.message.masks])
    assert auditor.get_fingerprint(fingerprint.id).classes == fingerprint.classes


def test_failed_probes_give_an_auditor_a_fixed_message(client, auditor, fingerprint):
    with pytest.raises(mefa.RefusedError) as caught:
        auditor.audit(fingerprint.id, lambda rows: ["gold"] * len(rows))
    audit_id = caught.value.audit_id
    assert str(caught.value) == auditor.get_audit(audit_id).message.failure.message
    assert not any(each.isdigit() for each in str(caught.value))
    assert "probes right" in client.get_audit(audit_id).message.failure.message
