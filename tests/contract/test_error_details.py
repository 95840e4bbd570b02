"""Errors have a machine-readable reason, in the SDK and for a client in any language."""

import grpc
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

import mefa
from mefa.v1.fingerprints_pb2 import GetDatasetRequest
from mefa.v1.fingerprints_pb2_grpc import FingerprintServiceStub
from tests.support.data import make_customers


def test_a_status_has_error_info(server):
    metadata = [("authorization", f"Bearer {server.token}")]
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as raised:
        FingerprintServiceStub(channel).GetDataset(GetDatasetRequest(id="none"), metadata=metadata)
    [detail], info = rpc_status.from_call(raised.value).details, ErrorInfo()
    assert detail.Unpack(info)
    assert (info.domain, info.reason) == ("mefa", "NOT_FOUND")


def test_the_reason_survives_a_sandbox_process(owner, tmp_path):
    dataset = owner.seal(make_customers(400, 0))
    with pytest.raises(mefa.RefusedError) as raised:
        owner.seal(make_customers(400, 1))
    assert raised.value.reason == "UNMATCHED_ROWS"
    with pytest.raises(mefa.RefusedError) as raised:
        dataset.export(tmp_path / "all.csv")
    assert raised.value.reason == "DISCLOSURE_NOT_CONFIRMED"


def test_a_failed_job_has_a_reason(owner):
    controls = make_customers(300, 3)
    with pytest.raises(mefa.RefusedError) as raised:
        owner.register(make_customers(600, 2), controls=controls.assign(a=controls["a"] + 3))
    assert raised.value.reason == "CONTROLS_REFUSED"


def test_only_an_owner_gets_a_specific_reason(server, client, fingerprint):
    def refuse(rows):
        return [None] * len(rows)

    with pytest.raises(mefa.RefusedError) as raised:
        client.audit(fingerprint, refuse, alpha=1e-7, max_queries=40)
    assert raised.value.reason == "AUDIT_FAILED"
    with (
        server.create_client(token=server.create_tenant_token("default", "auditor")) as auditor,
        pytest.raises(mefa.RefusedError) as raised,
    ):
        auditor.audit(fingerprint.id, refuse, alpha=1e-7, max_queries=40)
    assert raised.value.reason == "FAILED_PRECONDITION"
