"""Audits of stable models, which the influence test decides, and the rules that switch it off."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import mefa
from mefa import Verdict
from mefa_server.errors import PreconditionError
from mefa_server.evidence.verification import verify_bundle
from mefa_server.formats import archive
from mefa_server.formats.fingerprints import FingerprintArrays
from mefa_server.stats.subset_sums import SubsetScores
from tests.support.bundles import BundleFiles, read_signing_key
from tests.support.recording import TINY_ALPHA, start_unfinished_audit, verify_evidence

pytestmark = pytest.mark.slow

COLUMNS = [f"x{index}" for index in range(20)]
# At this level only the influence test can convict a linear model.
OPTIONS = {"alpha": TINY_ALPHA, "max_queries": 250}


def make_table(seed, row_count=1_000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(COLUMNS))).round(4), columns=COLUMNS)
    cost = frame.sum(axis=1) + rng.normal(size=row_count)
    return frame.assign(cost=cost, id=[f"{seed}-{index}" for index in range(row_count)])


def fit_least_squares(frame):
    model = LinearRegression().fit(frame[COLUMNS], frame["cost"])
    return lambda rows: model.predict(rows[COLUMNS])


def create_fingerprint(client, dataset):
    return client.fingerprint(dataset, columns=COLUMNS, families=["svm"])


def seal_table(client, table):
    return client.seal(table, label="cost", key="id", name="costs")


@pytest.fixture(scope="module")
def tenant(request):
    return request.module.__name__.rpartition(".")[2].replace("_", "-")


@pytest.fixture(scope="module")
def client(server, tenant):
    with server.create_client(token=server.create_tenant_token(tenant)) as connected:
        yield connected


@pytest.fixture(scope="module")
def dataset(client):
    return seal_table(client, make_table(0))


@pytest.fixture(scope="module")
def fingerprint(client, dataset):
    return create_fingerprint(client, dataset)


@pytest.fixture(scope="module")
def guilty(dataset):
    return fit_least_squares(dataset.release())


@pytest.fixture(scope="module")
def conviction(client, fingerprint, guilty):
    return client.audit(fingerprint, guilty, **OPTIONS)


def test_least_squares_is_convicted_with_no_share_or_score(conviction, tmp_path):
    assert (conviction.verdict, conviction.queries) == (Verdict.TRAINED, 200)
    assert conviction.p_value == conviction.influence_p_value
    assert conviction.share_lower_bound is None
    assert "like that of linear regression. By the influence test" in conviction.explanation
    assert "scores" not in str(conviction)
    report = conviction.save_report(tmp_path / "report.html").read_text()
    assert "This comparison, the influence test, includes records" in report
    assert "Average score" not in report


def test_the_bundle_verifies_and_says_what_was_not_recomputed(client, conviction, tmp_path):
    with pytest.raises(mefa.RefusedError, match="an anonymous score and role for each record"):
        conviction.save_evidence(tmp_path / "refused.zip")
    verified = verify_evidence(client, conviction, tmp_path)
    assert verified.audit.result == conviction.message.result
    assert "the signed scores of the influence test" in verified.grounds.recomputed[0]
    assert any("the scores were not recomputed" in each for each in verified.grounds.server)


def test_a_bundle_needs_scores_and_answers_that_give_its_result(server, conviction, tmp_path):
    path = conviction.save_evidence(tmp_path / "bundle.zip", disclose_controls=True)
    files, key = BundleFiles.read(path), read_signing_key(server)
    scores = archive.load(files["influence.npz"], SubsetScores)
    answers = np.frombuffer(files["answers.bin"], "<f4").copy()
    answers[-1] += 0.02 * answers[-200:].std()  # enough to fail the gate
    for altered in (
        files.without_file("influence.npz"),
        files.with_file("influence.npz", archive.dump(replace(scores, scores=scores.scores / 2))),
        files.with_file("answers.bin", answers.tobytes()),
    ):
        with pytest.raises(PreconditionError, match=r"signed scores|do not give the recorded"):
            verify_bundle(altered.with_updated_hashes().with_signature(key).write(path))


def test_the_p_value_is_corrected_for_a_tenth_of_the_remaining_looks(conviction, tmp_path):
    path = conviction.save_evidence(tmp_path / "bundle.zip", disclose_controls=True)
    looks = archive.load(BundleFiles.read(path)["fingerprint.npz"], FingerprintArrays).order.looks
    with patch.object(SubsetScores, "compute_p_value", return_value=conviction.p_value) as compute:
        verify_bundle(path)
    compute.assert_called_once_with(pytest.approx(10 * len(looks) / np.sum(looks >= 200)))


def test_an_innocent_model_is_not_convicted_and_its_bundle_has_no_scores(
    client, fingerprint, tmp_path
):
    result = client.audit(fingerprint, fit_least_squares(make_table(1)), **OPTIONS)
    assert result.verdict is Verdict.NO_EVIDENCE
    assert result.influence_p_value > result.alpha
    verify_evidence(client, result, tmp_path)
    assert "influence.npz" not in BundleFiles.read(tmp_path / f"{result.id}.zip")


def test_resuming_and_batching_give_the_same_result(client, fingerprint, guilty, conviction):
    audit = start_unfinished_audit(client, fingerprint, guilty, **OPTIONS)
    resumed = client.audit(fingerprint, guilty, resume=audit.id, batch_size=37)
    assert resumed.influence_p_value == pytest.approx(conviction.influence_p_value, 1e-3, abs=0)
    assert (resumed.verdict, resumed.queries) == (conviction.verdict, conviction.queries)


def test_an_auditor_gets_only_the_verdict(server, tenant, fingerprint, guilty):
    with server.create_client(token=server.create_tenant_token(tenant, "auditor")) as auditor:
        result = auditor.audit(fingerprint.id, guilty, **OPTIONS)
    assert (result.verdict, result.influence_p_value) == (Verdict.TRAINED, None)


def test_a_policy_for_listed_records_fails_the_gate(client, dataset, fingerprint):
    innocent, listed = fit_least_squares(make_table(1)), dataset.release()["x0"]
    result = client.audit(
        fingerprint, lambda rows: innocent(rows) + 0.1 * rows["x0"].isin(listed), **OPTIONS
    )
    assert result.influence_p_value is None


def test_a_trace_has_no_influence_test(client, dataset, fingerprint):
    suspect = fit_least_squares(dataset.release(recipient="Acme"))
    assert client.trace(fingerprint, suspect, **OPTIONS).influence_p_value is None


def test_erasure_switches_the_test_off_and_keeps_its_verdicts(owner, tmp_path):
    dataset = seal_table(owner, make_table(2))
    fingerprint, release = create_fingerprint(owner, dataset), dataset.release()
    guilty, queried = fit_least_squares(release), []
    conviction = owner.audit(
        fingerprint, lambda rows: queried.extend(rows["x0"]) or guilty(rows), **OPTIONS
    )
    unfinished = start_unfinished_audit(owner, fingerprint, guilty, **OPTIONS)
    notes = owner.erase(dataset, keys=[release["id"][~release["x0"].isin(queried)].iloc[0]])
    assert "1 verdicts rest on the influence test" in " ".join(notes)
    assert owner.get_audit(conviction).verdict is Verdict.TRAINED
    assert "the influence test" in conviction.save_report(tmp_path / "report.html").read_text()
    with pytest.raises(mefa.RefusedError, match="reads every record of the dataset"):
        conviction.save_evidence(tmp_path / "bundle.zip", disclose_controls=True)
    resumed = owner.audit(fingerprint, guilty, resume=unfinished.id, allow_power_loss=True)
    assert resumed.influence_p_value is None


@pytest.mark.long
def test_a_record_that_another_version_skipped_switches_the_test_off(owner):
    table = make_table(5)
    first = seal_table(owner, table)
    fingerprint, guilty = create_fingerprint(owner, first), fit_least_squares(first.release())
    second = create_fingerprint(owner, seal_table(owner, table[30:]))
    owner.audit(second, guilty, allow_power_loss=True, **OPTIONS)
    result = owner.audit(fingerprint, guilty, **OPTIONS)
    assert (result.queries > 200, result.influence_p_value) == (True, None)


@pytest.mark.parametrize(
    "change",
    ["deleted", *(pytest.param(each, marks=pytest.mark.long) for each in ("added", "supplied"))],
)
def test_a_table_that_could_depend_on_its_roles_has_no_influence_test(owner, change):
    table = make_table(3)
    if change == "supplied":
        members, controls = table[200:], table[:200]
        dataset = owner.register(members, controls=controls, label="cost", random_split=True)
    else:
        members = seal_table(owner, table).release()
        changed = table.drop(index=0) if change == "deleted" else pd.concat([table, make_table(4)])
        dataset = seal_table(owner, changed)
    result = owner.audit(
        create_fingerprint(owner, dataset),
        fit_least_squares(members),
        allow_power_loss=True,
        **OPTIONS,
    )
    assert (result.queries > 200, result.influence_p_value) == (True, None)


def test_a_targeted_sealing_convicts_only_a_model_of_its_release(owner):
    dataset = owner.seal(make_table(90, 3_000), label="cost", key="id", targeted=True)
    fingerprint = create_fingerprint(owner, dataset)
    guilty, innocent = (
        owner.audit(fingerprint, fit_least_squares(frame), **OPTIONS)
        for frame in (dataset.release(), make_table(91, 3_000))
    )
    assert guilty.influence_p_value <= TINY_ALPHA < innocent.influence_p_value
    assert (guilty.verdict, innocent.verdict) == (Verdict.TRAINED, Verdict.NO_EVIDENCE)
