"""The exact test of recipients' copies."""

import itertools

import numpy as np
import pytest

from mefa_server.stats.copies import CopyTest, Deletion, RecipientCopy


def create_test(rates, omitted):
    copies = [RecipientCopy(np.ones(1, bool), np.flatnonzero(mask)) for mask in omitted]
    return CopyTest(rates, np.zeros(len(rates), int), copies)


def draw_omissions(recipient_count, unit_count):
    rates = np.full(unit_count, 0.04)
    return rates, np.random.default_rng(0).random((recipient_count, unit_count)) < rates


def test_the_p_value_equals_an_enumeration_with_unequal_rates():
    rates = np.array([0, 0.04, 0.04, 0.3, 0.5, 0.5, 1, 0.9])
    is_in_file = np.arange(8) < 7
    masks = np.array(list(itertools.product([False, True], repeat=8)))
    probabilities = np.where(masks, rates, 1 - rates).prod(axis=1)
    counts = (masks & is_in_file).sum(axis=1)
    for count in np.unique(counts[probabilities > 0]):
        mask = masks[(counts == count) & (probabilities > 0)][0]
        p_values = create_test(rates, [mask]).compute_p_values(is_in_file)
        assert p_values == pytest.approx([probabilities[counts <= count].sum()])


@pytest.mark.parametrize(("unit_count", "expected"), [(245, []), (246, [0])])
def test_one_of_twenty_is_named_exactly_when_the_evidence_suffices(unit_count, expected):
    rates, omitted = draw_omissions(20, 1_000)
    is_in_file = ~omitted[0] & (np.cumsum(~omitted[0]) <= unit_count)
    test = create_test(rates, omitted)
    assert np.flatnonzero(test.compute_p_values(is_in_file) <= 0.001).tolist() == expected
    assert (test.compute_evidence_ratio(is_in_file, 0.001) >= 1) == bool(expected)


@pytest.mark.parametrize("merge", [np.logical_or, np.logical_and])
def test_a_union_or_an_intersection_names_both_recipients(merge):
    rates, omitted = draw_omissions(20, 12_000)
    p_values = create_test(rates, omitted).compute_p_values(merge(~omitted[3], ~omitted[7]))
    assert np.flatnonzero(p_values <= 0.001).tolist() == [3, 7]


def test_a_deletion_of_one_copys_omissions_counts_even_if_declared_independent():
    rates, omitted = draw_omissions(3, 3_000)
    test, is_in_file = create_test(rates, omitted), ~omitted[0] & ~omitted[1]
    assert (test.compute_p_values(is_in_file) <= 0.001).tolist() == [True, True, False]
    p_values = test.compute_p_values(is_in_file, [Deletion(np.flatnonzero(omitted[0]), False)])
    assert (p_values <= 0.001).tolist() == [False, True, False]


def test_a_copy_is_tested_only_on_the_cohorts_that_its_recipient_received():
    cohorts = np.arange(600) // 300
    copy = RecipientCopy(np.array([True, False]), np.zeros(0, int))
    test = CopyTest(np.full(600, 0.04), cohorts, [copy])
    assert test.compute_p_values(cohorts == 1) == [1]
    assert test.compute_p_values(cohorts >= 0) == pytest.approx([0.96**300])
