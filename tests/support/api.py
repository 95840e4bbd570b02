"""Every RPC in the protos, with a well-formed request for real resources."""

from dataclasses import dataclass

import grpc
from google.protobuf.message_factory import GetMessageClass

from mefa.v1 import authentication_pb2, evaluation_pb2, fingerprints_pb2, jobs_pb2, monitors_pb2
from tests.support.data import make_customers

METHODS = {
    method.name: method
    for module in (authentication_pb2, evaluation_pb2, fingerprints_pb2, jobs_pb2, monitors_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
EXPECTED_STATUSES = {
    *("OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "ALREADY_EXISTS"),
    "RESOURCE_EXHAUSTED",
}
CSV, OTHER_CSV = (make_customers(200, seed).to_csv(index=False).encode() for seed in (61, 62))


@dataclass
class Resources:
    dataset: str
    fingerprint: str
    audit: str
    evaluation: str
    job: str
    monitor: str


def make_resources(client):
    dataset = client.seal(make_customers(400, 60), label="plan")
    job = client.fingerprint(dataset, families=["tree"], wait=False)
    audit = client.audit(
        job.result(), lambda rows: ["gold"] * len(rows), probes=False, max_queries=60
    )
    evaluation = client.evaluate_privacy(
        dataset, epsilons=[], model="tree", attacks=["loss"], fingerprint=False
    )
    request = monitors_pb2.ApplyMonitorRequest(name="vendor", fingerprint_id=job.resource_id)
    monitor = client._connection.call(client._connection.monitors.ApplyMonitor, request).monitor
    return Resources(dataset.id, job.resource_id, audit.id, evaluation.id, job.id, monitor.id)


def build_requests(name, resources):
    request_type, ids = GetMessageClass(METHODS[name].input_type), vars(resources)
    source = {"format": "FILE_FORMAT_DELIMITED", "label_name": "plan"}
    study_settings = {"dataset_id": resources.dataset, "attacks": ["loss"]}
    model_header = {"members": source, "non_members": source, "size": len(CSV + OTHER_CSV)}
    upload = [{"header": model_header}, {"members_chunk": CSV}, {"non_members_chunk": OTHER_CSV}]
    answers = {"query_ids": range(400), "labels": {"classes": ["gold"] * 400}}
    custom_requests = {
        "SealDataset": [
            {"header": {"source": source, "size": len(CSV), "new_records": True}},
            {"chunk": CSV},
        ],
        "RegisterDataset": [
            {"header": {"members": source, "size": len(OTHER_CSV), "new_records": True}},
            {"members_chunk": OTHER_CSV},
        ],
        "TraceFile": [
            {"header": {"dataset_id": resources.dataset, "source": source, "size": len(CSV)}},
            {"chunk": CSV},
        ],
        "ApplyMonitor": [{"name": "applied", "fingerprint_id": resources.fingerprint}],
        "RunRound": [{"start": {"monitor_id": resources.monitor, "runner_key": "runner"}}],
        "PlanModelEvaluation": upload,
        "SubmitModelEvaluation": [*upload, {"model": {"predictions": answers}}],
        "CreateEvaluation": [{"settings": {**study_settings, "model": "tree"}}],
        "PlanEvaluation": [{"settings": study_settings}],
        "SubmitEvaluation": [{"header": {"plan": {"settings": study_settings}}}],
    }
    if name in custom_requests:
        return [request_type(**fields) for fields in custom_requests[name]]
    resource_id = next((ids[kind] for kind in ids if name.endswith(kind.title())), resources.audit)
    values = {
        "id": resource_id,
        "max_queries": 100,
        "file": "encoding.json",
        "families": ["tree"],
        "keys": ["C1"],
        "disclose_controls": True,
    }
    values |= {f"{kind}_id": value for kind, value in ids.items()}
    return [
        request_type(
            **{
                key: value
                for key, value in values.items()
                if key in request_type.DESCRIPTOR.fields_by_name
            }
        )
    ]


def invoke_rpc(channel, name, requests, token=None):
    """Return the status name, and the raw responses or error details. `requests` may be bytes."""
    method = METHODS[name]
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
    messages = [each if isinstance(each, bytes) else each.SerializeToString() for each in requests]
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        return "OK", b"".join(call(iter(messages), metadata=metadata, timeout=60))
    except grpc.RpcError as error:
        return error.code().name, error.details().encode()
