"""The client's lists fetch pages on demand, and are unaffected by its later calls."""

import functools

import pandas as pd
import pytest

import mefa
from mefa._resources import lists
from tests.support.data import make_customers

PAGE_SIZE = 2
DATASET_COUNT = 5


@pytest.fixture(autouse=True)
def page_tokens(monkeypatch):
    """Make pages small, and return the page token of each list request so far."""
    tokens = []

    def create_request(request_type, page_token, **fields):
        tokens.append(page_token)
        return request_type(page_size=PAGE_SIZE, page_token=page_token, **fields)

    for collection, (stub_name, request_type) in lists._LIST_RPCS.items():
        rpc = stub_name, functools.partial(create_request, request_type)
        monkeypatch.setitem(lists._LIST_RPCS, collection, rpc)
    return tokens


@pytest.fixture
def datasets(owner):
    return [seal_dataset(owner, seed) for seed in range(DATASET_COUNT)]


def seal_dataset(client, seed):
    return client.seal(make_customers(200, seed), name=f"table {seed}", new_records=True)


def test_pages_are_fetched_on_demand(owner, datasets, page_tokens):
    listed = owner.list_datasets()
    assert owner.get_dataset(listed[1]) == datasets[1]
    assert len(page_tokens) == 1
    assert listed == datasets
    assert len(page_tokens) == 3
    assert all(dataset.id in listed._repr_html_() for dataset in datasets)


def test_a_list_is_unaffected_by_later_writes(owner, datasets):
    before_creation = owner.list_datasets()
    added = seal_dataset(owner, DATASET_COUNT)
    assert before_creation == datasets

    before_deletion = owner.list_datasets()
    owner.delete(added)
    assert before_deletion == [*datasets, added]

    for dataset in owner.list_datasets():
        owner.delete(dataset)
    assert owner.list_datasets() == []


def test_a_list_is_readable_after_its_client_is_closed(owner, datasets):
    for _ in range(PAGE_SIZE + 1):
        datasets[0].release()
    listed, deliveries = owner.list_datasets(), datasets[0].deliveries
    owner.close()
    assert [dataset.id for dataset in listed] == [dataset.id for dataset in datasets]
    assert list(pd.DataFrame(deliveries)["records"]) == [datasets[0].members] * (PAGE_SIZE + 1)


def test_a_name_selects_the_same_version_on_every_page(server):
    table, token = make_customers(300, 0), server.create_tenant_token()
    with server.create_client(token=token) as reader, server.create_client(token=token) as writer:
        first_version = writer.seal(table[:200], name="growing")
        for _ in range(PAGE_SIZE + 1):
            first_version.release()
        dataset_ids = lists.list_collection(
            reader._connection, "deliveries", lambda message: message.dataset_id, "growing"
        )
        assert writer.seal(table, name="growing").version == 2
        assert dataset_ids == [first_version.id] * (PAGE_SIZE + 1)


def test_an_unknown_dataset_raises_at_the_call(owner):
    with pytest.raises(mefa.NotFoundError):
        owner.list_audits("missing")
