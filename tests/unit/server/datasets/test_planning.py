"""Planning modifies neither its arguments nor the store, and committing does not modify a plan."""

import copy
import dataclasses
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mefa.v1.datasets_pb2 import (
    BASIS_DECLARED,
    BASIS_NO_CONTROLS,
    BASIS_SEALED,
    BASIS_UNDECLARED,
    Dataset,
)
from mefa_server.datasets.files import DatasetFiles
from mefa_server.datasets.linking import link_groups, link_records
from mefa_server.datasets.planning import ExistingDataset, Redraw, VersionPlanner
from mefa_server.datasets.resources import CatalogSnapshot
from mefa_server.datasets.transaction import VersionTransaction
from mefa_server.errors import PreconditionError
from mefa_server.formats.cell_codes import compute_table_codes
from mefa_server.formats.datasets import Upload
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation

TENANT = "tenant"
ROW_COUNT = 600
IS_CONTROL = np.arange(ROW_COUNT) % 3 == 0


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    opened = Store(StoreLocation(tmp_path))
    yield opened
    opened.close()


def make_table(row_count=ROW_COUNT):
    """Return the first `row_count` rows of a fixed table, in which every customer has two rows."""
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    return pa.table(
        {
            "id": [f"r{index}" for index in range(row_count)],
            "customer": [f"c{index // 2}" for index in range(row_count)],
            **dict(zip("abc", values.T, strict=True)),
        }
    )


def make_texts(suffix=""):
    words = np.random.default_rng(0).choice(list("abcdefgh"), (ROW_COUNT, 20, 5))
    return pa.table({"text": [" ".join(map("".join, row)) + suffix for row in words]})


def make_options(basis=BASIS_SEALED, **options):
    return Upload(exclude=[], basis=basis, sources=[], notes=[], **options)


def store_version(store, table, options, inspect_plan=lambda version: None):
    dataset_id = generate_id(Dataset)

    def prepare_version(version):
        DatasetFiles(store.files, dataset_id).write_table(table)
        inspect_plan(version)

    return VersionTransaction(
        store=store,
        tenant=TENANT,
        dataset_id=dataset_id,
        table=table,
        upload=options,
        transaction=partial(store.write, TENANT),
        prepare_version=prepare_version,
    ).run()


def capture_state(store, snapshot, options):
    """Return a comparable copy of the arguments of planning, the catalogue and every file."""
    resources = [
        (each.datasets, each.cohorts, each.layers, each.stored_cohorts)
        for each in (snapshot, CatalogSnapshot.load(store, TENANT))
    ]
    paths = (store.location.directory / "files").rglob("*")
    files = {path: path.is_file() and path.read_bytes() for path in paths}
    return copy.deepcopy(resources), pickle.dumps(options), files


def plan_and_check_state(store, table, options):
    """Return the plan for `table`, and assert that planning changed nothing, even if it raised."""
    snapshot, expected_rows = CatalogSnapshot.load(store, TENANT), table.to_pylist()
    expected_state = capture_state(store, snapshot, options)
    try:
        return VersionPlanner(generate_id(Dataset)).plan_version(snapshot, table, options)
    finally:
        assert capture_state(store, snapshot, options) == expected_state
        assert table.to_pylist() == expected_rows


def test_first_version(store):
    plan = plan_and_check_state(store, make_table(), make_options())
    assert (plan.dataset.controls, plan.changed_cohorts) == (ROW_COUNT // 10, ())
    assert plan.new_cohort.holders == {plan.dataset.id: True}


def test_next_version_with_an_inherited_key(store):
    first = store_version(store, make_table(), make_options(key="id"))
    plan = plan_and_check_state(store, make_table(ROW_COUNT + 300), make_options())
    assert (plan.dataset.previous_id, plan.dataset.key) == (first.id, "id")
    assert [list(each.holders) for each in plan.changed_cohorts] == [[first.id, plan.dataset.id]]


def test_row_that_joins_a_stored_group(store):
    store_version(store, make_table(ROW_COUNT - 1), make_options(group="customer"))
    plan = plan_and_check_state(store, make_table(), make_options(group="customer"))
    assert plan.new_cohort is None
    assert [each.records for each in plan.changed_cohorts] == [ROW_COUNT]


def test_edited_texts(store):
    first = store_version(store, make_texts(), make_options())
    plan = plan_and_check_state(store, make_texts(" (edited)"), make_options())
    assert plan.new_cohort is None
    assert (plan.dataset.changes.kept, plan.dataset.controls) == (ROW_COUNT, first.controls)


def test_duplicate_upload(store):
    first = store_version(store, make_table(), make_options())
    plan = plan_and_check_state(store, make_table(), make_options())
    assert plan == ExistingDataset(first, ())


def test_redraw(store):
    first = store_version(store, make_table(), make_options())
    plan = plan_and_check_state(store, make_table(), make_options(share=0.25))
    assert isinstance(plan, Redraw)
    assert (plan.version.dataset.id, plan.version.dataset.controls) == (first.id, ROW_COUNT // 4)


def test_registration_that_declares_a_random_split(store):
    store_version(store, make_table(), make_options(BASIS_UNDECLARED, is_control=IS_CONTROL))
    options = make_options(BASIS_DECLARED, is_control=IS_CONTROL)
    plan = plan_and_check_state(store, make_table(), options)
    assert [each.basis for each in plan.changed_cohorts] == [BASIS_DECLARED]


def test_registration_that_supersedes_a_cohort(store):
    no_controls = np.zeros(np.count_nonzero(~IS_CONTROL), bool)
    members = make_table().filter(~IS_CONTROL)
    store_version(store, members, make_options(BASIS_NO_CONTROLS, is_control=no_controls))
    options = make_options(BASIS_DECLARED, is_control=IS_CONTROL)
    plan = plan_and_check_state(store, make_table(), options)
    [rival] = plan.changed_cohorts
    assert (rival.rivals, plan.new_cohort.rivals) == ([plan.new_cohort.id], [rival.id])


def test_rejected_upload(store):
    store_version(store, make_table(), make_options())
    with pytest.raises(PreconditionError, match="new_records=True"):
        plan_and_check_state(store, make_table(ROW_COUNT + 100).slice(50), make_options())


def test_plan_is_immutable_and_unchanged_by_its_commit(store):
    plans = []

    def copy_resources(plan):
        return copy.deepcopy((plan.dataset, plan.new_cohort, plan.changed_cohorts, plan.layers))

    store_version(
        store, make_table(), make_options(), lambda p: plans.append((p, copy_resources(p)))
    )
    [(plan, expected_resources)] = plans
    assert copy_resources(plan) == expected_resources
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.new_cohort = None
    with pytest.raises(TypeError):
        plan.files["directory", "name"] = b""


def test_links_are_read_only(store):
    options = make_options(group="customer")
    store_version(store, make_table(ROW_COUNT - 1), options)
    snapshot = CatalogSnapshot.load(store, TENANT)
    links = link_records(snapshot, compute_table_codes(make_table()), options)
    grouped_links, _ = link_groups(snapshot, links, options)
    assert (links.is_new.sum(), grouped_links.is_new.sum()) == (1, 0)
    with pytest.raises(ValueError, match="read-only"):
        links.is_withheld[0] = True


def test_plain_table_calls_no_matcher(store):
    store_version(store, make_table(), make_options())
    module_names = set()
    sys.setprofile(lambda frame, *_: module_names.add(Path(frame.f_code.co_filename).stem))
    try:
        store_version(store, make_table(ROW_COUNT + 300), make_options())
    finally:
        sys.setprofile(None)
    assert "planning" in module_names
    assert module_names.isdisjoint({"matchers", "photo_reading"})
