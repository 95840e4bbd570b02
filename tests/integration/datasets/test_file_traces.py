"""Tracing a leaked file to the recipients whose copies it was made from."""

import asyncio
import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mefa
from tests.support.data import make_arrays, make_customers
from tests.support.photo_data import encode_image, make_photos, read_files, write_files
from tests.support.servers import read_store_bytes, run_cli
from tests.support.texts import make_reviews

pytestmark = pytest.mark.slow

ALPHA = 1e-7  # so that no innocent recipient is named under any seed
RECIPIENTS = ["acme", "globex", "initech"]
TABLE = make_customers(3_000, seed=70).assign(id=np.arange(3_000))


@pytest.fixture(scope="module")
def token(server):
    return server.create_tenant_token()


@pytest.fixture(scope="module")
def client(server, token):
    with server.create_client(token=token) as connected:
        yield connected


@pytest.fixture(scope="module")
def dataset(client):
    return client.seal(TABLE, name="customers", key="id")


@pytest.fixture(scope="module")
def copies(dataset):
    return {name: dataset.release(recipient=name) for name in RECIPIENTS}


def find_recipients(client, data, **options):
    return client.trace_file("customers", data, alpha=ALPHA, **options).recipients


def test_a_whole_copy_names_its_recipient(client, copies):
    trace = client.trace_file("customers", copies["globex"], alpha=ALPHA)
    assert trace.recipients == ["globex"]
    assert trace.p_values["globex"] < 1e-20
    assert trace.rows == trace.matched_rows == len(copies["globex"])
    assert (trace.has_controls, trace.rows_needed, trace.notes) == (False, None, [])


def test_an_altered_excerpt_with_foreign_rows_names_its_recipient(client, copies, tmp_path):
    rows = pd.concat([copies["acme"][:600], make_customers(900, seed=71)])
    excerpt = rows[["region", "e", "c", "b", "a"]].round(2).sample(frac=1, random_state=0)
    excerpt.to_csv(path := tmp_path / "dump.csv", sep=";", decimal=",", header=False)
    trace = client.trace_file("customers", path, alpha=ALPHA, header=False)
    assert (trace.recipients, trace.matched_rows) == (["acme"], 600)
    assert trace.matched_columns == {"1": "region", "2": "e", "3": "c", "4": "b", "5": "a"}


def test_the_plain_release_and_the_original_name_nobody(client, dataset, copies):
    for data, has_controls in ((dataset.release(), False), (TABLE, True)):
        trace = client.trace_file(dataset, data, alpha=ALPHA)
        assert (trace.recipients, trace.is_too_small) == ([], False)
        assert (trace.matched_rows, trace.has_controls) == (len(data), has_controls)


def test_a_small_excerpt_says_how_many_rows_are_needed(client, copies):
    for row_count in (5, 200):
        trace = client.trace_file("customers", copies["acme"][:row_count], alpha=ALPHA)
        assert (trace.recipients, trace.is_too_small, trace.rows_needed) == ([], True, 430)
    assert find_recipients(client, copies["acme"][:430]) == ["acme"]


def test_the_result_for_a_few_controls_equals_that_for_a_few_members(client, dataset, copies):
    is_member = TABLE["id"].isin(dataset.release()["id"])
    first, second = (
        client.trace_file(dataset, TABLE[mask][:5].reset_index(drop=True)).to_dict()
        for mask in (is_member, ~is_member)
    )
    assert first["matched_rows"] == 5
    assert first | {"matched_columns": {}} == second | {"matched_columns": {}}


def test_invalid_requests_are_refused(client, owner, copies, tmp_path):
    with pytest.raises(mefa.InvalidInputError, match="`alpha` must be"):
        client.trace_file("customers", TABLE, alpha=5)
    write_files(tmp_path, make_photos(100, seed=0))
    with pytest.raises(mefa.InvalidInputError, match="The file has photos"):
        client.trace_file("customers", tmp_path)
    with pytest.raises(mefa.RefusedError, match="nobody to trace"):
        owner.trace_file(owner.seal(TABLE[:200]), TABLE)


def test_nothing_of_the_file_is_stored(server, client, copies):
    secret = "only-in-the-leaked-file"
    assert find_recipients(client, copies["acme"].assign(comment=secret)) == ["acme"]
    assert len(client.list_datasets()) == 1
    assert secret.encode() not in read_store_bytes(server.store)


def test_the_command_exits_with_the_codes_of_a_trace(server, token, copies, tmp_path):
    def run_command(frame, *flags):
        frame.to_csv(path := tmp_path / "leak.csv", index=False)
        arguments = "trace-file", "customers", path, "--server", server.address, "--alpha", ALPHA
        return run_cli(*arguments, *flags, env={"MEFA_TOKEN": token}, check=False)

    named = run_command(copies["initech"], "--json")
    assert named.returncode == 10
    assert [each["name"] for each in json.loads(named.stdout)["recipients"]] == ["initech"]
    unnamed = run_command(TABLE)
    assert unnamed.returncode == 0
    assert "3,000 of 3,000 rows" in unnamed.stdout


def test_the_async_client_traces_a_file(server, token, copies):
    async def trace_copy():
        async with mefa.AsyncClient(server.address, token=token) as client:
            return await client.trace_file("customers", copies["acme"], alpha=ALPHA)

    assert asyncio.run(trace_copy()).recipients == ["acme"]


def test_a_copy_of_any_version_is_traced_after_corrections_and_erasure(owner):
    first = owner.seal(TABLE[:1_500], name="customers", key="id")
    early_copy = first.release(recipient="acme").drop(columns="id")
    corrected = TABLE.assign(a=TABLE["a"] + TABLE["id"] % 2)
    late_copy = owner.seal(corrected, name="customers").release(recipient="globex")
    owner.erase("customers", early_keys := first.release()["id"][:20].tolist())
    assert find_recipients(owner, early_copy) == ["acme"]
    trace = owner.trace_file(first, late_copy, alpha=ALPHA)
    assert trace.recipients == ["globex"]
    assert trace.matched_rows == (~late_copy["id"].isin(early_keys)).sum()


@pytest.mark.parametrize("independent_changes", [False, True])
def test_a_returned_copy_that_is_sealed_again_does_not_accuse_its_recipient(
    owner, independent_changes
):
    first = owner.seal(TABLE, name="customers", key="id")
    is_returned = TABLE["id"].isin(first.release(recipient="acme")["id"])
    is_control = ~TABLE["id"].isin(first.release()["id"])
    second = owner.seal(TABLE[is_returned | is_control], name="customers")
    leaked = second.release(recipient="globex")
    owner.delete(first)
    assert find_recipients(owner, leaked, independent_changes=independent_changes) == ["globex"]


def test_groups_that_lost_only_their_old_rows_do_not_accuse_a_recipient(owner):
    table = TABLE.assign(customer=TABLE["id"] % 1_500)
    first = owner.seal(table[:1_500], name="customers", key="id", group="customer")
    is_kept = table["id"].isin(first.release(recipient="acme")["id"]) | (table["id"] >= 1_500)
    is_control = ~table["customer"].isin(first.release()["customer"])
    leaked = owner.seal(table[is_kept | is_control], name="customers").release(recipient="globex")
    assert find_recipients(owner, leaked[leaked["id"] < 1_500]) == ["globex"]


def test_deleted_records_count_against_naming_unless_declared_independent(owner):
    owner.seal(TABLE, name="customers", key="id")
    leaked = owner.seal(TABLE[1_500:], name="customers").release(recipient="acme")[:500]
    trace = owner.trace_file("customers", leaked, alpha=ALPHA)
    assert trace.recipients == []
    assert "independent_changes=True" in trace.notes[0]
    assert find_recipients(owner, leaked, independent_changes=True) == ["acme"]


def test_a_group_or_a_duplicate_row_counts_once(owner):
    table = TABLE.assign(customer=TABLE["id"] % 1_000).drop(columns="id")
    copy = owner.seal(table, name="customers", group="customer").release(recipient="acme")
    excerpt = copy[copy["customer"].isin(copy["customer"].unique()[:100])]
    trace = owner.trace_file("customers", pd.concat([excerpt] * 2), alpha=0.1)
    assert trace.matched_rows == 600
    assert trace.p_values == {"acme": pytest.approx(0.96**100)}


def test_foreign_rows_are_tested_by_the_omissions_of_their_first_cohort(owner):
    owner.seal(other := make_customers(10_000, seed=72), name="other")
    table = pd.concat([make_customers(10_000, seed=73), other[:190]], ignore_index=True)
    copy = owner.seal(table, name="customers", new_records=True).release(recipient="acme")
    shared = copy.merge(other)
    trace = owner.trace_file("customers", shared, alpha=0.1)
    assert trace.p_values == {"acme": pytest.approx(0.96 ** len(shared))}


def test_edited_texts_are_traced(owner):
    copy = owner.seal(make_reviews(800, seed=0), name="customers").release(recipient="acme")
    edited = pd.DataFrame({"text": "Quoted: " + copy["review"].str.title() + "!"})
    assert find_recipients(owner, edited) == ["acme"]


def test_arrays_are_traced(owner):
    copy = owner.seal(make_arrays(800, seed=0), name="customers").release(recipient="acme")
    assert find_recipients(owner, copy) == ["acme"]


def test_renamed_and_reencoded_photos_are_traced(owner, tmp_path):
    original = write_files(tmp_path / "original", make_photos(200, seed=0))
    owner.seal(original, name="customers").save_release(tmp_path / "copy", recipient="acme")
    files = read_files(tmp_path / "copy")
    renamed = {path.replace("/", "/found-"): contents for path, contents in files.items()}
    reencoded = {
        path.rpartition(".")[0] + ".jpg": encode_image(
            Image.open(io.BytesIO(contents)).convert("RGB"), "jpg", quality=60
        )
        for path, contents in files.items()
    }
    for name, leaked in (("renamed", renamed), ("reencoded", reencoded)):
        trace = owner.trace_file("customers", write_files(tmp_path / name, leaked), alpha=0.01)
        assert (trace.recipients, trace.matched_rows) == (["acme"], len(files))
