"""Resolving names and id prefixes to resources, and displaying resources."""

import logging
from types import SimpleNamespace

import grpc
import pandas as pd
import pytest

import mefa
from mefa.v1 import authentication_pb2 as pb
from mefa.v1 import datasets_pb2
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation
from tests.support import raw
from tests.support.api import Resources, build_requests, invoke_rpc
from tests.support.data import make_customers
from tests.support.html_tables import HtmlTable
from tests.support.servers import run_cli, wait_until

TENANT = "finding"
MARKUP = '<img src=x onerror="alert(1)">'
SMALL_AUDIT = {"probes": False, "max_queries": 60}
SMALL_EVALUATION = {"epsilons": [], "model": "tree", "attacks": ["loss"]}


def gold(rows):
    return ["gold"] * len(rows)


def get_id_prefix(resource, count=10):
    return resource.id.partition("_")[2][:count]


def seal_customers(client, seed, name):
    return client.seal(make_customers(400, seed), label="plan", name=name)


@pytest.fixture(scope="module")
def token(server):
    return server.create_tenant_token(TENANT)


@pytest.fixture(scope="module")
def owner(server, token):
    with server.create_client(token=token) as connected:
        yield connected


@pytest.fixture(scope="module")
def auditor(server):
    with server.create_client(token=server.create_tenant_token(TENANT, "auditor")) as connected:
        yield connected


@pytest.fixture(scope="module")
def stored(owner):
    """Two versions of "orders", the second with one fingerprint, and "payroll" with none."""
    old, dataset = seal_customers(owner, 600, "orders"), seal_customers(owner, 601, "orders")
    job = owner.fingerprint("orders", families=["tree"], wait=False)
    return SimpleNamespace(
        old=old,
        dataset=dataset,
        job=job,
        fingerprint=job.result(),
        audit=owner.audit("orders", gold, name="rival", **SMALL_AUDIT),
        evaluation=owner.evaluate_privacy("orders", fingerprint=False, **SMALL_EVALUATION),
        bare=seal_customers(owner, 602, "payroll"),
    )


@pytest.fixture
def insert_dataset(server):
    """A function that inserts a dataset into the catalogue, with a chosen id prefix or name."""
    backends = [server.backends.get(name, "") for name in ("MEFA_DATABASE", "MEFA_FILES")]
    store, inserted_ids = Store(StoreLocation(server.store, *backends)), []

    def add(start="", **fields):
        random_id = generate_id(datasets_pb2.Dataset)
        dataset_id = f"dataset_{start}{random_id.removeprefix('dataset_')[len(start) :]}"
        with store.write(TENANT) as catalogue:
            catalogue.add(datasets_pb2.Dataset(id=dataset_id, **fields))
        inserted_ids.append(dataset_id)
        return dataset_id

    yield add
    for each in inserted_ids:
        store.delete(TENANT, datasets_pb2.Dataset, each)
    store.close()


def test_a_name_resolves_to_its_latest_version_and_that_versions_fingerprint(owner, stored):
    assert stored.fingerprint.dataset_id == stored.dataset.id != stored.old.id
    assert stored.evaluation.message.dataset_id == stored.dataset.id
    assert stored.audit.message.fingerprint_id == stored.fingerprint.id
    assert owner.get_dataset("orders").id == owner.get("orders").id == stored.dataset.id
    assert owner.list_fingerprints("orders") == [stored.fingerprint]
    for reference in ("orders", stored.dataset, stored.dataset.id, get_id_prefix(stored.dataset)):
        assert owner.get_fingerprint(reference) == stored.fingerprint
    assert owner.get_audit("rival").id == owner.get("rival").id == stored.audit.id


@pytest.mark.parametrize("kind", ["dataset", "fingerprint", "audit", "evaluation", "job"])
def test_a_prefix_works_with_or_without_its_kind(owner, stored, kind):
    expected = getattr(stored, kind)
    for reference in (
        get_id_prefix(expected),
        f"{kind}_{get_id_prefix(expected)}",
        get_id_prefix(expected, 20),
    ):
        assert getattr(owner, f"get_{kind}")(reference).id == owner.get(reference).id == expected.id


@pytest.mark.parametrize(
    "name", ["RaiseBudget", "WatchJob", "DownloadModel", "Authenticate", "PlanEvaluation"]
)
def test_every_rpc_type_accepts_references(server, token, stored, name):
    named = Resources(
        "orders", "orders", "rival", get_id_prefix(stored.evaluation), get_id_prefix(stored.job), ""
    )
    with grpc.insecure_channel(server.address) as channel:
        status, reply = invoke_rpc(channel, name, build_requests(name, named), token)
    assert status == "OK", reply


def test_an_ambiguous_prefix_lists_its_candidates_and_a_name_takes_precedence(
    owner, insert_dataset
):
    first, second = insert_dataset("c0ffee1"), insert_dataset("c0ffee2")
    assert owner.get("c0ffee1").id == first
    for find in (owner.get_dataset, owner.get, owner.delete):
        with pytest.raises(mefa.InvalidInputError, match=f"{second}, {first}"):
            find("c0ffee")
    with pytest.raises(mefa.NotFoundError, match="needs 4 digits"):
        owner.get("c0f")
    with pytest.raises(mefa.InvalidInputError, match=first):
        owner.get_dataset("c0ff")
    named = insert_dataset(name="c0ffee1")
    assert owner.get_dataset("c0ffee1").id == owner.get("c0ffee1").id == named


def test_an_alias_resolves_to_the_newest_dataset(owner, insert_dataset):
    first = insert_dataset(name="leads", other_names=["prospects"])
    assert owner.get("prospects").id == first
    second = insert_dataset(name="contacts", other_names=["leads"])
    assert owner.get("leads").id == second


def test_a_reference_that_matches_several_kinds_is_an_error(owner, stored, insert_dataset):
    same_prefix = insert_dataset(get_id_prefix(stored.job))
    with pytest.raises(mefa.InvalidInputError, match=f"{same_prefix} or {stored.job.id}"):
        owner.get(get_id_prefix(stored.job))
    named = insert_dataset(name=get_id_prefix(stored.job))
    assert owner.get(get_id_prefix(stored.job)).id == named
    same_name = insert_dataset(name="rival")
    with pytest.raises(mefa.InvalidInputError, match=f"{same_name} or {stored.audit.id}"):
        owner.delete("rival")
    assert owner.get_audit("rival").id == stored.audit.id


def test_a_dataset_with_no_or_several_fingerprints_is_an_error_with_a_remedy(owner, stored):
    for reference in ("payroll", stored.bare, stored.old.id):
        with pytest.raises(mefa.NotFoundError, match=r"no fingerprint\. Build one"):
            owner.audit(reference, gold)
    seal_customers(owner, 603, "visits")
    public = seal_customers(owner, 604, "public.csv")
    count = len(owner.list_datasets())
    plain = owner.fingerprint("visits", families=["tree"])
    paper = owner.fingerprint(
        "visits", method="paper", external=public.name, families=["tree"], settings_per_family=2
    )
    assert len(owner.list_datasets()) == count
    with pytest.raises(mefa.InvalidInputError) as caught:
        owner.audit("visits", gold)
    assert f"{plain.id} (label 'plan', calibrated)" in str(caught.value)
    assert f"{paper.id} (label 'plan', paper)" in str(caught.value)
    with pytest.raises(mefa.InvalidInputError, match=r"no such file.*Did you mean 'public.csv'"):
        owner.fingerprint("visits", method="paper", external="publik.csv")


def test_a_suspect_name_must_be_unique_and_is_resolved_once_per_stream(owner, stored):
    first = raw.open_audit(owner, stored.fingerprint, suspect="twice")
    opened = []

    def requests():
        yield pb.AuthenticateRequest(audit_id="twice")
        wait_until(lambda: opened)
        yield pb.AuthenticateRequest(audit_id="twice")

    responses = raw.call_rpc(owner, "Authenticate", requests())
    assert next(responses).audit.id == first.id
    opened.append(raw.open_audit(owner, stored.fingerprint, suspect="twice"))
    assert [response.audit.id for response in responses] == [first.id]
    with pytest.raises(mefa.InvalidInputError, match=f"{opened[0].id}, {first.id}"):
        owner.get("twice")


def test_resuming_watching_and_offline_audits_take_references(owner, stored, tmp_path):
    opened = owner.write_queries("orders", tmp_path / "queries.csv", name="by post", **SMALL_AUDIT)
    answers = pd.read_csv(tmp_path / "queries.csv")[["query_id"]].assign(answer="gold")
    answers.to_csv(tmp_path / "answers.csv", index=False)
    answered = owner.read_answers("by post", tmp_path / "answers.csv")
    assert (answered.id, answered.verdict) == (opened.id, "NO_EVIDENCE")
    resumed = owner.audit(
        get_id_prefix(stored.fingerprint), gold, resume="by post", max_queries=120
    )
    assert (resumed.id, resumed.message.max_queries) == (opened.id, 120)
    audit_ids = {
        next(owner.watch(reference, gold, every=0, alpha=1e-6, name="watched", **SMALL_AUDIT)).id
        for reference in (stored.fingerprint, "orders", get_id_prefix(stored.fingerprint))
    }
    assert len(audit_ids) == 1


def get_not_found_message(find, reference):
    with pytest.raises(mefa.NotFoundError) as caught:
        find(reference)
    return str(caught.value).replace(reference, "")


def test_only_an_owner_of_the_tenant_gets_name_suggestions(client, owner, auditor, stored):
    for find in (owner.get_dataset, owner.get_fingerprint, owner.get):
        assert "Did you mean 'payroll'?" in get_not_found_message(find, "Payrol1")
    assert auditor.get_fingerprint("orders").id == stored.fingerprint.id
    hidden = [
        "rival",
        "payroll",
        "Payrol1",
        "ordres",
        get_id_prefix(stored.bare),
        stored.bare.id[:-1],
    ]
    for find in (auditor.get_fingerprint, auditor.list_audits, auditor.get):
        assert {get_not_found_message(find, each) for each in hidden} == {
            get_not_found_message(find, "unheard of")
        }
    absent = generate_id(datasets_pb2.Dataset)
    assert get_not_found_message(auditor.get_fingerprint, stored.bare.id) == get_not_found_message(
        auditor.get_fingerprint, absent
    )
    for reference in (
        "payroll",
        "rival",
        get_id_prefix(stored.dataset),
        get_id_prefix(stored.fingerprint),
    ):
        assert get_not_found_message(client.get, reference) == get_not_found_message(
            client.get, "unheard of"
        )


def test_deleting_a_name_deletes_only_its_latest_version(server, token, owner):
    def delete(*flags, **options):
        environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": token}
        return run_cli("delete", "returns", *flags, env=environment, **options)

    first, second, third = (seal_customers(owner, seed, "returns") for seed in (605, 606, 607))
    notes = owner.delete("returns", dry_run=True)
    declined = delete(check=False, stdin_text="n\n")
    assert declined.returncode == 1
    assert " ".join([*notes, third.id]) in " ".join(declined.stdout.split())
    assert owner.get("returns").id == third.id
    assert delete("--yes").stdout.split() == " ".join(notes).split()
    assert owner.get("returns").id == second.id
    owner.delete("returns")
    assert owner.get("returns").id == first.id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": []}, "`columns` is empty"),
        ({"columns": ["a", 1.5]}, "`columns` must be a column name"),
        ({"label": ""}, "`label` must be a column name"),
        ({"label": 99}, "no column at position 99"),
    ],
)
def test_invalid_column_references_are_refused(owner, stored, settings, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        owner.fingerprint("payroll", **settings)


def test_resources_and_lists_show_as_tables_of_plain_text(owner, stored):
    dataset = seal_customers(owner, 608, MARKUP)
    fields = dict(HtmlTable(dataset).rows)
    assert (fields["name"], fields["records"]) == (MARKUP, "360 members, 40 controls")
    assert fields["label"] == "plan: basic, gold, silver"
    assert dict(HtmlTable(stored.fingerprint).rows)["label"] == "plan"
    assert dict(HtmlTable(stored.job).rows)["state"] == "succeeded"
    assert dict(HtmlTable(stored.evaluation).rows)["dataset"] == stored.dataset.id
    header, *rows = HtmlTable(owner.list_datasets()).rows
    assert dict(zip(header, rows[-1], strict=True))["name"] == MARKUP
    assert HtmlTable(owner.list_audits("payroll")).rows == [["none"]]

    def broken(rows):
        raise ValueError(MARKUP)

    results = owner.audit_many("orders", [broken, gold], name=MARKUP, alpha=1e-6, **SMALL_AUDIT)
    _, [error], audit = HtmlTable(results).rows
    assert MARKUP in error
    assert audit[2:4] == ["NO_EVIDENCE", MARKUP]


def test_a_local_client_logs_that_it_created_its_store(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "mefa"):
        for _ in range(2):
            mefa.Client.local(tmp_path / "store").close()
    assert caplog.messages == [f"Created a store in {tmp_path / 'store'}"]
