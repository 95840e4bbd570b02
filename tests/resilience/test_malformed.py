"""Malformed messages and files get a clear refusal from every RPC."""

import io

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st

from mefa.v1.fingerprints_pb2 import SealDatasetRequest
from mefa_server import limits
from tests.support.api import (
    CSV,
    EXPECTED_STATUSES,
    METHODS,
    build_requests,
    invoke_rpc,
    make_resources,
)
from tests.support.data import build_zip, make_customers

pytestmark = pytest.mark.slow

JOB_STARTING_METHODS = ("GenerateFingerprint", "CreateEvaluation", "SubmitModelEvaluation")
SCALARS = {
    Field.CPPTYPE_STRING: st.text(max_size=12)
    | st.sampled_from(["\0", "x" * 5_000, "gold", "a", ";", "tree", "loss", "hex", "1"]),
    Field.CPPTYPE_DOUBLE: st.floats() | st.sampled_from([0, 0.5, 1]),
    Field.CPPTYPE_UINT32: st.integers(0, 5) | st.integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.CPPTYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_ENUM: st.integers(-1, 6),
    Field.CPPTYPE_BOOL: st.booleans(),
}


@pytest.fixture(scope="module")
def tenant(server):
    """A function that calls an RPC as a separate tenant, and that tenant's resources."""
    token = server.create_tenant_token("fuzzed")
    with (
        server.create_client(token=token) as client,
        grpc.insecure_channel(server.address) as channel,
    ):

        def call(name, requests):
            status, reply = invoke_rpc(channel, name, requests, token)
            assert status in EXPECTED_STATUSES, reply
            if status == "OK" and name in JOB_STARTING_METHODS:
                client.list_jobs()[-1].cancel()
            return status

        yield call, make_resources(client)
        for dataset in client.list_datasets():
            client.delete(dataset)


def mutate(data, message):
    if not message.DESCRIPTOR.fields:
        return
    field = data.draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    if field.message_type:
        part = (
            getattr(message, field.name).add()
            if field.is_repeated
            else getattr(message, field.name)
        )
        part.SetInParent()
        for _ in range(data.draw(st.integers(1, 4))):
            mutate(data, part)
        return
    values = st.binary(max_size=30) if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type]
    if field.is_repeated:
        getattr(message, field.name).extend(data.draw(st.lists(values, max_size=4)))
    else:
        setattr(message, field.name, data.draw(values))


@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=30)
@given(data=st.data())
def test_a_mutated_request_is_served_or_refused(tenant, name, data):
    call, resources = tenant
    requests = build_requests(name, resources)
    if name.startswith("Delete"):
        requests[0].id += "0"
    if METHODS[name].client_streaming and data.draw(st.booleans()):
        requests.append(type(requests[0])())
    for _ in range(data.draw(st.integers(1, 3))):
        mutate(data, data.draw(st.sampled_from(requests)))
    assert call(name, requests) in EXPECTED_STATUSES


@pytest.mark.parametrize("name", METHODS)
def test_unparsable_bytes_are_refused(tenant, name):
    assert tenant[0](name, [b"\xff\xff\xff"]) == "INVALID_ARGUMENT"


def write_to_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


FRAME = make_customers(120, 0)
FILES = {
    "DELIMITED": CSV,
    "PARQUET": FRAME.to_parquet(compression=None),
    "FEATHER": write_to_bytes(FRAME.to_feather),
    "JSON_LINES": FRAME.to_json(orient="records", lines=True).encode(),
    "PARQUET_FOLDER": build_zip({"site=1/part.parquet": FRAME.to_parquet()}),
    "EXCEL": write_to_bytes(FRAME.to_excel),
    "NPZ": write_to_bytes(
        lambda buffer: np.savez(buffer, x=FRAME[["a", "b"]], plan=FRAME["active"])
    ),
}


def build_upload(file_format, contents, size=None):
    source = {"format": f"FILE_FORMAT_{file_format}", "label_name": "plan"}
    header = {
        "source": source,
        "size": len(contents) if size is None else size,
        "new_records": True,
    }
    return [SealDatasetRequest(header=header), SealDatasetRequest(chunk=contents)]


@pytest.mark.parametrize("declared_format", FILES)
@pytest.mark.parametrize("file_format", FILES)
def test_a_file_is_read_only_as_its_own_format(tenant, file_format, declared_format):
    assert tenant[0]("SealDataset", build_upload(declared_format, FILES[file_format])) == (
        "OK" if file_format == declared_format else "INVALID_ARGUMENT"
    )


def test_a_truncated_or_oversized_upload_is_refused(tenant):
    call = tenant[0]
    assert (
        call("SealDataset", build_upload("DELIMITED", CSV, size=len(CSV) + 1)) == "INVALID_ARGUMENT"
    )
    assert (
        call("SealDataset", build_upload("DELIMITED", CSV, size=limits.MAX_UPLOAD_BYTES + 1))
        == "RESOURCE_EXHAUSTED"
    )
    assert (
        call("SealDataset", build_upload("DELIMITED", bytes(limits.MAX_MESSAGE_BYTES)))
        == "RESOURCE_EXHAUSTED"
    )
