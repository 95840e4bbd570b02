"""Renaming, relabelling, reverting or extending a dataset succeeds, or fails with a remedy."""

import gzip

import numpy as np
import pandas as pd
import pytest

import mefa
from tests.support.data import make_customers

pytestmark = pytest.mark.slow

TREE_ONLY = {"families": ["tree"]}


@pytest.fixture(scope="module")
def table():
    return make_customers(600, 90).assign(id=[f"r{n}" for n in range(600)])


@pytest.fixture(scope="module")
def visits(table):
    return table.assign(patient=np.random.default_rng(0).integers(200, size=len(table)))


def get_released_values(dataset, column="id"):
    return set(dataset.release()[column])


@pytest.mark.parametrize("name", ["visits", None])
def test_a_renamed_group_column_keeps_its_roles(owner, visits, name):
    first_release = get_released_values(
        owner.seal(visits[:300], group="patient", name="visits"), "patient"
    )
    known = set(visits["patient"][:300])
    for column, rows in (("person", visits[300:450]), ("client", visits[450:])):
        renamed = rows.rename(columns={"patient": column}).assign(extra=1)
        later = owner.seal(renamed, group=column, name=name)
        assert get_released_values(later, column) & known == first_release & set(rows["patient"])


def test_another_grouping_is_not_treated_as_a_renamed_one(owner, visits):
    owner.seal(visits[:300], group="patient", name="visits")
    wards = visits[300:].assign(ward=np.arange(300) % 150)
    with pytest.raises(mefa.RefusedError, match="lacks 300 of its records"):
        owner.seal(wards, group="ward", name="visits")
    assert owner.seal(wards, group="ward", name="visits", new_records=True).controls == 30


@pytest.mark.parametrize("settings", [{"name": "feb", "group": "patient"}, {"name": "feb"}, {}])
def test_new_rows_of_known_groups_are_not_redrawn(owner, visits, settings):
    owner.seal(visits[:300], group="patient", name="jan")
    with pytest.raises(mefa.RefusedError, match="name='jan' and group='patient'"):
        owner.seal(visits[300:], **settings)
    unrelated = visits[300:].rename(columns={"patient": "guest"})
    assert owner.seal(unrelated, name="hotel", group="guest", new_records=True).version == 1


def test_an_export_as_json_lines_is_the_same_dataset(owner, table, tmp_path):
    first = owner.seal(table, name="d")
    path = first.export(tmp_path / "all.jsonl", disclose_controls=True)
    assert owner.seal(path, name="d").id == first.id
    loaded = pd.read_json(path, lines=True, dtype=False, precise_float=True)
    assert owner.seal(loaded, name="d").id == first.id


@pytest.mark.parametrize(
    "write",
    [
        lambda frame: gzip.compress(frame.to_json(orient="records", lines=True).encode()),
        lambda frame: frame.to_json(orient="records", indent=2).encode(),
        lambda frame: frame.to_json(orient="values").encode(),
        lambda frame: frame.to_html().encode(),
    ],
)
def test_other_formats_are_not_read_as_csv_under_any_suffix(owner, table, tmp_path, write):
    (path := tmp_path / "data.txt").write_bytes(write(table))
    with pytest.raises(mefa.InvalidInputError, match="which is not read"):
        owner.seal(path)


@pytest.mark.parametrize("columns", [["a", "b", "plan"], ["id", "plan"], ["id", "a"]])
def test_a_first_record_is_not_parsed_as_a_header(owner, table, tmp_path, columns):
    table[columns].to_csv(path := tmp_path / "data.csv", header=False, index=False)
    with pytest.raises(mefa.InvalidInputError, match="header=False"):
        owner.seal(path)


def test_columns_that_are_numbered_are_a_header(owner, table, tmp_path):
    names = ["0", "1", "2", "plan"]
    table[[*"abc", "plan"]].to_csv(path := tmp_path / "data.csv", header=names, index=False)
    assert owner.seal(path).all_columns == names


@pytest.mark.parametrize(
    "change", [lambda f: f["plan"].str[0], lambda f: np.where(f["d"] > 0, "gold", "basic")]
)
def test_a_label_that_changed_in_every_row_is_a_late_column(owner, table, change):
    owner.seal(table, key="id", name="d").release()
    changed = table.assign(plan=change)
    with pytest.raises(mefa.RefusedError, match=r"changed throughout.*label='plan'"):
        owner.fingerprint(owner.seal(changed, name="d"), label="plan", **TREE_ONLY)
    assert owner.fingerprint(owner.seal(changed, label="plan", name="d"), **TREE_ONLY).basis == (
        "LATE_COLUMNS"
    )


def test_rescaled_features_get_a_note_and_can_be_renamed(owner, table):
    owner.seal(table, key="id", label="plan", name="d").release()
    rescaled = table.assign(a=table["a"] * 100, b=table["b"].mask(table.index % 50 == 0, 0))
    second = owner.seal(rescaled, name="d")
    assert any(note.startswith("'a' changed throughout") for note in second.notes)
    with pytest.raises(mefa.RefusedError, match="independent_changes=True"):
        owner.fingerprint(second, **TREE_ONLY)
    assert owner.fingerprint(second, independent_changes=True, **TREE_ONLY).basis == "SEALED"
    assert owner.fingerprint(second, columns=list("cde"), **TREE_ONLY).basis == "SEALED"
    third = owner.seal(rescaled.rename(columns={"a": "percent"}), name="d")
    assert not any("throughout" in note for note in third.notes)
    assert list(owner.fingerprint(third, **TREE_ONLY).message.late_columns) == ["percent"]


def test_controls_are_unused_until_there_are_enough(owner, table):
    owner.register(table[:400], label="plan", name="d")
    few = owner.seal(table[:410], name="d")
    assert (few.basis, few.controls, len(few.release())) == ("NO_CONTROLS", 1, 409)
    assert "a test needs 10" in few.notes[0]
    assert owner.fingerprint(few, **TREE_ONLY).basis == "NO_CONTROLS"
    enough = owner.seal(table, name="d")
    assert (enough.controls, owner.fingerprint(enough, **TREE_ONLY).basis) == (20, "SEALED")


def test_a_name_resolves_to_a_reverted_version(owner, table):
    first_release = get_released_values(owner.seal(table, name="d"))
    owner.seal(table[:400], name="d")
    reverted = owner.seal(table, name="d")
    assert (reverted.version, get_released_values(reverted)) == (3, first_release)
    assert owner.get_dataset("d").id == owner.seal(table, name="d").id == reverted.id


def test_a_name_resolves_to_data_first_stored_under_another_name(owner, table):
    owner.seal(table[:300], name="draft")
    owner.seal(table[300:], name="d", new_records=True)
    assert owner.seal(table[:300], name="d").id == owner.get_dataset("d").id


def test_a_small_addition_can_be_sealed_again_however_it_was_rounded(owner, table):
    owner.seal(table[:500], name="d")
    for size in range(505, 530, 5):
        (dataset := owner.seal(table[:size], name="d", withhold=0.1)).release()
        assert owner.seal(table[:size], name="d", withhold=0.1).id == dataset.id


@pytest.mark.parametrize(("purpose", "column"), [("key", "id"), ("group", "patient")])
def test_a_version_without_its_key_or_group_column_is_refused(owner, visits, purpose, column):
    owner.seal(visits, name="d", **{purpose: column})
    with pytest.raises(mefa.InvalidInputError, match=f"Put that column back.*as `{purpose}`"):
        owner.seal(visits.drop(columns=column), name="d")


def test_every_dataset_that_blocks_a_redraw_is_named(owner, table):
    *others, last = (owner.seal(table, name="d", label=each) for each in (None, "plan", "region"))
    with pytest.raises(mefa.RefusedError, match=f"{others[0].id}.*{others[1].id}.*Delete those"):
        owner.seal(table, name="d", withhold=0.3)
    for each in others:
        owner.delete(each)
    redrawn = owner.seal(table, name="d", withhold=0.3)
    assert (redrawn.id, redrawn.controls) == (last.id, 180)
