"""A record keeps its role across versions, formats, corrections, groups and changed settings."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest

import mefa
from tests.support.data import make_arrays, make_customers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def table():
    frame = make_customers(1_400, 70).assign(row_id=lambda f: [f"r{n}" for n in range(len(f))])
    days = pd.to_timedelta(np.arange(len(frame)) % 400, "D")
    return frame.assign(joined=pd.Timestamp("2024-01-01") + days)


def get_released_ids(dataset, **options):
    return set(dataset.release(**options)["row_id"])


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def get_change_counts(dataset):
    return dataset.version, dataset.kept, dataset.added, dataset.gone


def write_table(frame, path, **options):
    writers = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    writers.get(path.suffix, frame.to_csv)(path, **{"index": False, **options})
    return path


def test_the_same_data_again_is_the_same_dataset(owner, table, tmp_path):
    first = owner.seal(table, label="plan", name="customers")
    assert owner.seal(table, label="plan", name="customers") == first
    for again in (
        shuffle_rows(table).iloc[:, ::-1],
        table.astype({"region": "category"}),
        write_table(shuffle_rows(table), tmp_path / "copy.xlsx"),
    ):
        assert owner.seal(again).id == first.id
    assert owner.seal(table, name="clients").id == owner.get_dataset("clients").id == first.id
    assert len(owner.list_datasets()) == 1


REPRESENTATIONS = {
    "csv": lambda f, d: (write_table(f, d / "a.csv"), {}),
    "german csv": lambda f, d: (
        write_table(f, d / "a.csv", sep=";", decimal=",", date_format="%d.%m.%Y"),
        {},
    ),
    "saved index": lambda f, d: (write_table(f, d / "a.csv", index=True), {}),
    "no header": lambda f, d: (write_table(f, d / "a.csv", header=False), {"header": False}),
    "float32": lambda f, d: (f.astype(dict.fromkeys("abcde", "float32")), {}),
    "capitals": lambda f, d: (
        f.assign(region=f["region"].str.upper()).rename(columns=str.upper),
        {},
    ),
    "renamed": lambda f, d: (f.add_prefix("customer_"), {}),
    "numbers for truth": lambda f, d: (f.astype({"active": int, "visits": float}), {}),
    "a column more": lambda f, d: (f.assign(extra=np.arange(len(f)) % 7), {}),
    "columns fewer": lambda f, d: (f.drop(columns=["a", "plan", "joined"]), {}),
}


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_records_keep_their_roles_in_every_representation(owner, table, tmp_path, representation):
    first_version = owner.seal(table[:1_000], label="plan")
    copies = get_released_ids(first_version), get_released_ids(first_version, recipient="acme")
    data, options = REPRESENTATIONS[representation](shuffle_rows(table), tmp_path)
    second_version = owner.seal(data, **options)
    assert get_change_counts(second_version) == (2, 1_000, 400, 0)
    assert (second_version.controls, second_version.recipients) == (140, ["acme"])
    for recipient, before in zip((None, "ACME"), copies, strict=True):
        cells = set(second_version.release(recipient=recipient).astype(str).to_numpy().ravel())
        assert cells & set(table["row_id"][:1_000]) == before


def test_arrays_keep_their_roles_as_a_table_or_relabelled(owner):
    x, y = make_arrays(600, 71)
    released = set(owner.seal((x, y)).release()[0][:, 0])
    relabelled = owner.seal((x[::-1], y[::-1] == "gold"))
    assert (set(relabelled.release()[0][:, 0]), relabelled.classes) == (released, [False, True])
    assert set(owner.seal(pd.DataFrame(x, columns=list("abcde"))).release()["a"]) == released


def test_a_name_resolves_to_its_latest_version_which_inherits_settings(owner, table):
    owner.seal(table[:900], label="plan", exclude=["joined"], key="row_id", name="customers")
    second = owner.seal(table[100:], name="customers")
    assert get_change_counts(second) == (2, 800, 500, 100)
    assert (second.label, second.key) == ("plan", "row_id")
    assert not {"joined", "row_id"} & set(second.columns)
    assert owner.get_dataset("customers") == second
    assert get_change_counts(owner.seal(table[:300], name="sample")) == (1, 300, 0, 0)


def test_each_setting_is_inherited_whichever_others_are_given(owner, table):
    settings = {"label": "plan", "exclude": ["joined"], "key": "row_id", "withhold": 0.3}
    owner.seal(table[:600], name="customers", **settings).release()
    renamed = table.rename(columns={"joined": "Joined"})
    for version, data, given in (
        (2, table[:800], {"name": "customers", "label": "plan"}),
        (3, table[:1000], {"name": "customers", "exclude": ["joined"]}),
        (4, table[:1200], {}),
        (5, renamed, {"name": "customers"}),
    ):
        dataset = owner.seal(data, **given)
        assert (dataset.version, dataset.label, dataset.key) == (version, "plan", "row_id")
        assert "joined" not in map(str.lower, dataset.columns)
        assert dataset.controls == 0.3 * len(data)
    assert owner.seal(renamed, label="plan") == dataset


def test_a_key_is_inherited_across_a_version_that_lacks_it(owner, table):
    owner.seal(table[:900], label="plan", key="row_id", name="customers")
    assert owner.seal(table[:1000].drop(columns="row_id")).version == 2
    assert owner.seal(table, name="customers").key == "row_id"


def test_deleting_a_version_lists_the_deliveries_that_are_lost(owner, table):
    first = owner.seal(table[:900], label="plan", name="customers")
    first.release(recipient="acme")
    owner.seal(table, name="customers")
    assert "deliveries to 'acme' is lost" in " ".join(owner.delete(first, dry_run=True))


def test_an_updated_column_needs_a_key(owner, table):
    released = get_released_ids(owner.seal(table, label="plan"))
    refreshed = shuffle_rows(table.assign(a=table["a"] + 1, visits=table["visits"] + 1))
    with pytest.raises(mefa.RefusedError, match=r"lacks 1,400 of its records.*key='row_id'"):
        owner.seal(refreshed, label="plan")
    assert len(owner.list_datasets()) == 1
    second = owner.seal(refreshed, label="plan", key="row_id")
    assert (get_change_counts(second), get_released_ids(second)) == ((2, 1_400, 0, 0), released)
    assert second.release().merge(refreshed).shape == (1_260, refreshed.shape[1])
    assert owner.seal(refreshed).id == second.id


def test_a_few_corrections_need_a_key_too(owner, table):
    released, corrected = get_released_ids(owner.seal(table, label="plan")), table.copy()
    corrected.loc[::30, "b"] += 1
    corrected.loc[::70, "region"] = "west"
    with pytest.raises(mefa.RefusedError, match=r"lacks 60 of its records.*key='row_id'"):
        owner.seal(corrected)
    second = owner.seal(corrected, key="row_id")
    assert (get_change_counts(second), get_released_ids(second)) == ((2, 1_400, 0, 0), released)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(n=f["n"] // 2), "repeat another's value"),
        (lambda f: f.assign(n=f["n"].mask(f["n"] == 5)), "no value for the key"),
        (lambda f: f.drop(columns="n"), "key of 'd', version 1"),
        (lambda f: shuffle_rows(f).assign(n=range(len(f))), "every other column differs"),
        (lambda f: f.drop(1_200).assign(n=range(len(f) - 1)), "under another 'n'"),
    ],
)
def test_a_key_that_does_not_identify_the_records_is_refused(owner, table, change, message):
    numbered = table.assign(n=range(len(table)))
    owner.seal(numbered, key="n", name="d")
    with pytest.raises(mefa.MefaError, match=message):
        owner.seal(change(numbered), name="d")


def test_unrelated_tables_are_not_linked(owner):
    for seed, settings in enumerate([{}, {}, {"key": "id"}, {"key": "id", "name": "other"}]):
        frame = make_customers(500, 72 + seed).assign(id=range(500))
        assert get_change_counts(owner.seal(frame, new_records=True, **settings)) == (1, 0, 500, 0)
    labels_alone = frame[["id", "plan"]].assign(z=np.linspace(0, 1, 500))
    assert get_change_counts(owner.seal(labels_alone, new_records=True)) == (1, 0, 500, 0)


def make_survey(count, seed):
    """Return rows of such low cardinality that independent samples share some of them."""
    return pd.DataFrame(np.random.default_rng(seed).integers(0, 5, (count, 8))).add_prefix("q")


def test_samples_of_low_cardinality_data_share_only_their_identical_rows(owner):
    first, second = make_survey(3_000, 0), make_survey(3_000, 1)
    one, other = owner.seal(first), owner.seal(second, new_records=True)
    common = first.drop_duplicates().merge(second.drop_duplicates())
    assert (other.version, other.kept) == (1, len(second.merge(common))) != (1, 0)
    assert (
        common.merge(one.release())
        .drop_duplicates()
        .equals(common.merge(other.release()).drop_duplicates())
    )
    assert not any("stay in the store" in note for note in owner.delete(one))


def test_columns_that_cannot_distinguish_the_records_are_refused(owner):
    frame = make_survey(3_000, 0)
    owner.seal(frame)
    with pytest.raises(mefa.RefusedError, match="do not tell which is which"):
        owner.seal(frame.iloc[:, :5].assign(z=np.random.default_rng(0).random(3_000)))


def test_identical_rows_share_a_role_and_are_queried_once(owner, table):
    dataset, queried_ids = owner.seal(shuffle_rows(pd.concat([table[:400]] * 3)), label="plan"), []
    assert (dataset.controls, len(get_released_ids(dataset))) == (120, 360)
    owner.audit(
        owner.fingerprint(dataset, families=["tree"]),
        lambda rows: queried_ids.extend(rows["row_id"]) or ["gold"] * len(rows),
        probes=False,
        alpha=1e-9,
    )
    assert len(queried_ids) == len(set(queried_ids)) == 160


def test_groups_are_withheld_and_omitted_whole_as_they_grow(owner, table):
    visits = table.assign(patient=np.random.default_rng(0).integers(300, size=len(table)))
    first_version = owner.seal(visits[:700], group="patient", name="visits")
    copies = {
        name: set(first_version.release(recipient=name)["patient"]) for name in (None, "acme")
    }
    assert copies["acme"] < copies[None]
    for rows in (visits[:1_000], visits[1_000:]):  # a version can omit the earlier rows
        later = owner.seal(rows, name="visits")
        for name, before in copies.items():
            copy, known = later.release(recipient=name), set(visits["patient"][:700])
            assert set(copy["patient"]) & known == before & set(rows["patient"])
            assert len(copy) == rows["patient"].isin(copy["patient"]).sum()


def test_controls_are_drawn_again_until_the_first_release(owner, table):
    first = owner.seal(table, label="plan")
    fingerprint = owner.fingerprint(first, families=["tree"])
    more = owner.seal(shuffle_rows(table), withhold=0.3)
    assert (more.id, more.version, more.controls, more.label) == (first.id, 1, 420, "plan")
    assert more.commitment != first.commitment
    assert owner.list_fingerprints() == [] != [fingerprint]
    released = get_released_ids(first)
    assert len(released) == 980
    for settings in ({"withhold": 0.4}, {"group": "joined"}):
        with pytest.raises(mefa.RefusedError, match="can no longer change"):
            owner.seal(table, **settings)
    assert get_released_ids(owner.seal(table, withhold=420)) == released


def test_an_audit_prevents_a_redraw_of_the_controls(owner, table, tmp_path):
    fingerprint = owner.fingerprint(owner.seal(table, label="plan"), families=["tree"])
    owner.write_queries(fingerprint, tmp_path / "queries.csv")
    with pytest.raises(mefa.RefusedError, match="can no longer change"):
        owner.seal(table, withhold=0.3)


def test_concurrent_uploads_assign_consistent_roles(owner, table):
    parts = [table, table, table[:1_000], table[400:], shuffle_rows(table)[:1_200]]
    with ThreadPoolExecutor(len(parts)) as threads:
        datasets = list(threads.map(partial(owner.seal, new_records=True), parts))
    assert datasets[0].id == datasets[1].id
    released = get_released_ids(datasets[0])
    for dataset, part in zip(datasets, parts, strict=True):
        assert get_released_ids(dataset) == released & set(part["row_id"])


def test_roles_last_until_their_last_dataset_is_deleted(owner, table):
    first = owner.seal(table[:1_000], name="d")
    released = get_released_ids(first, recipient="acme")
    second = owner.seal(table[200:], name="d", new_records=True)
    assert "stay in the store" in owner.delete(first)[0]
    third = owner.seal(table, name="d")
    assert get_released_ids(third, recipient="acme") & set(table["row_id"][:1_000]) == released
    owner.delete(second)
    lost, traces, deliveries = owner.delete(third, dry_run=True)
    assert "its 140 controls is lost for good" in lost
    assert "'acme'" in traces
    assert owner.delete("d") == [lost, traces, deliveries]
    assert get_change_counts(owner.seal(table, name="d")) == (1, 0, 1_400, 0)


def test_registration_must_agree_with_stored_roles(owner, table):
    table = shuffle_rows(table)
    members, controls = table[:800], table[800:1_000]
    first = owner.register(members, controls=controls, label="plan")
    assert owner.register(members, controls=controls, label="plan").id == first.id
    declared = owner.register(members, controls=controls, label="plan", random_split=True)
    assert (first.basis, declared.basis, declared.version) == ("UNDECLARED", "DECLARED", 2)
    for sides, message in [
        ((table[:1_000], None), "200 of the members are controls there"),
        ((table[200:1_000], table[:200]), "200 of the controls are members"),
        ((members, table[1_000:]), "already have controls"),
    ]:
        with pytest.raises(mefa.RefusedError, match=message):
            owner.register(sides[0], controls=sides[1], label="plan")
    grown = owner.seal(table)
    assert (grown.basis, grown.controls) == ("DECLARED", 240)
    assert get_released_ids(grown) & set(table["row_id"][:1_000]) == set(members["row_id"])


def test_already_released_records_cannot_be_sealed(owner, table):
    registered = owner.register(table, label="plan")
    with pytest.raises(mefa.RefusedError, match="Nothing can be withheld"):
        owner.seal(table, label="plan")
    owner.delete(registered)
    with pytest.raises(mefa.RefusedError, match="Nothing can be withheld"):
        owner.seal(owner.seal(table, label="plan").release())
