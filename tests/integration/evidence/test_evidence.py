"""Exporting evidence bundles, and verifying them offline."""

import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa_server.datasets.files import read_arrow, serialize_arrow
from mefa_server.errors import PreconditionError
from mefa_server.evidence.verification import verify_bundle
from mefa_server.formats import archive
from mefa_server.formats.datasets import ABSENT
from mefa_server.formats.evidence import Opening
from tests.support.bundles import BundleFiles, read_signing_key
from tests.support.servers import run_cli


@pytest.fixture(scope="module")
def conviction(client, fingerprint, guilty):
    return client.audit(fingerprint, guilty)


@pytest.fixture(scope="module")
def bundle(conviction, tmp_path_factory):
    return conviction.save_evidence(
        tmp_path_factory.mktemp("evidence") / "bundle.zip", disclose_controls=True
    )


def test_exporting_needs_confirmation_and_is_recorded(
    client, dataset, conviction, bundle, tmp_path
):
    with pytest.raises(mefa.RefusedError, match="disclose_controls"):
        conviction.save_evidence(tmp_path / "bundle.zip")
    assert conviction.id in client.get_dataset(dataset).message.exported_audits


def test_a_bundle_verifies_offline_and_contains_only_queried_records(dataset, conviction, bundle):
    assert "give TRAINED" in run_cli("verify", bundle, "--commitment", dataset.commitment).stdout
    assert run_cli("verify", bundle, "--commitment", "0" * 64, check=False).returncode == 1
    assert (
        len(pd.read_parquet(io.BytesIO(zipfile.ZipFile(bundle).read("queries.parquet"))))
        == conviction.queries
    )


def build_column_rotation(table, column):
    """Return a function that rotates `column` of `table` by one row in a serialized opening."""

    def alter(contents):
        opening = archive.load(contents, Opening)
        [cohort] = opening.cohorts
        opened_table = cohort.roles if table == "roles" else cohort.layers[0]
        values = read_arrow(opened_table.values)
        rotated = values[column].take(np.roll(np.arange(len(values)), 1))
        values = values.set_column(values.column_names.index(column), column, rotated)
        changed = replace(opened_table, values=serialize_arrow(values))
        cohort = replace(cohort, **{table: changed if table == "roles" else [changed]})
        return archive.dump(replace(opening, cohorts=[cohort]))

    return alter


def mark_records_absent(contents):
    opening = archive.load(contents, Opening)
    opening.cohorts[0].presence[:50] = ABSENT
    return archive.dump(opening)


def change_queries(contents):
    return pd.read_parquet(io.BytesIO(contents)).assign(visits=3).to_parquet()


def reorder_answers(contents):
    values = np.frombuffer(contents, "<f4").copy()
    values[-60:] = values[-60:].reshape(-1, 3)[::-1].ravel()
    return values.tobytes()


def lower_p_value(contents):
    audit = json.loads(contents)
    audit["result"]["pValue"] /= 10
    return json.dumps(audit).encode()


ALTERATIONS = {
    "roles": ("cohorts.npz", build_column_rotation("roles", "control"), "committed"),
    "labels": ("cohorts.npz", build_column_rotation("layers", "plan"), "committed"),
    "presence": ("cohorts.npz", mark_records_absent, "committed"),
    "records": ("queries.parquet", change_queries, "committed"),
    "basis": ("fingerprint.json", lambda text: text.replace(b"SEALED", b"DECLARED"), "committed"),
    "answers": ("answers.bin", reorder_answers, "recorded result"),
    "result": ("audit.json", lower_p_value, "recorded result"),
}


@pytest.mark.parametrize("is_signed_again", [False, True])
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_an_altered_bundle_fails_verification(
    server, bundle, tmp_path, alteration, is_signed_again
):
    name, alter, cause = ALTERATIONS[alteration]
    files = BundleFiles.read(bundle)
    files[name] = alter(files[name])
    if is_signed_again:  # with the store's key, so that only recomputation detects it
        files = files.with_updated_hashes().with_signature(read_signing_key(server))
    files.write(tmp_path / "altered.zip")
    with pytest.raises(PreconditionError, match=cause if is_signed_again else "was altered"):
        verify_bundle(tmp_path / "altered.zip")


def test_array_evidence_verifies(client, array_fingerprint, tmp_path):
    result = client.audit(
        array_fingerprint, lambda rows: np.eye(3)[rows[:, :3].argmax(axis=1)], max_queries=100
    )
    assert (
        verify_bundle(result.save_evidence(tmp_path / "e.zip", disclose_controls=True)).audit
        == result.message
    )
