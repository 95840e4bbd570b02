"""Targeted sealing withholds few records, among those that training exposes most."""

import grpc
import numpy as np
import pandas as pd
import pytest

import mefa
from mefa.v1.fingerprints_pb2 import SealDatasetRequest, SealDatasetResponse
from mefa_server.evidence.verification import verify_bundle
from tests.support.api import invoke_rpc
from tests.support.data import FAMILIES, is_among, make_customers, make_spending, train_model
from tests.support.photo_data import make_photos, read_files, write_files
from tests.support.recording import TINY_ALPHA, RecordingSuspect
from tests.support.texts import make_reviews, train_bag_of_words

pytestmark = pytest.mark.slow

ROW_COUNT = 4_000


@pytest.fixture(scope="module")
def tenant(server):
    with server.create_tenant_client() as connected:
        yield connected


@pytest.fixture(scope="module")
def table():
    return make_customers(ROW_COUNT, 80)


@pytest.fixture(scope="module")
def dataset(tenant, table):
    return tenant.seal(table, label="plan", name="customers", targeted=True)


@pytest.fixture(scope="module")
def fingerprint(tenant, dataset):
    return tenant.fingerprint(dataset, families=FAMILIES)


def test_three_percent_are_withheld_among_the_hard_records(tenant, table, dataset, innocent):
    controls = table[~is_among(table, dataset.release())]
    assert len(controls) == dataset.controls == 0.03 * ROW_COUNT
    accuracies = [
        innocent.score(each.drop(columns="plan"), each["plan"]) for each in (controls, table)
    ]
    assert accuracies[0] < accuracies[1] - 0.15
    assert tenant.seal(table, targeted=True).id == tenant.seal(table).id == dataset.id
    with pytest.raises(mefa.RefusedError, match="`targeted`"):
        tenant.seal(table, targeted=False)


def test_an_audit_convicts_and_its_evidence_verifies(
    tenant, dataset, fingerprint, innocent, tmp_path
):
    result = tenant.audit(fingerprint, train_model(dataset.release()))
    assert result.verdict == "TRAINED"
    assert fingerprint.forecast["forest"].queries
    bundle = result.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert verify_bundle(bundle, dataset.commitment).audit.result == result.message.result
    assert "drew among those" in result.save_report(tmp_path / "report.html").read_text()
    cleared = tenant.audit(fingerprint, innocent, alpha=TINY_ALPHA)
    assert (cleared.verdict, cleared.queries) == ("NO_EVIDENCE", 3 * dataset.controls)
    with pytest.raises(mefa.RefusedError, match="probes"):
        tenant.audit(fingerprint, lambda rows: np.roll(innocent.predict_proba(rows), 1, axis=1))


def test_copies_omit_only_queried_records_and_are_traced(tenant, table, dataset, fingerprint):
    copies = {name: dataset.release(recipient=name) for name in ("acme", "globex", "initech")}
    suspect = RecordingSuspect(train_model(copies["globex"]).predict_proba)
    assert tenant.trace(fingerprint, suspect).recipients == ["globex"]
    assert tenant.trace_file(dataset, copies["acme"][:2_500], alpha=1e-7).recipients == ["acme"]
    assert 400 < tenant.trace_file(dataset, copies["acme"][:50]).rows_needed < 900
    for copy in copies.values():
        missing = table[~is_among(table, copy)]
        assert 0.03 < len(missing) / ROW_COUNT < 0.055
        assert is_among(missing, suspect.queries).all()


def test_versions_inherit_the_design_and_can_mix_it_with_the_uniform_one(owner):
    table = make_customers(2_000, 81).assign(customer=np.arange(2_000) // 2)
    options = {"label": "plan", "group": "customer", "name": "orders"}
    first = owner.seal(table[:1_000], withhold=0.1, **options)
    assert owner.seal(table[:1_000], targeted=True, **options).id == first.id  # a redraw
    earlier = owner.get_dataset(first).release()
    assert len(earlier) == 970
    versions = [owner.seal(table[:size], **options) for size in (1_002, 1_602)]
    assert versions[1].controls - versions[0].controls in (16, 18, 20)
    last = owner.seal(table, targeted=False, withhold=0.2, **options)
    release = last.release()
    assert release["customer"].value_counts().eq(2).all()
    pd.testing.assert_frame_equal(release[:970], earlier)
    copies = [last.release(recipient=name) for name in "ab"]
    fingerprint = owner.fingerprint(last, families=FAMILIES)
    model = train_model(copies[0].drop(columns="customer"))
    assert owner.audit(fingerprint, model).verdict == "TRAINED"
    assert "b" not in owner.trace(fingerprint, model, alpha=TINY_ALPHA).recipients


def test_texts_photos_and_quantities_are_targeted(owner, tmp_path):
    texts = owner.seal(make_reviews(2_000, 82), label="mood", targeted=True)
    result = owner.audit(owner.fingerprint(texts), train_bag_of_words(texts.release()))
    assert (texts.controls, result.verdict) == (60, "TRAINED")
    assert owner.seal(make_spending(600, 83), label="spend", targeted=True).controls == 18
    directory = write_files(tmp_path / "photos", make_photos(200, 84, size=(24, 24)))
    photos = owner.seal(directory, withhold=0.05, targeted=True)
    assert len(read_files(photos.save_release(tmp_path / "release"))) == 190


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (600, {}, "needs a `label`"),
        (600, {"label": "plan", "withhold": 0.4}, "under a third"),
        (200, {"label": "plan"}, "6 would be controls"),
    ],
)
def test_unsuitable_options_are_refused_without_a_job(owner, row_count, options, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        owner.seal(make_customers(row_count, 85), targeted=True, **options)
    assert not owner.list_jobs() + owner.list_datasets()


def test_a_retried_request_returns_the_same_job(server):
    contents, token = (
        make_customers(400, 86).to_csv(index=False).encode(),
        server.create_tenant_token(),
    )
    source = {"format": "FILE_FORMAT_DELIMITED", "label_name": "plan"}
    header = {"request_id": "once", "source": source, "size": len(contents), "targeted": True}
    requests = [SealDatasetRequest(header=header), SealDatasetRequest(chunk=contents)]
    with grpc.insecure_channel(server.address) as channel:
        replies = [invoke_rpc(channel, "SealDataset", requests, token)[1] for _ in range(2)]
    (job_id,) = {SealDatasetResponse.FromString(reply).job.id for reply in replies}
    with mefa.Client(server.address, token=token) as client:
        assert client.get_job(job_id).result().controls == 12
