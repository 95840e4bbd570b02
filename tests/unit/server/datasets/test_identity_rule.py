"""Record identity is exact or declared: a changed table is refused, or it releases no control."""

import os
import random
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mefa.v1.datasets_pb2 import BASIS_SEALED, Dataset
from mefa_server.datasets import cohorts
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.releases import issue_copy
from mefa_server.datasets.transaction import VersionTransaction
from mefa_server.errors import InvalidInputError, PreconditionError
from mefa_server.formats.datasets import Upload
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation
from tests.support.data import make_customers

pytestmark = pytest.mark.slow

ROW_COUNT = 400
DRAW_COUNT = 40
FLOAT_COLUMNS = list("abcde")


class Tenant:
    """Seals frames in process. A frame's index identifies its records and is never uploaded."""

    def __init__(self, store, tenant_id):
        self.store, self.tenant_id = store, tenant_id
        self.indexes = {}  # by dataset id, as reordered rows resolve to the stored dataset

    def find_controls(self, frame, **options):
        """Seal and release `frame`, and return the index values of the withheld rows."""
        table, dataset_id = pa.Table.from_pandas(frame, preserve_index=False), generate_id(Dataset)
        files = DatasetFiles(self.store.files, dataset_id)
        dataset = VersionTransaction(
            store=self.store,
            tenant=self.tenant_id,
            dataset_id=dataset_id,
            table=table,
            upload=Upload(exclude=[], basis=BASIS_SEALED, sources=[], notes=[], **options),
            transaction=partial(self.store.write, self.tenant_id),
            prepare_version=lambda version: files.write_table(table),
        ).run()
        index = self.indexes.setdefault(dataset.id, frame.index)
        return set(index[~issue_copy(self.store, self.tenant_id, dataset.id, "").rows])


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(cohorts, "_system_random", random.Random(0))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    opened = Store(StoreLocation(tmp_path))
    yield opened
    opened.close()


@pytest.fixture
def tenant(store):
    return Tenant(store, "tenant")


def generate_records(start=0, row_count=ROW_COUNT, seed=0):
    frame = make_customers(row_count, [seed, start]).set_axis(range(start, start + row_count))
    return frame.assign(id=[f"r{index}" for index in frame.index])


def add_offset(frame):
    return frame.assign(a=frame["a"] + 1)


def choose_columns(names, rng):
    return rng.choice(list(names), rng.integers(1, len(names) + 1), replace=False).tolist()


def append_rows(frame, rng):
    added = generate_records(ROW_COUNT, rng.choice([1, 40, 600]), rng.integers(1_000))
    return pd.concat([frame, added[frame.columns]])


def delete_rows(frame, rng):
    return frame[rng.random(len(frame)) > rng.choice([0.01, 0.3, 0.9])]


def impute_values(frame, rng):
    return frame.fillna({"e": frame["e"].median()})


def round_values(frame, rng):
    return frame.round(dict.fromkeys(choose_columns(FLOAT_COLUMNS, rng), int(rng.integers(4))))


def scale_values(frame, rng):
    names = choose_columns([*FLOAT_COLUMNS, "visits"], rng)
    return frame.assign(**{name: frame[name] * 2.5 + 1 for name in names})


def recode_values(frame, rng):
    names = choose_columns(frame.columns.intersection(["region", "plan", "active", "id"]), rng)
    return frame.assign(**{name: pd.factorize(frame[name], sort=True)[0] + 5 for name in names})


def rename_columns(frame, rng):
    names = choose_columns(frame.columns.drop("id", errors="ignore"), rng)
    return frame.rename(columns={name: f"new_{name}" for name in names})


def shuffle_rows(frame, rng):
    return frame.sample(frac=1, random_state=rng)


EDITS = [
    append_rows, delete_rows, impute_values, round_values,
    scale_values, recode_values, rename_columns, shuffle_rows,
]  # fmt: skip


@pytest.mark.parametrize("identifier", ["no column", "undeclared", "key", "late key"])
def test_an_edited_table_is_refused_or_releases_no_control(store, identifier):
    first_key = "id" if identifier == "key" else ""
    second_key = "id" if identifier in ("key", "late key") else ""
    outcomes = Counter()
    for seed in range(DRAW_COUNT):
        tenant, rng = Tenant(store, str(seed)), np.random.default_rng([seed, len(identifier)])
        frame = generate_records(seed=seed)
        frame["e"] = frame["e"].mask(rng.random(ROW_COUNT) < 0.1)
        frame = frame.drop(columns="id") if identifier == "no column" else frame
        controls = tenant.find_controls(frame, name="d", key=first_key)
        edit_rate, name = rng.choice([0.2, 0.6]), str(rng.choice(["d", "other", ""]))
        edits = [edit for edit in EDITS if rng.random() < edit_rate]
        for edit in edits:
            frame = edit(frame, rng)
        try:
            later_controls = tenant.find_controls(frame, name=name, key=second_key)
        except PreconditionError, InvalidInputError:
            outcomes["refused"] += 1
            continue
        outcomes["accepted"] += 1
        context = f"{seed=}, {name=}, edits={[edit.__name__ for edit in edits]}"
        assert later_controls & set(range(ROW_COUNT)) == controls & set(frame.index), context
    assert outcomes["refused"] > 0
    assert outcomes["accepted"] >= DRAW_COUNT // 6


@pytest.mark.parametrize(
    ("first_name", "second_name", "remedy"),
    [
        ("d", "d", r"give key='id'\."),
        ("", "", r"give key='id'\."),
        ("d", "other", "give key='id' and name='d'"),
        ("", "other", "give key='id' and no `name`"),
    ],
)
def test_the_suggested_key_keeps_the_roles(tenant, first_name, second_name, remedy):
    frame = generate_records()
    controls = tenant.find_controls(frame, name=first_name)
    edited = add_offset(pd.concat([frame[50:], generate_records(ROW_COUNT)]))
    with pytest.raises(PreconditionError, match=remedy):
        tenant.find_controls(edited, name=second_name)
    later_controls = tenant.find_controls(edited, name=first_name, key="id")
    assert later_controls & set(frame.index) == controls & set(edited.index)


@pytest.mark.parametrize(("name", "remedy"), [("d", "name='d'"), ("", "no `name`")])
def test_the_suggested_name_keeps_the_roles(tenant, name, remedy):
    frame = generate_records()
    controls = tenant.find_controls(frame, name=name, key="id")
    with pytest.raises(PreconditionError, match=f"'id' values recur here, so give {remedy}"):
        tenant.find_controls(add_offset(frame), name="other", key="id")
    assert tenant.find_controls(add_offset(frame), name=name, key="id") == controls


def test_a_key_column_can_be_added_before_the_values_change(tenant):
    frame = generate_records()
    controls = tenant.find_controls(frame.drop(columns="id"), name="d")
    with pytest.raises(PreconditionError, match="first store it again with one added"):
        tenant.find_controls(add_offset(frame), name="d", key="id")
    assert tenant.find_controls(frame, name="d", key="id") == controls
    grown = add_offset(pd.concat([frame, generate_records(ROW_COUNT)]))
    assert tenant.find_controls(grown, name="d") & set(frame.index) == controls


@pytest.mark.parametrize("name", ["d", ""])
def test_a_change_to_every_column_can_be_sealed_in_two_versions(tenant, name):
    frame = generate_records()[["id", *FLOAT_COLUMNS]]
    controls = tenant.find_controls(frame, name=name, key="id")
    scaled = frame.assign(**(frame[FLOAT_COLUMNS] * 2 + 1))
    with pytest.raises(PreconditionError, match=r"leave .*one .*unchanged"):
        tenant.find_controls(scaled, name=name, key="id")
    for version in (scaled.assign(a=frame["a"]), scaled):
        assert tenant.find_controls(version, name=name, key="id") == controls


@pytest.mark.parametrize("name", ["d", "other", ""])
@pytest.mark.parametrize("kept_count", [5, 300])
def test_exact_matches_keep_their_roles_beside_declared_new_records(tenant, name, kept_count):
    frame = generate_records().drop(columns="id")
    controls = tenant.find_controls(frame, name="d", share=0.4)
    later = pd.concat([frame[:kept_count], generate_records(ROW_COUNT).drop(columns="id")])
    with pytest.raises(PreconditionError, match="pass new_records=True"):
        tenant.find_controls(later, name=name)
    later_controls = tenant.find_controls(later, name=name, new_records=True)
    assert later_controls & set(frame.index) == controls & set(later.index)
    assert later_controls - controls


@pytest.mark.parametrize("key", ["", "id"])
@pytest.mark.parametrize("new_records", [False, True])
@pytest.mark.parametrize("name", ["d", "other"])
def test_a_release_with_added_rows_is_refused(tenant, key, new_records, name):
    frame, added = generate_records(), generate_records(ROW_COUNT)
    controls = tenant.find_controls(frame, name="d", key=key)
    options = {"name": name, "key": key, "new_records": new_records}
    with pytest.raises(PreconditionError, match=r"release of 'd'.*with rows added"):
        tenant.find_controls(pd.concat([frame.drop(list(controls)), added]), **options)
    assert tenant.find_controls(pd.concat([frame, added]), **options) & set(frame.index) == controls


def replace_columns(frame):
    return frame.assign(a=frame["a"] + 1, visits=0)


def add_noise(frame):
    noise = np.random.default_rng(0).normal(0, 0.01, (len(frame), len(FLOAT_COLUMNS)))
    return frame.assign(**(frame[FLOAT_COLUMNS] + noise))


@pytest.mark.parametrize("edit", [replace_columns, add_noise])
@pytest.mark.parametrize(
    "options", [{}, {"new_records": True}, {"key": "id"}, {"group": "id"}], ids=str
)
def test_added_near_copies_of_controls_are_refused(tenant, edit, options):
    frame, added = generate_records(), generate_records(ROW_COUNT)
    controls = tenant.find_controls(frame, name="d", **options)
    copies = edit(frame.loc[sorted(controls)[:20]])
    copies["id"] = [f"copy{index}" for index in copies.index]
    with pytest.raises(PreconditionError, match="near copies of controls"):
        tenant.find_controls(pd.concat([frame, added, copies]), name="d", **options)
    later_controls = tenant.find_controls(pd.concat([frame, added]), name="d", **options)
    assert later_controls & set(frame.index) == controls


@pytest.mark.parametrize("columns", [["a", "plan"], ["a", "b", "visits", "region"], None])
def test_independent_appended_rows_are_accepted(tenant, columns):
    frame = generate_records(row_count=6 * ROW_COUNT)
    frame, controls = frame[columns or frame.columns], set()
    for row_count in range(ROW_COUNT, len(frame) + 1, ROW_COUNT):
        later_controls = tenant.find_controls(frame[:row_count], name="d")
        assert later_controls > controls
        controls = later_controls
