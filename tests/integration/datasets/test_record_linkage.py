"""The rows of a changed table are linked to stored records, or the table is refused."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import mefa
from tests.support.data import make_customers
from tests.support.servers import run_cli

ROW_COUNT = 1_000


@pytest.fixture(scope="module")
def customer_table():
    """A table whose `serial` column identifies each record."""
    rng = np.random.default_rng(0)
    return make_customers(3 * ROW_COUNT, 90).assign(
        serial=rng.choice(10**6, 3 * ROW_COUNT, replace=False)
    )


@pytest.fixture
def table(customer_table):
    return customer_table[:ROW_COUNT].copy()


def get_released_values(dataset, column="serial"):
    return set(dataset.release()[column])


def get_change_counts(dataset):
    return dataset.version, dataset.kept, dataset.added, dataset.gone


def add_ids(frame, first=0):
    return frame.assign(id=range(first, first + len(frame)))


def concatenate_frames(*frames):
    return pd.concat(frames, ignore_index=True)


OTHER_CHANGES = {
    "nothing": lambda f: f,
    "a new column": lambda f: f.assign(z=1),
    "a refreshed column": lambda f: f.assign(visits=f["visits"] + 1),
    "a renamed column": lambda f: f.rename(columns={"a": "alpha"}),
}


@pytest.mark.parametrize("change_name", OTHER_CHANGES)
@pytest.mark.parametrize("deleted_index", [ROW_COUNT // 2, ROW_COUNT - 3])
def test_a_renumbered_key_is_refused(owner, table, change_name, deleted_index):
    owner.seal(add_ids(table), key="id", name="d")
    with pytest.raises(mefa.RefusedError, match="numbered afresh"):
        owner.seal(add_ids(OTHER_CHANGES[change_name](table.drop(deleted_index))), name="d")


def test_a_renumbered_key_is_refused_even_if_a_sorted_column_matches(owner, table):
    table["month"] = np.arange(ROW_COUNT) // 100
    owner.seal(add_ids(table), key="id", name="d")
    with pytest.raises(mefa.RefusedError, match="numbered afresh"):
        owner.seal(add_ids(table.drop(0).assign(a=table["a"] + 1)), name="d")


def test_corrections_to_low_cardinality_records_are_not_treated_as_renumbering(owner):
    rng = np.random.default_rng(1)
    table = add_ids(pd.DataFrame(rng.integers(0, 4, (ROW_COUNT, 6))).add_prefix("q"))
    owner.seal(table, key="id", name="d")
    table.loc[::4, "q0"] = rng.integers(0, 4, ROW_COUNT // 4)
    assert get_change_counts(owner.seal(table, name="d")) == (2, ROW_COUNT, 0, 0)


LAYOUT_CHANGES = {
    "reordered": lambda f: f.iloc[:, ::-1],
    "with an index": lambda f: f.reset_index(),
    "less a column": lambda f: f.drop(columns="new_b"),
}


@pytest.mark.parametrize("change_name", LAYOUT_CHANGES)
def test_renamed_columns_are_matched_by_their_values(owner, customer_table, table, change_name):
    before = get_released_values(owner.seal(table))
    second = owner.seal(
        LAYOUT_CHANGES[change_name](customer_table[100:1_500].add_prefix("new_")), new_records=True
    )
    assert get_change_counts(second) == (2, 900, 500, 100)
    assert get_released_values(second, "new_serial") & set(table["serial"]) == before & set(
        table["serial"][100:]
    )


def test_a_renamed_column_still_distinguishes_records(owner, table):
    table = table[["visits", "region", "active", "plan", "serial"]].assign(z=table["a"].round(1))
    before = get_released_values(owner.seal(table, name="d"))
    assert (
        get_released_values(
            owner.seal(table.rename(columns={"serial": "n"}).reset_index(), name="d"), "n"
        )
        == before
    )


def test_a_table_is_linked_to_the_same_data_as_arrays(owner, table):
    table = table[["plan", *"abcde"]]
    before = get_released_values(owner.seal(table), "a")
    assert (
        set(
            owner.seal((table.iloc[:, 1:].to_numpy(), table["plan"].to_numpy(str))).release()[0][
                :, 0
            ]
        )
        == before
    )


def test_a_renamed_key_still_links_records(owner, table):
    before = get_released_values(owner.seal(add_ids(table), key="id", name="d"))
    later = add_ids(table.assign(a=table["a"] + 1)).rename(columns={"id": "n"})
    second = owner.seal(later, key="n", name="d")
    assert (get_change_counts(second), get_released_values(second)) == (
        (2, ROW_COUNT, 0, 0),
        before,
    )


VALUE_CHANGES = {
    "renamed and refreshed": lambda f: f.assign(visits=f["visits"] + 1).add_prefix("new_"),
    "four columns anew": lambda f: f.assign(**{n: f[n].to_numpy()[::-1] for n in "abcd"}),
    "rounded": lambda f: f.round(2).assign(serial=f["serial"].round(-2)),
    "rescaled": lambda f: f.assign(**{n: f[n] * 3 + 7 for n in [*"abcde", "visits", "serial"]}),
}


@pytest.mark.parametrize("change_name", VALUE_CHANGES)
def test_a_version_that_matches_nothing_but_is_the_same_data_is_refused(
    owner, customer_table, change_name
):
    owner.seal(customer_table[:ROW_COUNT], name="d")
    with pytest.raises(mefa.RefusedError, match=r"lacks 1,000 of its records.*release controls"):
        owner.seal(VALUE_CHANGES[change_name](customer_table[200:1_400]), name="d")


def test_rescaled_images_are_refused_and_declared_new_images_are_not(owner):
    rng = np.random.default_rng(2)
    x, y = rng.integers(0, 256, (1_200, 12, 12), np.uint8), rng.integers(0, 2, 1_200)
    owner.seal((x[:600], y[:600]), name="d")
    with pytest.raises(mefa.RefusedError, match="lacks 600 of its records"):
        owner.seal((x[:600] / 255, y[:600]), name="d")
    others = owner.seal((x[600:] / 255, y[600:]), name="d", new_records=True)
    assert get_change_counts(others) == (2, 0, 600, 600)


@pytest.mark.parametrize("key", [None, "id"])
def test_new_rows_alone_and_other_data_are_accepted_if_declared(owner, customer_table, key):
    other = pd.DataFrame(np.random.default_rng(3).normal(size=(ROW_COUNT, 10))).add_prefix("x")
    for n, frame in enumerate(
        [customer_table[:ROW_COUNT], customer_table[ROW_COUNT : 2 * ROW_COUNT], other]
    ):
        data = add_ids(frame, n * ROW_COUNT) if key else frame
        if n:
            with pytest.raises(mefa.RefusedError, match="new_records=True"):
                owner.seal(data, key=key, name="d")
        dataset = owner.seal(data, key=key, name="d", new_records=True)
        assert (dataset.version, dataset.kept, dataset.controls) == (n + 1, 0, 100)


def test_batches_of_low_cardinality_records_are_not_treated_as_copies(owner):
    for batch in range(2):
        frame = pd.DataFrame(np.random.default_rng(batch).integers(0, 4, (ROW_COUNT, 6)))
        frame = frame.add_prefix("q").assign(day=batch, rate=batch / 7)
        dataset = owner.seal(frame, name=f"batch {batch}", new_records=True)
        assert get_change_counts(dataset) == (1, 0, ROW_COUNT, 0)


def test_new_low_cardinality_records_with_new_keys_are_accepted(owner):
    for n in range(2):
        frame = pd.DataFrame(np.random.default_rng(n).integers(0, 4, (ROW_COUNT, 5))).add_prefix(
            "q"
        )
        dataset = owner.seal(add_ids(frame, n * ROW_COUNT), key="id", name="d", new_records=True)
        assert (dataset.kept, dataset.controls) == (0, 100)


def test_altered_copies_are_detected_under_a_reformatted_key(owner, table):
    before = get_released_values(
        owner.seal(table.assign(id=[f"C{n:05}" for n in range(ROW_COUNT)]), key="id", name="d")
    )
    for step in (1, 10):
        altered = table.assign(a=table["a"] + (table.index % step == 0))
        with pytest.raises(mefa.RefusedError, match=f"lacks {ROW_COUNT // step:,} of its records"):
            owner.seal(add_ids(altered), name="d")
    assert get_released_values(owner.seal(add_ids(table), name="d")) == before


def test_keys_that_differ_only_in_case_are_refused(owner, table):
    table["id"] = [f"{'kK'[n % 2]}{n // 2}" for n in range(ROW_COUNT)]
    with pytest.raises(mefa.InvalidInputError, match=r"500 values of the key.*letter case"):
        owner.seal(table, key="id")


def test_altered_copies_beside_their_originals_need_a_group(owner, table):
    before = get_released_values(owner.seal(table, name="d"))
    both = concatenate_frames(table, table.assign(a=table["a"] + 1))
    with pytest.raises(mefa.RefusedError, match=r"near copies of controls.*`group`"):
        owner.seal(both, name="d")
    second = owner.seal(both, name="d", group="serial")
    assert (get_released_values(second), second.members) == (before, 2 * len(before))


def test_altered_copies_under_another_name_are_refused(owner, customer_table, table):
    owner.seal(table, name="d")
    copies = table[:130].assign(a=table["a"] + 1)
    with pytest.raises(mefa.RefusedError, match="cannot be matched with 'd'"):
        owner.seal(concatenate_frames(copies, customer_table[2 * ROW_COUNT :]), name="e")


def test_an_updated_column_is_detected_among_duplicate_rows(owner, table):
    table = concatenate_frames(*[table[:500]] * 3)
    owner.seal(table)
    with pytest.raises(mefa.RefusedError, match="lacks 500 of its records"):
        owner.seal(table.assign(a=table["a"] + 1))


def test_cleaned_short_texts_are_refused_like_other_changed_values(owner, table):
    table = table[["plan"]].assign(text=[f"Café no. {each}" for each in table["serial"]])
    owner.seal(table, name="d")
    with pytest.raises(mefa.RefusedError, match="`key`"):
        owner.seal(table.assign(text=table["text"].str.replace("é", "e")), name="d")


def test_cleaned_prose_keeps_its_roles(owner, table):
    texts = [f"Café no. {each} is open every day!" for each in table["serial"]]
    table = table[["plan"]].assign(text=texts)
    before = get_released_values(owner.seal(table, name="d"), "text")
    cleaned = table.assign(text=table["text"].str.replace("é", "e").str.rstrip("!"))
    expected = set(cleaned["text"][table["text"].isin(before)])
    assert get_released_values(owner.seal(cleaned), "text") == expected


def test_rows_that_two_tables_share_by_chance_keep_their_omissions(owner, customer_table, table):
    shared, names = set(table["serial"][-20:]), [f"licensee {n}" for n in "pqrstuvw"]

    def get_shared_rows_by_recipient(dataset):
        return [set(dataset.release(recipient=name)["serial"]) & shared for name in names]

    before = get_shared_rows_by_recipient(owner.seal(table, name="d"))
    other = {"name": "e", "new_records": True}
    assert (
        get_shared_rows_by_recipient(
            owner.seal(customer_table[ROW_COUNT - 20 : 2 * ROW_COUNT], **other)
        )
        == before
    )
    assert get_shared_rows_by_recipient(owner.seal(table[1:], name="d")) == before
    assert (
        get_shared_rows_by_recipient(
            owner.seal(customer_table[ROW_COUNT - 20 : 2 * ROW_COUNT + 1], **other)
        )
        == before
    )


@pytest.mark.parametrize(
    ("date_format", "invalid_date"), [("%Y-%m-%d", "2021-02-30"), ("%d %b %Y", "unknown")]
)
def test_one_invalid_date_changes_one_record(owner, table, date_format, invalid_date):
    table["joined"] = pd.date_range("2020-01-01", periods=ROW_COUNT).strftime(date_format)
    owner.seal(table)
    table.loc[5, "joined"] = invalid_date
    with pytest.raises(mefa.RefusedError, match="lacks 1 of its records, and has 1 row"):
        owner.seal(table)


def test_a_key_is_inherited_by_file_name_only_for_a_matching_schema(owner, table, tmp_path):
    path = tmp_path / "train.csv"
    add_ids(table).to_csv(path, index=False)
    owner.seal(path, key="id")
    other = make_customers(ROW_COUNT, 91).add_prefix("x").rename(columns={"xplan": "plan"})
    add_ids(other).to_csv(path, index=False)
    unrelated = owner.seal(path, new_records=True)
    assert (get_change_counts(unrelated), unrelated.key) == ((1, 0, ROW_COUNT, 0), None)
    add_ids(table.assign(a=table["a"] + 1)).to_csv(path, index=False)
    assert get_change_counts(owner.seal(path)) == (2, ROW_COUNT, 0, 0)


def test_the_command_line_declares_new_records(server, tmp_path):
    environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.create_tenant_token()}
    run_command = partial(run_cli, env=environment, cwd=tmp_path)
    frame = make_customers(600, [0, 0]).assign(id=[f"r{index}" for index in range(600)])
    frame[:400].to_csv(tmp_path / "first.csv", index=False)
    frame[200:].to_csv(tmp_path / "second.csv", index=False)
    run_command("seal", "first.csv", "--release", "first-release.csv")
    arguments = ["seal", "second.csv", "--release", "second-release.csv"]
    refusal = run_command(*arguments, check=False)
    assert refusal.returncode != 0
    assert "--new-records" in refusal.stderr
    run_command(*arguments, "--new-records")
    first_ids, second_ids = (
        set(pd.read_csv(tmp_path / f"{name}-release.csv")["id"]) for name in ("first", "second")
    )
    shared_ids = set(frame["id"][200:400])
    assert second_ids & shared_ids == first_ids & shared_ids
