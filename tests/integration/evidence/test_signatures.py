"""Any change to a bundle is detected, and even the signing key cannot override a published plan."""

import io
import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.json_format import Parse

import mefa
from mefa.v1.authentication_pb2 import VERDICT_TRAINED, Audit
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.audits.response_buffer import replay_audit
from mefa_server.audits.session import AuditSession
from mefa_server.datasets.files import read_arrow, serialize_arrow
from mefa_server.errors import PreconditionError
from mefa_server.evidence.bundle import Bundle
from mefa_server.evidence.openings import verify_cell_opening
from mefa_server.evidence.verification import verify_bundle
from mefa_server.fingerprints.loading import SequentialTestFactory
from mefa_server.formats import archive
from mefa_server.formats.evidence import (
    PLAN_SIGNING_PREFIX,
    build_audit_plan,
    compute_fingerprint_commitment,
    pack_answers,
    unpack_answers,
)
from mefa_server.methods.base import FingerprintArtifacts
from mefa_server.storage.credentials import is_valid_signature
from tests.support.bundles import BundleFiles, read_signing_key
from tests.support.data import CLASSES, FAMILIES, make_customers, train_model
from tests.support.servers import Server, run_cli

pytestmark = pytest.mark.slow

FOREIGN_KEY = Ed25519PrivateKey.generate()
FOREIGN_PUBLIC_KEY = FOREIGN_KEY.public_key().public_bytes_raw().hex()
MESSAGES = {"audit.json": Audit, "fingerprint.json": Fingerprint}


@pytest.fixture(scope="module")
def key(client):
    return client.public_key()


@pytest.fixture(scope="module")
def signing_key(server):
    return read_signing_key(server)


@pytest.fixture(scope="module")
def innocent_audit(client, fingerprint, innocent):
    return client.audit(fingerprint, innocent, name="innocent", stop_early=False, alpha=1e-6)


@pytest.fixture(scope="module")
def bundle(innocent_audit, tmp_path_factory):
    path = tmp_path_factory.mktemp("signed") / "bundle.zip"
    return innocent_audit.save_evidence(path, disclose_controls=True)


@pytest.fixture(scope="module")
def files(bundle):
    return BundleFiles.read(bundle)


@pytest.fixture
def assert_refused(tmp_path):
    def check(files, cause="does not verify", **expected):
        with pytest.raises(PreconditionError, match=cause):
            verify_bundle(files.write(tmp_path / "doctored.zip"), **expected)

    return check


@pytest.fixture
def assert_detected(assert_refused, key):
    """A function that asserts a refusal, also with the manifest rebuilt, re-signed or unsigned."""

    def check(files):
        relisted = files.with_updated_hashes()
        for each in (
            files,
            relisted,
            relisted.with_signature(FOREIGN_KEY),
            relisted.without_file("manifest.sig"),
        ):
            assert_refused(each, key=key)

    return check


def open_bundle(files):
    bundle = Bundle(files, files.manifest["format"], files.manifest["commitment"])
    return bundle, *verify_cell_opening(bundle, bundle.opening)


def recompute_result(files):
    bundle, pool_metadata, arrays = open_bundle(files)
    sequential_tests = SequentialTestFactory(
        FingerprintArtifacts(bundle.fingerprint, arrays, files.__getitem__, pool_metadata)
    )
    answers = unpack_answers(files["answers.bin"], len(CLASSES))
    sequential_test = sequential_tests.get_test(bundle.audit)
    return files.with_file(
        "audit.json", replay_audit(bundle.audit, bundle.fingerprint, sequential_test, answers)
    )


def rebuild_plan(files, key):
    bundle, audit = open_bundle(files)[0], files.audit
    terms = build_audit_plan(audit, bundle.fingerprint.commitment, bundle.commitment)
    audit.plan.statement = json.dumps(terms)
    return files.with_file("audit.json", audit).with_plan_signature(key)


def iter_leaf_fields(descriptor):
    """Yield the path of each scalar field of `descriptor`, recursively."""
    for field in descriptor.fields:
        subpaths = iter_leaf_fields(field.message_type) if field.message_type else [()]
        yield from ((field.name, *path) for path in subpaths)


def mutate_field(message, path):
    field, value = message.DESCRIPTOR.fields_by_name[path[0]], getattr(message, path[0])
    if field.message_type:
        mutate_field((value[0] if value else value.add()) if field.is_repeated else value, path[1:])
    elif field.is_repeated:
        value.append("x" if field.type == field.TYPE_STRING else 1)
    elif field.enum_type:
        setattr(
            message, field.name, next(n for n in field.enum_type.values_by_number if n != value)
        )
    elif isinstance(value, bool):
        setattr(message, field.name, not value)
    elif isinstance(value, float):
        setattr(message, field.name, value * 1.001 or 0.5)  # within the rounding tolerance
    else:
        setattr(message, field.name, value + {str: " ", bytes: b" ", int: 1}[type(value)])


def mutate_message_file(files, name, path):
    message = Parse(files[name], MESSAGES[name]())
    mutate_field(message, path)
    assert message != Parse(files[name], MESSAGES[name]())
    return files.with_file(name, message)


def test_the_plan_is_signed_before_any_query(client, dataset, fingerprint, tmp_path):
    audit = client.write_queries(fingerprint, tmp_path / "q.csv", name="Acme", max_queries=100)
    plan, planned = audit.message.plan, json.loads(audit.message.plan.statement)
    assert not audit.message.answered
    assert is_valid_signature(
        client.public_key(), plan.signature, PLAN_SIGNING_PREFIX, plan.statement.encode()
    )
    assert client.get_audit(audit).plan_digest == audit.plan_digest
    assert planned == planned | {
        "id": audit.id,
        "create_time": audit.message.create_time,
        "suspect": "Acme",
        "alpha": 0.001,
        "max_queries": 100,
        "fingerprint_commitment": fingerprint.commitment,
        "dataset_commitment": dataset.commitment,
    }
    assert len(fingerprint.commitment) == len(audit.plan_digest) == 64


def test_verify_reports_the_trust_assumption_of_each_fact(server, dataset, innocent_audit, bundle):
    key = run_cli("key", "--server", server.address, env={"MEFA_TOKEN": server.token}).stdout
    output = run_cli("verify", bundle, "--key", key, "--plan", innocent_audit.plan_digest).stdout
    assert output.startswith("Verified: the recorded answers give NO_EVIDENCE")
    for expected in ("Recomputed here", "one you expected", "auditor's word", "owner's word"):
        assert expected in output
    unchecked = json.loads(run_cli("verify", bundle, "--json").stdout)
    assert (unchecked["key"], unchecked["key_was_expected"]) == (key.strip(), False)
    assert "merely the bundle's own" in unchecked["grounds"]["server"][0]
    assert "'innocent' gave these answers" in unchecked["grounds"]["auditor"][0]
    assert not unchecked["grounds"]["not_shown"]
    assert "commitment that you gave" in verify_bundle(bundle, dataset.commitment).grounds.server[0]
    assert "64 hexadecimal" in run_cli("verify", bundle, "--key", "", check=False).stderr


def test_a_declared_split_is_attributed_to_the_owner(owner, tmp_path):
    dataset = owner.register(
        make_customers(400, 70), controls=make_customers(100, 71), label="plan", random_split=True
    )
    fingerprint = owner.fingerprint(dataset, families=["tree"])
    audit = owner.audit(fingerprint, train_model(make_customers(400, 72)), max_queries=100)
    grounds = verify_bundle(audit.save_evidence(tmp_path / "e.zip", disclose_controls=True)).grounds
    assert "as declared" in grounds.owner[0]
    assert not any("controls" in fact for fact in grounds.server)


def test_any_changed_added_or_removed_file_is_detected(files, assert_detected, assert_refused, key):
    for name in files.without_file("manifest.json").without_file("manifest.sig"):
        assert_detected(files.with_file(name, files[name] + b" "))
        assert_detected(files.without_file(name))
    for name in ("manifest.json", "manifest.sig"):
        assert_refused(files.with_file(name, files[name] + b" "), key=key)
        assert_refused(files.without_file(name), key=key)
    for name in ("covering letter.txt", "discounted.bin", "opening.npz", "folder/"):
        assert_detected(files.with_file(name, b""))


@pytest.mark.parametrize("name", MESSAGES)
def test_a_change_to_any_field_is_detected(files, assert_detected, name):
    for path in iter_leaf_fields(MESSAGES[name].DESCRIPTOR):
        assert_detected(mutate_message_file(files, name, path))


def test_a_change_to_any_field_of_the_manifest_is_detected(files, assert_refused, key):
    others = {
        "format": "mefa evidence 2",
        "commitment": "0" * 64,
        "export_time": "2020-01-01T00:00:00Z",
        "files": dict(reversed(files.manifest["files"].items())),
        "public_key": FOREIGN_PUBLIC_KEY,
    }
    assert others.keys() == files.manifest.keys()
    for name, value in (others | {"added": 1}).items():
        tampered = files.with_manifest_fields(**{name: value})
        for each in (
            tampered,
            tampered.with_signature(FOREIGN_KEY),
            tampered.without_file("manifest.sig"),
        ):
            assert_refused(each, key=key)


def test_a_replaced_report_or_answers_with_a_recomputed_result_are_detected(files, assert_detected):
    assert_detected(files.with_file("report.html", b"<p>Guilty.</p>"))
    ids, vectors = unpack_answers(files["answers.bin"], len(CLASSES))
    assert_detected(
        recompute_result(files.with_file("answers.bin", pack_answers(ids, vectors.round(1))))
    )


def test_the_commitment_prevents_removing_or_replacing_the_signature(
    dataset, files, assert_refused, signing_key
):
    assert_refused(files.without_file("manifest.sig"), "signature was removed")
    forged = files.with_plan_signature(FOREIGN_KEY)
    assert_refused(
        forged.with_updated_hashes().with_signature(FOREIGN_KEY), "key is not the one committed to"
    )
    assert_refused(
        files.with_manifest_fields(format="mefa evidence 2").with_signature(signing_key),
        "format is older than",
    )
    opening = open_bundle(files)[0].opening
    statement = replace(opening.statement, public_key=FOREIGN_PUBLIC_KEY)
    forged = forged.with_file("cohorts.npz", archive.dump(replace(opening, statement=statement)))
    assert_refused(
        forged.with_updated_hashes().with_signature(FOREIGN_KEY),
        "records are not the ones committed to",
    )
    forged = rebuild_plan(
        forged.with_manifest_fields(commitment=statement.compute_commitment()), FOREIGN_KEY
    )
    assert_refused(
        forged.with_updated_hashes().with_signature(FOREIGN_KEY),
        "published one",
        published=dataset.commitment,
    )


def test_a_plan_cannot_be_removed_or_signed_with_another_prefix(files, assert_refused, signing_key):
    audit = files.audit
    audit.plan.signature = signing_key.sign(b"mefa manifest 1\n" + audit.plan.statement.encode())
    assert_refused(
        files.with_file("audit.json", audit).with_updated_hashes().with_signature(signing_key),
        "plan is not signed",
    )
    audit.ClearField("plan")
    files = files.with_file("audit.json", audit)
    assert_refused(files.with_updated_hashes().with_signature(signing_key), "plan was removed")
    fingerprint = Parse(files["fingerprint.json"], Fingerprint())
    fingerprint.ClearField("commitment")
    assert_refused(
        files.with_file("fingerprint.json", fingerprint)
        .with_updated_hashes()
        .with_signature(signing_key),
        "removed",
    )


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("suspect", "a rival", "plan in suspect"),
        ("create_time", "2020-01-01T00:00:00Z", "plan in create_time"),
        ("alpha", 0.2, "plan in alpha"),
        ("alpha", 1, "alpha of 1 is not"),
        ("max_queries", 999, "plan in max_queries"),
    ],
)
def test_an_audit_that_differs_from_its_plan_is_refused(
    files, assert_detected, assert_refused, signing_key, field, value, cause
):
    audit = files.audit
    setattr(audit, field, value)
    assert_detected(files := files.with_file("audit.json", audit))
    assert_refused(files.with_updated_hashes().with_signature(signing_key), cause)


def test_the_plan_fixes_each_setting_and_the_whole_fingerprint(files, assert_refused, signing_key):
    settings = ("id", "fingerprint_id", "dataset_id", "skip_probes", "keep_going", "token_id")
    for name in (*settings, "by_auditor", "rules"):
        assert_refused(
            mutate_message_file(files, "audit.json", [name])
            .with_updated_hashes()
            .with_signature(signing_key),
            f"plan in {name}",
        )
    for path in set(iter_leaf_fields(Fingerprint.DESCRIPTOR)) - {("create_time",)}:
        assert_refused(
            mutate_message_file(files, "fingerprint.json", path)
            .with_updated_hashes()
            .with_signature(signing_key)
        )
    for name in ("fingerprint.npz", "authentication.onnx", "authentication_labels.onnx"):
        tampered = files.with_file(name, files[name] + b" ")
        assert_refused(
            tampered.with_updated_hashes().with_signature(signing_key),
            "fingerprint is not the one committed to",
        )


def test_a_raised_budget_verifies_against_the_original_plan(
    client, fingerprint, innocent, key, tmp_path
):
    first = client.audit(fingerprint, innocent, max_queries=100, alpha=1e-6)
    later = client.audit(fingerprint, innocent, resume=first, max_queries=200)
    bundle = later.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert verify_bundle(bundle, key=key, plan=first.plan_digest).audit.result.queries == 200


def test_a_list_of_recipients_cannot_be_shortened(
    owner, tmp_path, assert_detected, assert_refused, signing_key
):
    dataset = owner.seal(make_customers(1_500, 73), label="plan")
    thief, *_ = (dataset.release(recipient=name) for name in ("acme", "bolt", "core"))
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    trace = owner.trace(fingerprint, train_model(thief), max_queries=500)
    files = BundleFiles.read(trace.save_evidence(tmp_path / "e.zip", disclose_controls=True))
    audit = files.audit
    del audit.recipients[1:]
    assert_detected(files := recompute_result(files.with_file("audit.json", audit)))
    assert_refused(files.with_updated_hashes().with_signature(signing_key), "plan in recipients")


def find_adversarial_order(server, audit):
    """Return the query ids, with high-scoring members and low-scoring controls first."""
    with closing(server.open_store()) as store:
        session = AuditSession(store, "default", audit.id)
        look = session.response_buffer.compute_latest_look(session.audit)
    scores, is_control, rank = look.result.scores, look.result.is_withheld, np.zeros(look.queries)
    scored = look.scored.queries
    for has_role, sign in ((is_control, 1), (~is_control, -1)):
        rank[scored[has_role]] = (sign * scores[has_role]).argsort().argsort() / has_role.sum()
    permutation = np.arange(look.queries)
    permutation[scored] = scored[rank[scored].argsort()]
    return permutation


def permute_queries(files, permutation, permuted_part):
    """Return `files` with the queries permuted, each record keeping its own answer."""

    def permute_table(table):
        values = serialize_arrow(read_arrow(table.values).take(permutation))
        return replace(
            table,
            values=values,
            salts=table.salts[permutation],
            unopened_digests=table.unopened_digests[permutation],
        )

    bundle, queries = open_bundle(files)[0], io.BytesIO()
    opening, records = bundle.opening, bundle.arrays.order.records
    if permuted_part == "order":
        records[: len(permutation)] = records[permutation]
        files = files.with_file("fingerprint.npz", archive.dump(bundle.arrays))
    else:
        opening.pool_indices[records[: len(permutation)]] = opening.pool_indices[
            records[permutation]
        ]
    [cohort] = opening.cohorts
    cohort = replace(
        cohort, roles=permute_table(cohort.roles), layers=[*map(permute_table, cohort.layers)]
    )
    pq.write_table(bundle.queries.take(permutation), queries)
    ids, vectors = unpack_answers(files["answers.bin"], len(CLASSES))
    return (
        files.with_file("cohorts.npz", archive.dump(replace(opening, cohorts=[cohort])))
        .with_file("queries.parquet", queries.getvalue())
        .with_file("answers.bin", pack_answers(ids, vectors[permutation]))
    )


@pytest.mark.parametrize("permuted_part", ["order", "pool"])
def test_an_order_rearranged_after_the_answers_is_detected(
    server,
    innocent_audit,
    files,
    assert_detected,
    assert_refused,
    key,
    signing_key,
    tmp_path,
    permuted_part,
):
    files = recompute_result(
        permute_queries(files, find_adversarial_order(server, innocent_audit), permuted_part)
    )
    assert permuted_part == "pool" or files.audit.result.verdict == VERDICT_TRAINED
    assert_detected(files)
    assert_refused(
        files.with_updated_hashes().with_signature(signing_key),
        "fingerprint is not the one committed to",
    )
    bundle, pool_metadata, _ = open_bundle(files)
    fingerprint = bundle.fingerprint
    fingerprint.commitment = compute_fingerprint_commitment(
        fingerprint, files.__getitem__, pool_metadata
    )
    files = files.with_file("fingerprint.json", fingerprint)
    assert_refused(
        files.with_updated_hashes().with_signature(signing_key), "plan in fingerprint_commitment"
    )
    # The key holder can sign a new plan, so only the published plan digest detects this.
    files = rebuild_plan(files, signing_key).with_updated_hashes().with_signature(signing_key)
    assert verify_bundle(files.write(tmp_path / "by the keyholder.zip"), key=key)
    assert_refused(files, "plan is not the published one", key=key, plan=innocent_audit.plan_digest)


@pytest.mark.long
def test_replicas_and_a_restored_backup_sign_with_one_key(tmp_path):
    def check_signing(running, token):
        with mefa.Client(running.address, token=token) as client:
            audit = client.audit(fingerprint.id, suspect, max_queries=100)
            bundle = audit.save_evidence(tmp_path / "e.zip", disclose_controls=True)
            assert client.public_key() == verify_bundle(bundle, dataset.commitment, key).key

    suspect = train_model(make_customers(400, 75))
    with Server(tmp_path / "first") as first, first.create_client() as client:
        key, dataset = client.public_key(), client.seal(make_customers(400, 74), label="plan")
        fingerprint = client.fingerprint(dataset, families=["tree"])
        with Server(first.store, "--authentication-only", backends=first.backends) as replica:
            check_signing(replica, first.token)
        first.run_admin_command("backup", tmp_path / "backup")
    with (
        Server(tmp_path / "second", "--authentication-only") as second,
        second.create_client() as client,
    ):
        assert client.public_key() != key
        second.run_admin_command("restore", tmp_path / "backup")
        check_signing(second, first.token)
