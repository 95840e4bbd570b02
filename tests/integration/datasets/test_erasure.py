"""`erase` removes records' values from every version and derived file, and keeps their roles."""

import io
import struct
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa import Verdict
from tests.support.data import CLASSES, FAMILIES, make_customers
from tests.support.recording import RecordingSuspect, start_unfinished_audit, verify_evidence
from tests.support.released.suspects import build_memorizer, guesser
from tests.support.servers import CLUSTER, Server, run_cli

pytestmark = pytest.mark.slow

FULL_BUDGET = {"max_queries": 250, "stop_early": False}
ERASED_PER_ROLE = 3
UNIQUE_BADGE_COUNT = 99  # the server stores a column with over 100 categories as text


def build_table(row_count, seed):
    """Return a keyed table with a unique `remark` and `balance` in each row."""
    table, rng = make_customers(row_count, seed), np.random.default_rng([seed, 1])
    badges = [f"badge-{rng.bytes(6).hex()}" for _ in range(UNIQUE_BADGE_COUNT)]
    return table.assign(
        id=[f"C{index:05}" for index in range(row_count)],
        remark=[f"remark-{rng.bytes(6).hex()}" for _ in range(row_count)],
        badge=pd.Categorical(badges + ["standard"] * (row_count - UNIQUE_BADGE_COUNT)),
        balance=rng.uniform(1_000, 9_000, row_count).round(6),
    )


def get_unique_badges(rows):
    return set(rows["badge"]) - {"standard"}


def find_stored_values(store, rows):
    """Return the paths under `store`, by each unique value of `rows` that they contain."""
    patterns = [text.encode() for text in (*rows["remark"], *get_unique_badges(rows))]
    patterns += [repr(number).encode() for number in rows["balance"]]
    patterns += [struct.pack("<d", number) for number in rows["balance"]]
    matches = {}
    for path in (each for each in store.rglob("*") if each.is_file()):
        try:
            contents = [path.read_bytes()]
        except FileNotFoundError:  # a temporary file of the running server
            continue
        if contents[0].startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(contents[0])) as archive:
                contents += map(archive.read, archive.namelist())
        for pattern in (each for each in patterns if any(each in part for part in contents)):
            matches.setdefault(pattern, []).append(str(path.relative_to(store)))
    return matches


def export_table(dataset, path):
    dataset.export(path, disclose_controls=True)
    return pd.read_csv(path, dtype=str) if path.suffix == ".csv" else pd.read_parquet(path)


def read_outputs(dataset, directory):
    """Return the version's releases and exports, by kind."""
    directory.mkdir()
    return {
        "release": dataset.release(),
        "copy": dataset.release(recipient="acme"),
        "release.csv": pd.read_csv(dataset.save_release(directory / "release.csv"), dtype=str),
        "export.csv": export_table(dataset, directory / "export.csv"),
        "export.parquet": export_table(dataset, directory / "export.parquet"),
    }


@pytest.fixture(scope="module")
def erasure_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("erasure") / "store") as running:
        yield running


@pytest.fixture(scope="module")
def erasure(erasure_server, tmp_path_factory):
    """Two versions and their derived resources, after members and controls were erased."""
    directory, table = tmp_path_factory.mktemp("outputs"), build_table(1_100, 300)
    # The CSV release must keep the trailing zeros.
    table[:1_000].to_csv(directory / "source.csv", index=False, float_format="%.7f")
    with erasure_server.create_tenant_client() as client:
        first = client.seal(
            directory / "source.csv", label="plan", key="id", name="accounts", withhold=0.25
        )
        versions = [first, client.seal(table, name="accounts")]
        outputs = [read_outputs(each, directory / str(each.version)) for each in versions]
        fingerprint = client.fingerprint(versions[1], families=FAMILIES)
        evaluation = client.evaluate_privacy(
            first, epsilons=[4], model="logistic", epochs=1, shadow_models=2, fingerprint=False
        )
        release = outputs[1]["release"]
        thief = build_memorizer(release)
        offline = client.write_queries(fingerprint, directory / "queries.csv", **FULL_BUDGET)
        queries = pd.read_csv(directory / "queries.csv", index_col="query_id")
        candidates = table[:1_000][table["remark"][:1_000].isin(queries["remark"][100:])]
        is_member = candidates["id"].isin(release["id"])
        rows = candidates.groupby(is_member).head(ERASED_PER_ROLE)  # unique badges come first
        state = SimpleNamespace(
            client=client,
            table=table,
            versions=versions,
            outputs=outputs,
            fingerprint=fingerprint,
            evaluation=evaluation,
            thief=thief,
            rows=rows,
            offline=offline,
            offline_queries=queries,
            short_audit=client.audit(fingerprint, thief, max_queries=80),
            long_audit=client.audit(fingerprint, thief, **FULL_BUDGET),
            unfinished=start_unfinished_audit(client, fingerprint, thief, **FULL_BUDGET),
            matches_before=find_stored_values(erasure_server.store, rows),
        )
        state.notes = client.erase(first, keys=list(rows["id"]))
        state.matches_after = find_stored_values(erasure_server.store, rows)
        yield state


@pytest.fixture
def small_tenant(erasure_server):
    """A tenant with one small keyed dataset."""
    token, table = erasure_server.create_tenant_token(), build_table(200, 301)
    with mefa.Client(erasure_server.address, token=token) as client:
        dataset = client.seal(table, label="plan", key="id", name="small", withhold=0.25)
        yield SimpleNamespace(client=client, dataset=dataset, table=table, token=token)


def count_erased_rows(small_tenant):
    return small_tenant.client.get_dataset(small_tenant.dataset.id).message.erased_rows


def assert_not_sent(suspect, rows):
    assert not set(suspect.queries["remark"]) & set(rows["remark"])
    assert suspect.queries["remark"].notna().all()
    for batch in suspect.batches:
        assert not set(pd.Categorical(batch["badge"]).categories) & get_unique_badges(rows)


@pytest.mark.skipif(CLUSTER, reason="the files are in an object store")
def test_no_file_of_the_store_contains_an_erased_value(erasure):
    assert len(erasure.matches_before) > 2 * len(erasure.rows)
    assert get_unique_badges(erasure.rows)
    assert erasure.matches_after == {}


@pytest.mark.parametrize("index", [0, 1])
def test_releases_and_exports_lack_the_rows_and_are_otherwise_unchanged(erasure, tmp_path, index):
    dataset = erasure.client.get_dataset(erasure.versions[index].id)
    for kind, actual in read_outputs(dataset, tmp_path / "outputs").items():
        before = erasure.outputs[index][kind]
        expected = before[~before["id"].isin(erasure.rows["id"])].reset_index(drop=True)
        assert list(map(str, actual.dtypes)) == list(map(str, before.dtypes)), kind
        pd.testing.assert_frame_equal(actual, expected, check_categorical=False, obj=kind)
        categories = actual["badge"].astype("category").cat.categories
        assert not set(categories) & get_unique_badges(erasure.rows), kind


def test_counts_exclude_the_erased_rows(erasure):
    for before in erasure.versions:
        after = erasure.client.get_dataset(before.id)
        assert after.members == before.members - ERASED_PER_ROLE
        assert after.controls == before.controls - ERASED_PER_ROLE
        assert after.message.erased_rows == 2 * ERASED_PER_ROLE
        assert after.commitment == before.commitment
    assert "6 records go from 2 versions" in erasure.notes[0]


def test_the_existing_fingerprint_skips_the_records_and_convicts(erasure, tmp_path):
    suspect = RecordingSuspect(erasure.thief)
    audit = erasure.client.audit(erasure.fingerprint, suspect, **FULL_BUDGET)
    assert audit.verdict is Verdict.TRAINED
    assert len(suspect.queries) == audit.queries - len(erasure.rows)
    assert_not_sent(suspect, erasure.rows)
    assert any(note.startswith("6 records counted against") for note in audit.notes)
    verify_evidence(erasure.client, audit, tmp_path)


def test_the_existing_fingerprint_does_not_convict_an_innocent_model(erasure):
    audit = erasure.client.audit(erasure.fingerprint, guesser, alpha=1e-7, **FULL_BUDGET)
    assert audit.verdict is Verdict.NO_EVIDENCE


def test_an_unfinished_audit_resumes_without_the_records(erasure, tmp_path):
    suspect = RecordingSuspect(erasure.thief)
    audit = erasure.client.audit(erasure.fingerprint, suspect, resume=erasure.unfinished)
    assert (audit.verdict, audit.queries) == (Verdict.TRAINED, erasure.long_audit.queries)
    assert_not_sent(suspect, erasure.rows)
    verify_evidence(erasure.client, audit, tmp_path)


def test_an_offline_audit_ignores_answers_on_the_records(erasure, tmp_path):
    client, queries = erasure.client, erasure.offline_queries
    client.write_queries(erasure.fingerprint, tmp_path / "queries.csv", resume=erasure.offline)
    rewritten = pd.read_csv(tmp_path / "queries.csv")
    assert set(rewritten["remark"]) == set(queries["remark"]) - set(erasure.rows["remark"])
    pd.DataFrame(erasure.thief(queries), queries.index, CLASSES).to_csv(tmp_path / "answers.csv")
    audit = client.read_answers(erasure.offline, tmp_path / "answers.csv")
    assert audit.verdict is Verdict.TRAINED
    assert audit.message.answered == len(rewritten)
    verify_evidence(client, audit, tmp_path)


def test_a_new_fingerprint_skips_the_records_and_convicts(erasure, tmp_path):
    fingerprint = erasure.client.fingerprint(erasure.versions[0], families=FAMILIES)
    suspect = RecordingSuspect(erasure.thief)
    audit = erasure.client.audit(fingerprint, suspect, stop_early=False, max_queries=1_000)
    assert audit.verdict is Verdict.TRAINED
    assert_not_sent(suspect, erasure.rows)
    verify_evidence(erasure.client, audit, tmp_path)


def test_an_audit_that_sent_a_record_keeps_its_result_and_refuses_to_export(erasure, tmp_path):
    audit = erasure.client.get_audit(erasure.long_audit.id)
    assert audit.message.result == erasure.long_audit.message.result
    assert "TRAINED" in audit.save_report(tmp_path / "report.html").read_text()
    with pytest.raises(mefa.RefusedError, match=r"6 of the records .* have since been erased"):
        audit.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)


def test_an_audit_that_sent_no_erased_record_still_exports(erasure, tmp_path):
    audit = erasure.client.get_audit(erasure.short_audit.id)
    assert audit.message.result == erasure.short_audit.message.result
    verify_evidence(erasure.client, audit, tmp_path)


def test_models_that_were_trained_on_the_records_cannot_be_downloaded(erasure):
    evaluation = erasure.client.get_evaluation(erasure.evaluation.id)
    assert evaluation.download("report.html")
    with pytest.raises(mefa.RefusedError, match="since been erased"):
        evaluation.download("target_inf.onnx")
    reference = next(name for name in erasure.fingerprint.files if "reference" in name)
    with pytest.raises(mefa.RefusedError, match="since been erased"):
        erasure.fingerprint.download(reference)


def test_an_erased_control_that_is_sealed_again_is_not_released(small_tenant):
    released = set(small_tenant.dataset.release()["id"])
    controls = sorted(set(small_tenant.table["id"]) - released)
    small_tenant.client.erase(small_tenant.dataset, controls[:20])
    for table in (
        small_tenant.table,
        small_tenant.table.assign(visits=small_tenant.table["visits"] + 1),
    ):
        assert set(small_tenant.client.seal(table, name="small").release()["id"]) == released


def test_an_open_stream_stops_listing_the_categories_of_erased_records(small_tenant):
    fingerprint = small_tenant.client.fingerprint(small_tenant.dataset, families=["tree", "lr_l2"])

    def erase_in_first_batch(rows):
        if len(suspect.batches) == 1:
            small_tenant.client.erase(small_tenant.dataset, list(small_tenant.table["id"][:5]))
        return guesser(rows)

    suspect = RecordingSuspect(erase_in_first_batch)
    small_tenant.client.audit(fingerprint, suspect, **FULL_BUDGET)
    first, last = (set(suspect.batches[index]["badge"].cat.categories) for index in (0, -1))
    assert first - last == set(small_tenant.table["badge"][:5])


def test_an_unknown_key_erases_nothing(small_tenant):
    with pytest.raises(mefa.NotFoundError, match=r"C99999.*Nothing was erased"):
        small_tenant.client.erase(small_tenant.dataset, ["C00001", "C99999"])
    assert count_erased_rows(small_tenant) == 0


def test_a_dataset_without_a_key_is_refused(small_tenant):
    dataset = small_tenant.client.seal(make_customers(200, 302), label="plan", new_records=True)
    with pytest.raises(mefa.RefusedError, match="has no `key`"):
        small_tenant.client.erase(dataset, ["C00001"])


def test_a_dry_run_returns_the_notes_and_erases_nothing(small_tenant, tmp_path):
    notes = small_tenant.client.erase(small_tenant.dataset, ["C00001"], dry_run=True)
    assert count_erased_rows(small_tenant) == 0
    assert len(export_table(small_tenant.dataset, tmp_path / "export.parquet")) == len(
        small_tenant.table
    )
    assert small_tenant.client.erase(small_tenant.dataset, ["C00001"]) == notes


def test_erasing_twice_counts_each_record_once(small_tenant, tmp_path):
    for keys in (["C00001", "C00002"], ["C00001", "C00002"], ["C00002", "C00003", "C00003"]):
        small_tenant.client.erase(small_tenant.dataset, keys)
    assert count_erased_rows(small_tenant) == 3
    exported = export_table(small_tenant.dataset, tmp_path / "export.parquet")
    assert set(small_tenant.table["id"]) - set(exported["id"]) == {"C00001", "C00002", "C00003"}


def test_an_auditor_cannot_erase(erasure_server):
    with mefa.Client(
        erasure_server.address, token=erasure_server.create_tenant_token("guarded")
    ) as owner:
        dataset = owner.seal(build_table(200, 303), label="plan", key="id")
        token = erasure_server.create_tenant_token("guarded", "auditor")
        with (
            mefa.Client(erasure_server.address, token=token) as auditor,
            pytest.raises(mefa.AccessError),
        ):
            auditor.erase(dataset.id, ["C00001"])
        assert owner.get_dataset(dataset.id).message.erased_rows == 0


def test_the_command_erases_only_after_confirmation(erasure_server, small_tenant, tmp_path):
    env = {"MEFA_SERVER": erasure_server.address, "MEFA_TOKEN": small_tenant.token}
    declined = run_cli("erase", "small", "C00001", env=env, stdin_text="n\n", check=False)
    assert "1 records go from 1 versions" in declined.stdout + declined.stderr
    assert (declined.returncode, count_erased_rows(small_tenant)) == (1, 0)
    run_cli("erase", "small", "C00001", env=env, stdin_text="y\n")
    assert count_erased_rows(small_tenant) == 1
    (key_file := tmp_path / "keys.txt").write_text("C00002\n\n C00003 \n")
    run_cli("erase", "small", "C00004", "--from", key_file, "--yes", env=env)
    assert count_erased_rows(small_tenant) == 4
    key_file.write_text("C00005\n", "utf-16")
    refused = run_cli("erase", "small", "--from", key_file, "--yes", env=env, check=False)
    assert "--from takes UTF-8 text" in refused.stderr


def test_a_pending_erasure_applies_to_queries_and_is_finished_at_the_next_start(tmp_path):
    prelude = "import mefa_server.erasure as r; r.finish_erasures = lambda *_: 0"
    table = build_table(200, 304)
    with Server(tmp_path / "store", prelude=prelude) as server:
        with server.create_client() as client:
            dataset = client.seal(table, label="plan", key="id", withhold=0.25)
            fingerprint = client.fingerprint(dataset, families=["tree", "lr_l2"])
            client.erase(dataset, list(table["id"][:5]))
            client.audit(fingerprint, suspect := RecordingSuspect(guesser), **FULL_BUDGET)
            assert not set(suspect.queries["remark"]) & set(table["remark"][:5])
            assert client.get_dataset(dataset.id).message.erased_rows == 0
        server.kill()
        server.prelude = ""
        server.start()
        with server.create_client() as client:
            exported = export_table(client.get_dataset(dataset.id), tmp_path / "export.parquet")
        assert list(exported["id"]) == list(table["id"][5:])
        assert CLUSTER or find_stored_values(server.store, table[:5]) == {}
