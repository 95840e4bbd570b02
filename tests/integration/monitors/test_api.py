"""The server enforces a monitor's schedule, lease and alpha for a client in any language."""

import queue
from contextlib import closing

import grpc
import pandas as pd
import pytest

import mefa
from mefa.v1 import monitors_pb2 as pb
from mefa.v1.authentication_pb2 import VERDICT_TRAINED, AuditGroup
from tests.support import raw
from tests.support.data import make_customers
from tests.support.servers import wait_until

ALPHA = 1e-5


def call_rpc(client, method, **fields):
    connection = client._connection
    request = getattr(pb, f"{method}Request")(**fields)
    return connection.call(getattr(connection.monitors, method), request)


def apply_monitor(client, name, fingerprint, **settings):
    settings = {"alpha": ALPHA, "max_queries": 100, "interval_seconds": 0} | settings
    fields = {"name": name, "fingerprint_id": fingerprint.id, "settings": settings}
    return call_rpc(client, "ApplyMonitor", **fields).monitor


class RoundStream:
    def __init__(self, client, monitor, runner_key="runner", **start):
        self.requests, connection = queue.SimpleQueue(), client._connection
        requests = iter(self.requests.get, None)
        self.call = connection.monitors.RunRound(requests, metadata=connection.metadata)
        start = {"monitor_id": monitor.id, "runner_key": runner_key, "suspect_key": "key"} | start
        self.send(start=start)

    def send(self, **fields):
        self.requests.put(pb.RunRoundRequest(**fields))
        try:
            self.response = next(self.call)
        except grpc.RpcError:
            self.close()
            raise

    def answer(self, model):
        rows = raw.decode_pages([self.response])
        self.send(predictions=[raw.build_predictions(rows.index, model.predict_proba(rows))])

    def finish(self, model):
        with closing(self):
            while not self.response.HasField("end"):
                self.answer(model)
        return self.response.end

    def close(self):
        self.requests.put(None)
        self.call.cancel()


def test_a_round_runs_only_when_it_is_due(client, fingerprint, innocent):
    monitor = apply_monitor(client, "hourly", fingerprint, interval_seconds=3_600)
    ends = [RoundStream(client, monitor).finish(innocent) for _ in range(2)]
    assert [end.outcome for end in ends] == [pb.ROUND_OUTCOME_SUCCEEDED, pb.ROUND_OUTCOME_SKIPPED]
    assert 3_000 < ends[1].wait_seconds < 3_600
    for _ in range(2):  # as a retry after a lost response would
        end = RoundStream(client, monitor, immediate_round=2).finish(innocent)
    assert end.monitor.latest_round.number == 2
    assert apply_monitor(client, "hourly", fingerprint).id == monitor.id  # with no interval
    assert RoundStream(client, monitor).finish(innocent).monitor.latest_round.number == 3


def test_one_runner_has_a_round_and_another_continues_its_audit(client, fingerprint, innocent):
    monitor = apply_monitor(client, "contended", fingerprint)
    first = RoundStream(client, monitor, "first")
    for _ in range(3):  # two checks, and the audit's first look
        first.answer(innocent)
    assert RoundStream(client, monitor, "second").finish(None).outcome == pb.ROUND_OUTCOME_SKIPPED
    reconnected = RoundStream(client, monitor, "first")
    with pytest.raises(grpc.RpcError, match="taken over"):
        first.answer(innocent)
    reconnected.close()
    wait_until(
        lambda: RoundStream(client, monitor, "second").finish(innocent).monitor.latest_round.number
    )
    finished = client.get_monitor("contended")
    assert (finished.round_count, finished.audit_count, finished.failure) == (1, 1, None)


def test_alerts_stay_until_they_are_acknowledged(client, fingerprint, guilty, innocent):
    monitor = apply_monitor(client, "alerting", fingerprint, max_queries=320)
    for model in (innocent, None, None, guilty, guilty, innocent):
        with closing(stream := RoundStream(client, monitor)):
            stream.finish(model) if model else stream.send(failure="down")
    alerts = call_rpc(client, "ListAlerts", monitor_id="alerting").alerts
    assert [(pb.AlertKind.Name(each.kind), each.round.number) for each in alerts] == [
        ("ALERT_KIND_FAILING", 0),
        ("ALERT_KIND_RECOVERED", 2),
        ("ALERT_KIND_VERDICT", 2),
        ("ALERT_KIND_VERDICT", 4),
    ]
    for number in (1, 1, 3, 99):
        call_rpc(client, "AcknowledgeAlert", monitor_id=monitor.id, number=number)
    assert call_rpc(client, "ListAlerts", monitor_id=monitor.id).alerts == [alerts[1], alerts[3]]
    final = client.get("alerting")
    assert (final.verdict, final.message.pending_alert_count) == ("NO_EVIDENCE", 2)
    assert final.convicting_audit_id == alerts[2].round.audit_id


def test_a_verdict_that_no_round_recorded_is_still_reported(client, fingerprint, guilty, innocent):
    monitor = apply_monitor(client, "interrupted", fingerprint, max_queries=320)
    with closing(RoundStream(client, monitor)):
        audit = client.get_audit(client.get_monitor(monitor.id).message.current_audit_id)
    client.audit(fingerprint, guilty, resume=audit, name="interrupted")
    latest = RoundStream(client, monitor).finish(innocent).monitor.latest_round
    assert (latest.audit_id, latest.verdict) == (audit.id, VERDICT_TRAINED)
    assert latest.suspect_key != "key"


def test_a_malformed_answer_fails_the_round_and_is_not_stored(client, fingerprint):
    monitor = apply_monitor(client, "malformed", fingerprint)
    stream = RoundStream(client, monitor)
    answer = {"query_ids": stream.response.queries.ids[:1], "labels": {"classes": ["needle"]}}
    with pytest.raises(grpc.RpcError, match="needle"):
        stream.send(predictions=[answer])
    failure = client.get_monitor(monitor.id).failure
    assert "INVALID_ARGUMENT" in failure
    assert "needle" not in failure


@pytest.mark.parametrize(
    "setting",
    [{"alpha": 1}, {"max_queries": 5}, {"interval_seconds": -1}, {"interval_seconds": 1e300}],
)
def test_invalid_settings_create_no_monitor(client, fingerprint, setting):
    with pytest.raises(mefa.InvalidInputError, match=next(iter(setting))):
        apply_monitor(client, "invalid", fingerprint, **setting)
    with pytest.raises(mefa.NotFoundError):
        client.get_monitor("invalid")


@pytest.mark.slow
def test_the_ledger_follows_the_versions_of_one_dataset(owner, innocent):
    def build_fingerprint(table, name):
        dataset = owner.seal(table, label="plan", name=name, new_records=True)
        return owner.fingerprint(dataset, families=["tree"], name=f"{name}-model")

    old = build_fingerprint(table := make_customers(400, 73), "customers")
    monitor = apply_monitor(owner, "vendor", old, skip_probes=True)
    RoundStream(owner, monitor).finish(innocent)
    new = build_fingerprint(pd.concat([table, make_customers(200, 74)]), "customers")
    assert owner.get_fingerprint("customers-model").id == owner.get("customers-model").id == new.id
    with pytest.raises(mefa.ConflictError, match="cannot change"):
        apply_monitor(owner, "vendor", new, alpha=0.01)
    with pytest.raises(mefa.ConflictError, match="shares no records"):
        apply_monitor(owner, "vendor", build_fingerprint(make_customers(400, 75), "other"))
    assert "'vendor'" in owner.delete(old.dataset_id, dry_run=True)[-1]
    apply_monitor(owner, "vendor", new, skip_probes=True)
    with pytest.raises(grpc.RpcError, match="Restart this runner"):
        RoundStream(owner, monitor, fingerprint_id=old.id)
    owner.delete(old.dataset_id)
    assert RoundStream(owner, monitor).finish(innocent).monitor.audit_count == 2
    assert [each.id for each in owner.list_monitors(new.dataset_id)] == [monitor.id]
    owner.delete(new)
    with pytest.raises(grpc.RpcError):
        RoundStream(owner, monitor)
    assert "has been deleted" in owner.get_monitor("vendor").failure
    rebuilt = owner.fingerprint(new.dataset_id, families=["tree"])
    assert apply_monitor(owner, "vendor", rebuilt).audit_count == 2
    owner.delete(new.dataset_id)
    assert not owner.list_monitors()


def test_an_auditor_has_monitors_of_its_own(server, client, fingerprint, guilty):
    owned = apply_monitor(client, "shared name", fingerprint)
    with server.create_client(token=server.create_tenant_token("default", "auditor")) as auditor:
        monitor = apply_monitor(auditor, "shared name", fingerprint, max_queries=320)
        assert RoundStream(auditor, monitor).finish(guilty).monitor.convicting_audit_id
        assert [each.id for each in auditor.list_monitors()] == [monitor.id] != [owned.id]
        assert auditor.get_audit(auditor.get("shared name").audit_id).p_value is None
        assert next(auditor.watch(fingerprint.id, guilty, every=0)).verdict == "TRAINED"
        with pytest.raises(mefa.NotFoundError):
            call_rpc(auditor, "ListAlerts", monitor_id=owned.id)
    with pytest.raises(grpc.RpcError, match="auditor's token"):
        RoundStream(client, monitor)


def test_a_group_divides_alpha_and_refuses_more_audits_than_its_size(client, fingerprint):
    group = AuditGroup(key="two suspects", size=2)
    first = raw.open_audit(client, fingerprint, alpha=0.01, group=group, request_id="grouped")
    assert (first.alpha, first.shared_alpha) == (0.005, 0.01)
    assert (
        raw.open_audit(client, fingerprint, alpha=0.01, group=group, request_id="grouped") == first
    )
    with pytest.raises(grpc.RpcError, match="has size 2 and alpha"):
        raw.open_audit(client, fingerprint, alpha=0.02, group=group)
    client.delete(raw.open_audit(client, fingerprint, alpha=0.01, group=group).id)
    with pytest.raises(grpc.RpcError, match="alpha is spent"):
        raw.open_audit(client, fingerprint, alpha=0.01, group=group)


def test_an_audit_below_the_minimum_alpha_of_a_request_has_a_report(
    client, fingerprint, guilty, tmp_path
):
    result = next(client.watch(fingerprint, guilty, every=0, alpha=1e-15, max_queries=100))
    assert result.alpha < 1e-16
    assert result.save_report(tmp_path / "report.html").stat().st_size


def test_the_server_logs_each_verdict(server, client, fingerprint, guilty):
    result = next(client.watch(fingerprint, guilty, every=0, name="logged"))
    lines = [line for line in server.log.read_text().splitlines() if '"event": "verdict"' in line]
    (line,) = (each for each in lines if result.id in each)
    assert '"verdict": "TRAINED"' in line
    assert result.message.monitor_id in line
