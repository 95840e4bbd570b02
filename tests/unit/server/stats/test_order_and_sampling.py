"""The query order and its looks, and the sampling of a pool from a large dataset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mefa_server.stats.arrays import MAX_POOL_SIZE, draw_pool_rows
from mefa_server.stats.query_order import Strata, mix_easy_records, order_queries


@given(records=st.integers(1, 30_000), probes=st.integers(0, 46))
def test_looks_cover_the_order_and_none_adds_a_lone_record(records, probes):
    labels = np.arange(records + probes) % 30
    order = order_queries(np.arange(records), records + np.arange(probes), labels)
    assert sorted(order.records) == list(range(order.looks[-1])) == list(range(records + probes))
    assert np.array_equal(order.is_probe, order.records >= records)
    tested = np.cumsum(~order.is_probe)[order.looks - 1]
    assert (np.diff(tested) >= 5).all()


def test_a_sampled_pool_keeps_every_control_at_a_random_index():
    is_control = np.arange(100_000) < 2_000
    rows = draw_pool_rows(np.ones(100_000, bool), is_control, np.random.default_rng(0))
    indices = np.flatnonzero(is_control[rows]) / MAX_POOL_SIZE
    assert (len(rows), len(indices)) == (MAX_POOL_SIZE, 2_000)
    assert indices.mean() == pytest.approx(0.5, abs=0.02)


def test_mixing_moves_an_easy_record_of_the_same_stratum_behind_every_third_hard_one():
    records = np.arange(42)
    order = order_queries(records[:40], records[40:], np.zeros(42, int))
    strata = Strata(stratum=records % 2, is_easy=records >= 12, priority=records.astype(float))
    mixed = mix_easy_records(order, strata, np.zeros(42, int))
    assert mixed.records[:6].tolist() == [40, 41, 0, 38, 1, 39]
    assert mixed.records[6:18].tolist() == [2, 3, 4, 5, 6, 36, 7, 37, 8, 9, 10, 11]
    assert sorted(mixed.records) == records.tolist()
    assert np.array_equal(mixed.looks, order.looks)
