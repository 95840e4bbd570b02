"""Until a finding, all that an auditor receives is independent of the labels and the roles."""

import re
from contextlib import closing
from dataclasses import replace

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mefa
from mefa.v1 import authentication_pb2 as pb
from mefa.v1.fingerprints_pb2 import Fingerprint, GetFingerprintRequest
from mefa.v1.predictions_pb2 import Predictions, SuspectClass
from mefa_server.formats import archive
from mefa_server.formats.fingerprints import (
    ARRAYS_FILE,
    POOL_METADATA_FILE,
    FingerprintArrays,
    PoolMetadata,
)
from mefa_server.storage.catalogue import generate_id
from tests.support import raw
from tests.support.data import CLASSES, FAMILIES, make_customers

pytestmark = pytest.mark.slow

BUDGET = 64
TENANT = "transcripts"
# Ids, times and hashes differ between any two audits.
VOLATILE = re.compile(r'[0-9a-f]{20,}|\d{4}-\d\d-\d\dT[\d:]+Z|signature: ".*"')
SUSPECT_CLASSES = {
    "same": [],
    "fewer": [SuspectClass(name=name) for name in CLASSES[:2]],
    "merged": [SuspectClass(name="a", classes=CLASSES[:2]), SuspectClass(name=CLASSES[2])],
}


def clone_with_shuffled_metadata(store, fingerprint, seed, *, keeps_probe_labels):
    """Store a copy of `fingerprint` with the same query order, and other labels and roles."""
    files, rng = store.files, np.random.default_rng(seed)
    clone = store.get(TENANT, Fingerprint, fingerprint.id)
    clone.id = generate_id(Fingerprint)
    for name in files.list_names(fingerprint.id):
        files.put(clone.id, name, files.get(fingerprint.id, name))
    pool_metadata = archive.load(files.get(clone.id, POOL_METADATA_FILE), PoolMetadata)
    order = archive.load(files.get(clone.id, ARRAYS_FILE), FingerprintArrays).order
    is_control, labels = pool_metadata.is_control.copy(), pool_metadata.labels.copy()
    is_control[order.records] = rng.permutation(is_control[order.records])
    shuffled = order.records[~order.is_probe] if keeps_probe_labels else order.records
    labels[shuffled] = rng.integers(len(CLASSES), size=len(shuffled))
    files.put(
        clone.id,
        POOL_METADATA_FILE,
        archive.dump(replace(pool_metadata, is_control=is_control, labels=labels)),
    )
    for forecast in clone.forecast:
        forecast.queries += seed
    with store.write(TENANT) as catalogue:
        catalogue.add(clone, parent_id=clone.dataset_id)
    return clone.id


@pytest.fixture(scope="module")
def variants(server):
    """An auditor, and the ids of a fingerprint and two clones. The last has other probe labels."""
    with (
        mefa.Client(server.address, token=server.create_tenant_token(TENANT)) as owner,
        mefa.Client(server.address, token=server.create_tenant_token(TENANT, "auditor")) as auditor,
        closing(server.open_store()) as store,
    ):
        dataset = owner.seal(make_customers(1_000, 0), label="plan", withhold=0.25)
        fingerprint = owner.fingerprint(dataset, families=FAMILIES)
        clone_ids = [
            clone_with_shuffled_metadata(store, fingerprint, seed, keeps_probe_labels=seed == 1)
            for seed in (1, 2)
        ]
        yield auditor, [fingerprint.id, *clone_ids]
        owner.delete(dataset)  # the clones' bundles would not verify


def build_answers(form, answered_ids, seed):
    rng, suspect_classes = np.random.default_rng(seed), SUSPECT_CLASSES.get(form, [])
    width, count = len(suspect_classes) or len(CLASSES), len(answered_ids)
    if form == "labels":
        values = {"labels": {"classes": rng.choice(CLASSES, count).tolist()}}
    elif form == "scores":
        values = {"numbers": {"values": rng.normal(size=count).tolist(), "monotone": True}}
    else:
        values = {"vectors": {"probabilities": rng.dirichlet([1] * width, count).ravel().tolist()}}
    refused_ids = sorted(set(range(BUDGET)) - set(answered_ids))
    return [
        Predictions(query_ids=answered_ids, suspect_classes=suspect_classes, **values),
        *(Predictions(query_ids=ids, no_answer={}) for ids in (refused_ids[:20], refused_ids[20:])),
    ]


def record_transcript(auditor, fingerprint_id, batches, skip_probes):
    connection = auditor._connection
    request = GetFingerprintRequest(id=fingerprint_id)
    transcript = [connection.call(connection.fingerprints.GetFingerprint, request)]
    request = pb.CreateAuditRequest(
        fingerprint_id=fingerprint_id, alpha=1e-9, max_queries=BUDGET, skip_probes=skip_probes
    )
    transcript.append(audit := raw.call_rpc(auditor, "CreateAudit", request).audit)
    messages = [
        pb.AuthenticateRequest(audit_id=audit.id, predictions=[batch], next_queries=BUDGET)
        for batch in batches
    ]
    for method, request in (
        ("Authenticate", iter(messages)),
        ("GetAudit", pb.GetAuditRequest(id=audit.id)),
        ("ConfirmSuspect", pb.ConfirmSuspectRequest(audit_id=audit.id)),
        ("RaiseBudget", pb.RaiseBudgetRequest(id=audit.id, max_queries=80)),
        ("ListQueries", pb.ListQueriesRequest(audit_id=audit.id)),
    ):
        try:
            reply = raw.call_rpc(auditor, method, request)
            transcript.extend(reply if method == "Authenticate" else [reply])
        except grpc.RpcError as error:
            transcript.append(f"{error.code()} {error.details()}")
    return [VOLATILE.sub("", str(each)) for each in transcript]


@given(
    form=st.sampled_from([*SUSPECT_CLASSES, "labels", "scores"]),
    answer_count=st.sampled_from([1, 5, 20, 24, 30, 36, BUDGET]),
    skip_probes=st.booleans(),
    seed=st.integers(0, 1_000),
)
def test_transcripts_are_independent_of_labels_and_roles(
    variants, form, answer_count, skip_probes, seed
):
    """Whether the probes fail is an outcome too, and depends on their own labels."""
    auditor, fingerprint_ids = variants
    answered_ids = np.random.default_rng(seed).permutation(BUDGET)[:answer_count].tolist()
    batches = build_answers(form, answered_ids, seed)
    expected, *others = (
        record_transcript(auditor, each, batches, skip_probes)
        for each in (fingerprint_ids if skip_probes else fingerprint_ids[:2])
    )
    assert all(other == expected for other in others)
