"""Authentication, authorisation, TLS, and the confidentiality of the store and logs."""

import json
import stat
import urllib.request

import grpc
import pytest
import trustme

import mefa
from tests.support.api import METHODS, build_requests, invoke_rpc, make_resources
from tests.support.data import make_customers
from tests.support.servers import (
    CLUSTER,
    Server,
    find_free_port,
    read_store_bytes,
    run_cli,
    wait_until,
)

pytestmark = pytest.mark.slow

AUDITOR_METHODS = {
    "GetFingerprint",
    "ListFingerprints",
    "CreateAudit",
    "ListAudits",
    "GetPublicKey",
    "ApplyMonitor",
    "ListMonitors",
}
OWN_RESOURCE_METHODS = {
    *("GetAudit", "RaiseBudget", "ListQueries", "ConfirmSuspect", "Authenticate"),
    *("GetMonitor", "RunRound", "ListAlerts", "AcknowledgeAlert"),
}


@pytest.fixture(scope="module")
def resources(client):
    return make_resources(client)


@pytest.fixture(scope="module")
def tokens(server):
    return {
        "auditor": server.create_token_with_cli("auditor"),
        "stranger": server.create_token_with_cli("owner", "rival"),
    }


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.mark.parametrize("name", METHODS)
def test_every_rpc_checks_token_role_and_tenant(channel, resources, tokens, name):
    requests = build_requests(name, resources)
    assert invoke_rpc(channel, name, requests)[0] == "UNAUTHENTICATED"
    assert invoke_rpc(channel, name, requests, "mefa_made_up")[0] == "UNAUTHENTICATED"
    auditor_statuses = dict.fromkeys(AUDITOR_METHODS, "OK") | dict.fromkeys(
        OWN_RESOURCE_METHODS, "NOT_FOUND"
    )
    status, _ = invoke_rpc(channel, name, requests, tokens["auditor"])
    assert status == auditor_statuses.get(name, "PERMISSION_DENIED")
    status, reply = invoke_rpc(channel, name, requests, tokens["stranger"])
    if name.endswith(("SealDataset", "RegisterDataset", "GetPublicKey", "ModelEvaluation")) or (
        name.startswith("List") and name not in OWN_RESOURCE_METHODS
    ):
        assert status == "OK"
        assert not any(each.encode() in reply for each in vars(resources).values())
    else:
        assert status == "NOT_FOUND"


def test_an_auditor_can_audit_until_the_token_is_revoked(server, fingerprint, guilty, innocent):
    token = server.create_token_with_cli("auditor")

    def revoke_and_predict(rows):
        server.run_admin_command("token", "revoke", token.split("_")[1])
        return innocent.predict_proba(rows)

    with server.create_client(token=token) as auditor:
        result = auditor.audit(fingerprint.id, guilty)
        assert result.verdict is mefa.Verdict.TRAINED
        assert "_score" not in f"{result.message} {auditor.get_audit(result).message}"
        with pytest.raises(mefa.AccessError, match="revoked"):
            auditor.audit(fingerprint.id, revoke_and_predict, alpha=1e-9)


@pytest.mark.skipif(CLUSTER, reason="reads the embedded store's files")
def test_the_store_has_private_permissions_and_erases_deleted_data(tmp_path):
    with Server(tmp_path / "store") as server, server.create_client() as client:
        dataset = client.seal(
            make_customers(400, 0).replace({"north": "needle-value"}),
            label="plan",
            name="needle-name",
        )
        fingerprint = client.fingerprint(dataset, families=["tree"])
        client.audit(
            fingerprint, lambda rows: ["gold"] * len(rows), probes=False, name="needle-suspect"
        )
        assert all(
            stat.S_IMODE(path.stat().st_mode) & 0o77 == 0
            for path in [server.store, *server.store.rglob("*")]
        )
        assert b"needle-value" in read_store_bytes(server.store)
        assert server.token.encode() not in read_store_bytes(server.store)
        client.delete(dataset)
        assert b"needle" not in read_store_bytes(server.store)
        assert not client.list_fingerprints() + client.list_audits() + client.list_jobs()


def test_an_internal_error_is_counted_and_leaks_no_record_token_or_traceback(tmp_path):
    faulty_prelude = (
        "import mefa_server.datasets.uploads as u; u._get_withhold_share = lambda *a: {}['needle']"
    )
    port = find_free_port()
    with (
        Server(
            tmp_path / "store", "--metrics", f"127.0.0.1:{port}", prelude=faulty_prelude
        ) as server,
        server.create_client() as client,
    ):
        with pytest.raises(mefa.MefaError, match="KeyError at uploads") as caught:
            client.seal(make_customers(200, 0), label="plan")
        with pytest.raises(mefa.InvalidInputError, match="needle"):
            client.seal(make_customers(200, 0), label="needle")
        wait_until(lambda: "INVALID_ARGUMENT" in server.log.read_text())
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        log = server.log.read_text()
        assert "fault" in [json.loads(line)["event"] for line in log.splitlines()]
        assert not any(
            word in log + str(caught.value) for word in ("needle", "Traceback", server.token)
        )
        assert 'mefa_calls_total{method="SealDataset",status="INTERNAL"} 1.0' in metrics


def test_the_server_refuses_a_public_plaintext_address_and_a_port_in_use(server, tmp_path):
    for address, message in (("0.0.0.0:0", "--behind-proxy"), (server.address, "Cannot listen")):
        assert (
            message
            in run_cli(
                "serve", "--store", tmp_path / "store", "--listen", address, check=False
            ).stderr
        )


def test_mutual_tls_accepts_only_signed_clients(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    for name, signer in (("server", authority), ("client", authority), ("forged", trustme.CA())):
        signer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    server_identity = tmp_path / "server"
    with Server(
        tmp_path / "store",
        "--tls-certificate",
        server_identity,
        "--tls-key",
        server_identity,
        "--tls-client-ca",
        ca,
    ) as server:
        with server.create_client(ca=ca, identity=(tmp_path / "client",) * 2) as client:
            assert client.list_datasets() == []
        for options in ({}, {"ca": ca}, {"ca": ca, "identity": (tmp_path / "forged",) * 2}):
            with (
                server.create_client(reconnect_timeout=0, **options) as client,
                pytest.raises(mefa.UnavailableError),
            ):
                client.list_datasets()


def test_the_access_log_records_who_exported_the_controls(server, tmp_path):
    def find_entry(method, status):
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
        fields = {"method": method, "status": status, "tenant": "logged"}
        return next(each for each in lines if fields.items() <= each.items())

    tokens = {role: server.create_tenant_token("logged", role) for role in ("owner", "auditor")}
    with mefa.Client(server.address, token=tokens["owner"]) as owner:
        dataset = owner.seal(make_customers(200, 0), name="needle")
        owner.get_dataset("needle").export(tmp_path / "all.csv", disclose_controls=True)
    with server.create_client(token=tokens["auditor"]) as auditor, pytest.raises(mefa.AccessError):
        auditor.get_dataset("needle")
    wait_until(lambda: tokens["auditor"].split("_")[1] in server.log.read_text())
    for method in ("SealDataset", "GetDataset", "ExportDataset"):
        entry = find_entry(method, "OK")
        assert entry["token_id"] == tokens["owner"].split("_")[1]
        assert entry["resources"] == [dataset.id]
    refusal = find_entry("GetDataset", "PERMISSION_DENIED")
    assert refusal["token_id"] == tokens["auditor"].split("_")[1]
    assert "needle" not in server.log.read_text()
