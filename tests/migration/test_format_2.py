"""A store and bundles of format 2 open completely, with unchanged meaning."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa_server.errors import PreconditionError
from mefa_server.evidence.verification import verify_bundle
from tests.support.bundles import BundleFiles
from tests.support.data import make_customers
from tests.support.released.stores import (
    FORMAT_2_ARCHIVE,
    FORMAT_2_EXPECTED,
    KINDS,
    assert_contains,
    get_stored_id,
    open_store,
    read_resources,
)
from tests.support.released.suspects import build_memorizer, guesser
from tests.support.servers import CLUSTER, Server, run_cli

pytestmark = pytest.mark.slow

BUNDLES = list(FORMAT_2_EXPECTED["verifies"])


def get_expected_result(audit):
    return {
        k: v for k, v in FORMAT_2_EXPECTED["audits"][audit]["result"].items() if k != "explanation"
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with zipfile.ZipFile(FORMAT_2_ARCHIVE) as archive:
        archive.extractall(unpacked := tmp_path_factory.mktemp("released"))
    return unpacked


@pytest.fixture(scope="module")
def owner(directory):
    with open_store(directory, FORMAT_2_EXPECTED["token"]) as client:
        yield client


@pytest.fixture(scope="module")
def resources(owner):
    """Every resource, before any test has added to the store."""
    return read_resources(owner)


@pytest.mark.parametrize("kind", KINDS)
def test_resources_commitments_and_results_are_as_stored(resources, kind):
    for expected in FORMAT_2_EXPECTED[kind].values():
        assert_contains(resources[expected["id"]], expected)


@pytest.mark.parametrize("name", FORMAT_2_EXPECTED["datasets"])
def test_releases_are_as_stored(owner, directory, tmp_path, name):
    dataset = owner.get_dataset(get_stored_id("datasets", name))
    if dataset.is_array:
        before = np.load(directory / f"release {name}.npz")
        assert all(map(np.array_equal, dataset.release(), (before["x"], before["y"]), strict=True))
    else:
        paths = dataset.save_release(tmp_path / "r.parquet"), directory / f"release {name}.parquet"
        pd.testing.assert_frame_equal(*map(pd.read_parquet, paths))


def test_a_recipient_gets_the_same_copy(owner, directory, tmp_path):
    dataset = owner.get_dataset(get_stored_id("datasets", "sealed"))
    paths = (
        dataset.save_release(tmp_path / "r.csv", recipient="Acme"),
        directory / "release acme.csv",
    )
    pd.testing.assert_frame_equal(*map(pd.read_csv, paths))


def test_an_unfinished_audit_resumes_to_the_result_of_an_uninterrupted_one(resources, owner):
    batch_sizes, before = [], FORMAT_2_EXPECTED["audits"]["unfinished"]
    resumed = owner.audit(
        before["fingerprint_id"],
        lambda rows: batch_sizes.append(len(rows)) or guesser(rows),
        resume=before["id"],
        name="guesser",
    )
    assert batch_sizes[0] == 16  # confirmation queries, as the audit has no suspect key
    assert sum(batch_sizes[1:]) == 250 - before["answered"] > 0
    assert_contains(resumed.to_dict()["result"], get_expected_result("innocent"), rel=0.02)
    assert resumed.difference_p_value is not None  # only the current rules compute it


def test_a_watch_of_an_earlier_version_becomes_a_monitor(resources, owner):
    rounds = owner.watch(
        get_stored_id("fingerprints", "sealed"), guesser, every=0, name="watched", max_queries=100
    )
    assert next(rounds).alpha == pytest.approx(0.001 / 50)


@pytest.mark.parametrize(
    ("name", "call", "fingerprint", "copy", "budget"),
    [
        ("convicted", "audit", "sealed", "release sealed.parquet", 1_000),
        ("trace", "trace", "sealed", "release acme.csv", 2_000),
        ("registered", "audit", "registered", "release registered.parquet", 1_000),
        ("no controls", "audit", "no controls", "release no controls.parquet", 1_000),
    ],
)
def test_a_stored_fingerprint_gives_the_same_verdict_again(
    resources, owner, directory, name, call, fingerprint, copy, budget
):
    thief = build_memorizer(
        (pd.read_csv if copy.endswith(".csv") else pd.read_parquet)(directory / copy)
    )
    again = getattr(owner, call)(
        get_stored_id("fingerprints", fingerprint), thief, max_queries=budget
    )
    expected = {key: get_expected_result(name)[key] for key in ("verdict", "basis")}
    if name == "convicted":  # an earlier audit sent its members without controls
        expected |= {"verdict": "VERDICT_SUSPECTED", "basis": "BASIS_SHOWN_MEMBERS"}
    assert_contains(again.to_dict()["result"], expected)
    assert (
        again.queries <= 2 * get_expected_result(name)["queries"]
    )  # the order now includes easy records
    assert again.recipients == [
        each["name"] for each in get_expected_result(name).get("recipients", [])
    ]


@pytest.mark.parametrize("name", ["paper", "ownership"])
def test_a_stored_fingerprint_without_controls_refuses_new_audits(resources, owner, name):
    with pytest.raises(mefa.RefusedError, match=r"members alone.*Build it again"):
        owner.audit(get_stored_id("fingerprints", name), guesser)


@pytest.mark.skipif(CLUSTER, reason="the migration must run in the server, which is patched")
def test_a_stored_fingerprint_with_rare_values_refuses_new_audits(tmp_path):
    zipfile.ZipFile(FORMAT_2_ARCHIVE).extractall(tmp_path)
    rare_values_prelude = "import mefa_server.pools.masking as m; m._MAX_EXPECTED_LEAKS = -1"
    with (
        Server(tmp_path / "store", "--authentication-only", prelude=rare_values_prelude) as server,
        mefa.Client(server.address, token=FORMAT_2_EXPECTED["token"]) as client,
    ):
        with pytest.raises(mefa.RefusedError, match=r"rare values.*Build it again"):
            client.audit(get_stored_id("fingerprints", "registered"), guesser)
        assert client.audit(get_stored_id("fingerprints", "no controls"), guesser).queries


def test_only_stored_results_that_would_now_differ_are_marked(resources):
    def get_notes(name):
        return resources[get_stored_id("audits", name)]["result"].get("notes", [])

    assert not get_notes("convicted") + get_notes("registered") + get_notes("trace")
    assert "were reference models" in get_notes("innocent")[0]


def test_a_new_fingerprint_queries_the_stored_lineup_and_discloses_no_more(
    resources, owner, directory
):
    dataset, sent_batches = FORMAT_2_EXPECTED["datasets"]["sealed"], []
    owner.audit(
        owner.fingerprint(dataset["id"], families=["forest"]),
        lambda rows: sent_batches.append(rows) or guesser(rows),
        alpha=1e-7,
    )
    with zipfile.ZipFile(directory / "evidence all asked.zip") as bundle:
        before = pd.read_parquet(io.BytesIO(bundle.read("queries.parquet")))
    assert set(pd.concat(sent_batches)["a"]) <= set(before["a"])
    assert len(before) - len(pd.concat(sent_batches)) <= 24  # unused probes
    assert owner.get_dataset(dataset["id"]).disclosed_records == int(dataset["disclosed_records"])


def test_a_queued_job_finishes(owner):
    assert owner.get_job(FORMAT_2_EXPECTED["queued"]).result().queries > 0


def test_an_evaluation_keeps_its_files(owner):
    evaluation = owner.get_evaluation(get_stored_id("evaluations", "sealed"))
    assert all(map(evaluation.download, evaluation.files))
    assert len(evaluation.to_frame()) == 8
    assert b"run it again" in evaluation.download("report.html")


@pytest.mark.parametrize("name", BUNDLES)
def test_an_exported_bundle_verifies(directory, name):
    audit = FORMAT_2_EXPECTED["audits"][name]
    [dataset] = [
        d for d in FORMAT_2_EXPECTED["datasets"].values() if d["id"] == audit["dataset_id"]
    ]
    verified = verify_bundle(directory / f"evidence {name}.zip", dataset["commitment"])
    assert (
        f"VERDICT_{mefa.Verdict(verified.audit.result.verdict).name}" == audit["result"]["verdict"]
    )


@pytest.mark.parametrize("name", BUNDLES)
def test_a_stored_audit_exports_a_bundle_that_verifies(resources, owner, tmp_path, name):
    audit = owner.get_audit(get_stored_id("audits", name))
    bundle = audit.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    published = resources[audit.message.dataset_id]["commitment"]
    verified = verify_bundle(bundle, published, owner.public_key())
    assert verified.audit.result.verdict == audit.message.result.verdict
    [missing_fact] = verified.grounds.not_shown
    assert "has no plan" in missing_fact


def test_an_exported_bundle_is_reported_as_unsigned_and_without_a_plan(directory):
    bundle = directory / "evidence all asked.zip"
    output = run_cli("verify", bundle).stdout
    assert output.startswith("Verified, but unsigned")
    assert "has no plan" in output
    assert "On the server's signature" not in output
    for option in ("--key", "--plan"):
        assert run_cli("verify", bundle, option, "0" * 64, check=False).returncode == 1


def test_an_unsigned_bundle_cannot_claim_an_alpha_that_no_server_allows(directory, tmp_path):
    files = BundleFiles.read(directory / "evidence all asked.zip")
    audit = files.audit
    audit.alpha = 1
    with pytest.raises(PreconditionError, match="alpha of 1 is not"):
        verify_bundle(
            files.with_file("audit.json", audit)
            .with_updated_hashes()
            .write(tmp_path / "doctored.zip")
        )


def test_a_new_audit_of_a_stored_fingerprint_is_signed_though_its_commitment_names_no_key(
    resources, owner, tmp_path
):
    fingerprint = owner.get_fingerprint(get_stored_id("fingerprints", "sealed"))
    key = owner.public_key()
    audit = owner.audit(fingerprint, guesser, max_queries=100)
    bundle = audit.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert fingerprint.commitment is None
    assert not verify_bundle(bundle, key=key, plan=audit.plan_digest).grounds.not_shown
    published = resources[fingerprint.dataset_id]["commitment"]
    assert "merely the bundle's own" in verify_bundle(bundle, published).grounds.server[0]
    stripped = (
        BundleFiles.read(bundle).without_file("manifest.sig").write(tmp_path / "stripped.zip")
    )
    with pytest.raises(PreconditionError, match="unsigned"):
        verify_bundle(stripped, key=key)
    grounds = verify_bundle(stripped).grounds
    assert not grounds.server
    assert grounds.not_shown[0].startswith("The bundle is unsigned")


def test_a_bundle_that_cannot_prove_its_share_gets_a_note(directory):
    [note] = verify_bundle(directory / "evidence kept going.zip").notes
    assert "cannot show that at least" in note
    assert not verify_bundle(directory / "evidence all asked.zip").notes


def test_conflicting_roles_get_a_note_and_later_versions_withhold_both_sets(
    resources, owner, directory
):
    once, twice = (
        owner.get_dataset(get_stored_id("datasets", f"sealed {n}")) for n in ("once", "twice")
    )
    first_release, second_release = (set(each.release()["a"]) for each in (once, twice))
    for one, other in ((once, twice), (twice, once)):
        assert (
            f"{len(first_release ^ second_release)} of its records have the other role"
            in one.notes[-1]
        )
        assert other.id in one.notes[-1]
    grown = pd.concat([pd.read_parquet(directory / "twice.parquet"), make_customers(100, 105)])
    third = owner.seal(grown, name="twice", new_records=True)
    assert (once.version, twice.version, third.version, third.kept) == (1, 2, 3, 200)
    assert (
        set(third.release()["a"]) & (first_release | second_release)
        == first_release & second_release
    )


def test_stored_records_are_linked_when_they_are_sealed_again(resources, owner, directory):
    old = owner.get_dataset(get_stored_id("datasets", "sealed"))
    assert owner.seal(directory / "customers.csv", label="plan", exclude=["email"]).id == old.id
    assert owner.seal(directory / "arrays.npz").id == get_stored_id("datasets", "array")
    table = pd.read_csv(directory / "customers.csv")
    more = make_customers(300, 106).assign(email="new@example.org")
    new = owner.seal(pd.concat([more, table[::-1]]), name="customers.csv", new_records=True)
    assert (new.version, new.kept, new.added, new.gone) == (2, 1_200, 300, 0)
    assert (new.recipients, new.disclosed_records) == (old.recipients, old.disclosed_records)
    copy = new.release(recipient="ACME")
    assert set(copy["email"]) - {"new@example.org"} == set(
        pd.read_csv(directory / "release acme.csv")["email"]
    )
    fingerprint = owner.fingerprint(new, families=["tree", "lr_l2"])
    assert owner.trace(fingerprint, build_memorizer(copy), max_queries=2_000).recipients == ["acme"]


def test_a_fingerprint_of_another_label_opens_the_commitment_to_all_columns(
    resources, owner, tmp_path
):
    dataset = owner.get_dataset(get_stored_id("datasets", "registered"))
    fingerprint = owner.fingerprint(
        dataset, label="active", columns=["a", "joined"], families=["tree"]
    )
    audit = owner.audit(fingerprint, lambda rows: rows["a"] > 0, probes=False, alpha=1e-7)
    bundle = audit.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert audit.basis is mefa.Basis.DECLARED
    assert verify_bundle(bundle).commitment == dataset.message.commitment_to_all_columns
