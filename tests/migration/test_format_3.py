"""A store and bundles of format 3 open unchanged, and new audits follow the current rules."""

import json
import zipfile

import pandas as pd
import pytest

import mefa
from mefa import Verdict
from mefa_server.evidence.verification import verify_bundle
from tests.support import language, photo_data
from tests.support.recording import RecordingSuspect, verify_evidence
from tests.support.released import suspects
from tests.support.released.stores import (
    ARCHIVES,
    KINDS,
    assert_contains,
    open_store,
    read_resources,
)
from tests.support.released.suspects import build_memorizer, guesser

ARCHIVE = ARCHIVES[3]
EXPECTED = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())
FINISHED_AUDITS = [name for name, audit in EXPECTED["audits"].items() if not audit["unanswered"]]


def get_id(kind, name):
    return EXPECTED[kind][name]["id"]


def read_release(directory, name):
    return pd.read_parquet(directory / f"release {name}.parquet")


def build_thief(directory, name):
    if name == "photos":
        return photo_data.build_photo_memorizer(photo_data.read_files(directory / "release photos"))
    release = read_release(directory, name)
    if name == "language":
        return language.BigramModel(release["text"], memory=0.6).score
    builders = {"regression": suspects.build_regressor, "text": suspects.build_text_classifier}
    return builders.get(name, build_memorizer)(release)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(extracted := tmp_path_factory.mktemp("format-3"))
    return extracted


@pytest.fixture(scope="module")
def connection(directory):
    with open_store(directory, EXPECTED["token"]) as client:
        yield client


@pytest.fixture(scope="module")
def resources(connection):
    """Every resource by id, before any test has changed the store."""
    return read_resources(connection)


@pytest.fixture(scope="module")
def owner(connection, resources):
    return connection


@pytest.mark.parametrize("kind", KINDS)
def test_resources_commitments_and_results_are_as_stored(resources, kind):
    for expected in EXPECTED[kind].values():
        assert_contains(resources[expected["id"]], expected)


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_releases_are_as_stored(owner, directory, tmp_path, name):
    dataset = owner.get_dataset(get_id("datasets", name))
    if name == "photos":
        expected = photo_data.read_files(directory / "release photos")
        assert photo_data.read_files(dataset.save_release(tmp_path / "photos")) == expected
    else:
        actual = pd.read_parquet(dataset.save_release(tmp_path / "release.parquet"))
        pd.testing.assert_frame_equal(actual, read_release(directory, name))


def test_a_recipient_gets_the_same_copy(owner, directory, tmp_path):
    dataset = owner.get_dataset(get_id("datasets", "keyed 1"))
    path = dataset.save_release(tmp_path / "copy.csv", recipient="acme")
    assert path.read_bytes() == (directory / "release acme.csv").read_bytes()


@pytest.mark.parametrize("name", FINISHED_AUDITS)
def test_a_stored_bundle_verifies(directory, name):
    audit = EXPECTED["audits"][name]
    [dataset] = (
        each for each in EXPECTED["datasets"].values() if each["id"] == audit["dataset_id"]
    )
    path = directory / f"evidence {name}.zip"
    verified = verify_bundle(path, dataset["commitment"], EXPECTED["public_key"])
    assert f"VERDICT_{Verdict(verified.audit.result.verdict).name}" == audit["result"]["verdict"]


@pytest.mark.parametrize("name", FINISHED_AUDITS)
def test_a_finished_audit_exports_a_bundle_that_verifies(owner, tmp_path, name):
    verified = verify_evidence(owner, owner.get_audit(get_id("audits", name)), tmp_path)
    assert verified.key == EXPECTED["public_key"]
    assert_contains(owner.get_audit(get_id("audits", name)).to_dict(), EXPECTED["audits"][name])


def test_the_unfinished_audit_resumes(owner, tmp_path):
    stored = EXPECTED["audits"]["unfinished"]
    audit = owner.audit(stored["fingerprint_id"], guesser, resume=stored["id"], name="guesser")
    assert (audit.verdict, audit.queries) == (Verdict.NO_EVIDENCE, stored["max_queries"])
    verify_evidence(owner, audit, tmp_path)


def test_the_queued_job_finishes(owner):
    fingerprint = owner.get_job(EXPECTED["queued"]).result()
    assert fingerprint.dataset_id == get_id("datasets", "groups")
    assert fingerprint.queries > 0


@pytest.mark.parametrize("name", [each for each in EXPECTED["fingerprints"] if each != "keyed 2"])
def test_a_stored_fingerprint_convicts_its_thief(owner, directory, tmp_path, name):
    fingerprint = owner.get_fingerprint(get_id("fingerprints", name))
    audit = owner.audit(fingerprint, build_thief(directory, name))
    assert audit.verdict is Verdict.TRAINED
    assert fingerprint.commitment == EXPECTED["fingerprints"][name]["commitment"]
    assert fingerprint.commitment in audit.message.plan.statement
    verify_evidence(owner, audit, tmp_path)


def test_a_stored_fingerprint_traces_its_thief(owner, directory, tmp_path):
    thief = build_memorizer(pd.read_csv(directory / "release acme.csv"))
    trace = owner.trace(get_id("fingerprints", "keyed 1"), thief, max_queries=2_000)
    assert (trace.verdict, trace.recipients) == (Verdict.TRAINED, ["acme"])
    verify_evidence(owner, trace, tmp_path)


def test_an_opt_out_is_no_longer_convicted_and_its_stored_result_stays(owner, directory):
    suspect = suspects.build_opt_out(read_release(directory, "keyed 1"))
    assert owner.audit(get_id("fingerprints", "keyed 1"), suspect).verdict is Verdict.SUSPECTED
    assert owner.get_audit(get_id("audits", "opt-out")).verdict is Verdict.TRAINED


def test_a_stored_fingerprint_sends_no_redacted_address(owner, directory, tmp_path):
    """Last, since its consent takes power from the fingerprint of version 1."""
    fingerprint = owner.get_fingerprint(get_id("fingerprints", "keyed 2"))
    suspect = RecordingSuspect(build_thief(directory, "keyed 2"))
    options = {"max_queries": 2_000, "stop_early": False}
    with pytest.raises(mefa.RefusedError, match="allow_power_loss=True"):
        owner.audit(fingerprint, suspect, **options)
    audit = owner.audit(fingerprint, suspect, allow_power_loss=True, **options)
    current_addresses = set(pd.read_csv(directory / "keyed 2.csv")["email"])
    assert set(suspect.queries["email"]) <= current_addresses - {"redacted"}
    assert audit.verdict is Verdict.TRAINED
    assert fingerprint.commitment == EXPECTED["fingerprints"]["keyed 2"]["commitment"]
    verify_evidence(owner, audit, tmp_path)
