"""The `Authenticate` stream and related RPCs, called without the SDK."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from mefa.v1 import authentication_pb2 as pb
from mefa.v1.predictions_pb2 import Labels, NoAnswer, Predictions, TopK
from tests.support.raw import (
    build_predictions,
    call_rpc,
    download_queries,
    open_audit,
    send_predictions,
)


@pytest.fixture(scope="module", params=["guilty", "innocent"])
def answers(request, client, fingerprint):
    queries = download_queries(client, open_audit(client, fingerprint, max_queries=400))
    assert "plan" not in queries
    return request.getfixturevalue(request.param).predict_proba(queries)


def test_any_batching_order_or_repetition_gives_one_result(client, fingerprint, answers):
    rng, results = np.random.default_rng(0), []
    for parts in (1, 2, 7, 60):
        audit = open_audit(client, fingerprint, max_queries=400)
        ids = rng.permutation(np.r_[: len(answers), rng.integers(len(answers), size=parts - 1)])
        batches = [build_predictions(part, answers[part]) for part in np.array_split(ids, parts)]
        send_predictions(client, audit, *batches[: parts // 2])
        results.append(send_predictions(client, audit, *batches[parts // 2 :])[-1].result)
    assert results[0].verdict != pb.VERDICT_UNDECIDED
    assert all(result == results[0] for result in results)


def test_concurrent_streams_of_one_audit_give_the_single_stream_result(
    client, fingerprint, answers
):
    alone, shared = (open_audit(client, fingerprint, max_queries=400) for _ in range(2))
    expected = send_predictions(client, alone, build_predictions(range(len(answers)), answers))[
        -1
    ].result
    batches = [
        build_predictions(part, answers[part])
        for part in np.array_split(np.arange(len(answers)), 40)
    ]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: send_predictions(client, shared, *batches[n::4]), range(4)))
    assert client.get_audit(shared.id).message.result == expected


def test_scores_change_only_at_looks(client, fingerprint, answers):
    audit = open_audit(client, fingerprint, max_queries=400, keep_going=True)
    states = send_predictions(
        client, audit, *(build_predictions([n], answers[n]) for n in range(70))
    )
    changed = [n + 1 for n in range(1, 70) if states[n].result != states[n - 1].result]
    assert changed == [look.queries for look in states[-1].result.looks]
    assert 2 <= len(changed) <= 4


UNIFORM = [1 / 3] * 3


@pytest.mark.parametrize(
    ("batch", "status"),
    [
        (build_predictions([5, 0], [UNIFORM, [1, 0, 0]]), "ALREADY_EXISTS"),
        (build_predictions([5, 5], [UNIFORM, [1, 0, 0]]), "ALREADY_EXISTS"),
        (Predictions(query_ids=[0], no_answer=NoAnswer()), "ALREADY_EXISTS"),
        (build_predictions([5, 1_000], [UNIFORM, UNIFORM]), "INVALID_ARGUMENT"),
        (Predictions(query_ids=[5]), "INVALID_ARGUMENT"),
        (Predictions(query_ids=[5, 6], labels=Labels(classes=["gold"])), "INVALID_ARGUMENT"),
        (
            Predictions(
                query_ids=[5], top_k=TopK(counts=[2], classes=["gold"] * 2, probabilities=[0.5] * 2)
            ),
            "INVALID_ARGUMENT",
        ),
    ],
)
def test_an_invalid_message_is_refused_atomically(client, fingerprint, batch, status):
    audit = open_audit(client, fingerprint)
    with pytest.raises(grpc.RpcError) as caught:
        send_predictions(client, audit, build_predictions([0], UNIFORM), batch)
    assert caught.value.code().name == status
    assert download_queries(client, audit).index[:6].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_request_id_makes_create_idempotent(client, fingerprint):
    first, second = (open_audit(client, fingerprint, request_id="once") for _ in range(2))
    assert first == second
    with pytest.raises(grpc.RpcError) as caught:
        open_audit(client, fingerprint, request_id="once", alpha=0.01)
    assert caught.value.code() is grpc.StatusCode.ALREADY_EXISTS


def test_lists_come_in_pages_oldest_first(client, fingerprint):
    audit_ids = [open_audit(client, fingerprint).id for _ in range(5)]
    request = pb.ListAuditsRequest(page_size=2, dataset_id=fingerprint.dataset_id)
    assert len(call_rpc(client, "ListAudits", request).audits) == 2
    pages = client._connection.iter_pages(client._connection.audits.ListAudits, request)
    assert [audit.id for page in pages for audit in page.audits][-5:] == audit_ids


def test_health_is_open_and_reflection_needs_a_token(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            database.get_services()
        reflection_rpc = database._stub.ServerReflectionInfo
        metadata = [("authorization", f"Bearer {server.token}")]
        database._stub.ServerReflectionInfo = lambda requests: reflection_rpc(
            requests, metadata=metadata
        )
        assert "mefa.v1.AuthenticationService" in database.get_services()
        assert database.FindFileContainingSymbol("mefa.v1.Audit").package == "mefa.v1"


def test_an_audit_past_its_first_stretch_resumes_to_the_same_result(client, fingerprint, guilty):
    uninterrupted, interrupted = (
        open_audit(client, fingerprint, max_queries=10_000, keep_going=True) for _ in range(2)
    )
    answers = guilty.predict_proba(download_queries(client, uninterrupted))
    expected = send_predictions(
        client, uninterrupted, build_predictions(range(len(answers)), answers)
    )[-1].result
    for part in np.split(np.arange(len(answers)), [700, 1_050]):
        [resumed] = send_predictions(client, interrupted, build_predictions(part, answers[part]))
    assert resumed.result == expected
    assert expected.queries > 1_050


def test_an_invalid_message_affects_no_other_stream(client, fingerprint, answers):
    batches = [
        build_predictions(part, answers[part])
        for part in np.array_split(np.arange(len(answers)), 20)
    ]
    audits = [open_audit(client, fingerprint, max_queries=400) for _ in range(12)]

    def run(index):
        invalid_batches = [build_predictions([10**6], [UNIFORM])] * (index % 2)
        with suppress(grpc.RpcError):
            send_predictions(
                client, audits[index], *batches[:index], *invalid_batches, *batches[index:]
            )
        return client.get_audit(audits[index].id).message

    with ThreadPoolExecutor(len(audits)) as threads:
        stored = list(threads.map(run, range(len(audits))))
    assert [each.answered for each in stored] == [20 * n if n % 2 else 400 for n in range(12)]
    assert all(each.result == stored[0].result for each in stored[::2])


def test_answers_to_the_probes_alone_give_no_verdict(client, fingerprint, innocent):
    audit = open_audit(client, fingerprint, max_queries=640)
    probes, answers = np.r_[:8, 500:516], innocent.predict_proba(download_queries(client, audit))
    refusals = Predictions(query_ids=np.setdiff1d(range(640), probes), no_answer=NoAnswer())
    with pytest.raises(grpc.RpcError, match="answered 0 of 640"):
        send_predictions(client, audit, build_predictions(probes, answers[probes]), refusals)


def test_two_looks_are_asked_at_once_only_while_there_is_no_evidence(client, fingerprint, guilty):
    def get_next_queries(size, predict):
        audit = open_audit(client, fingerprint, skip_probes=True, alpha=1e-15)
        answers = build_predictions(range(size), predict(download_queries(client, audit)[:size]))
        request = pb.AuthenticateRequest(audit_id=audit.id, predictions=[answers], next_queries=999)
        [reply] = call_rpc(client, "Authenticate", iter([request]))
        return list(reply.queries.ids), reply.audit.result.p_value

    assert get_next_queries(20, guilty.predict_proba) == (list(range(20, 32)), 1)
    ids, p_value = get_next_queries(64, guilty.predict_proba)
    assert (ids, p_value < 1) == (list(range(64, 80)), True)
    ids, p_value = get_next_queries(64, lambda rows: [UNIFORM] * len(rows))
    assert ids == list(range(64, 100 if p_value == 1 else 80))
