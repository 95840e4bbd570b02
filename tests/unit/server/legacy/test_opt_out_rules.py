"""The opt-out rules of earlier releases, with which their finished audits are recomputed."""

import numpy as np
import pytest

from mefa_server.legacy.audits import (
    ProbeResults,
    has_default_class_for_listed_records,
    has_default_number,
)


@pytest.mark.parametrize(
    ("members", "controls", "share", "expected"),
    [
        ([1, 0, 0], [0], 0.9, True),
        ([1, 0, 0], [], 0.9, True),
        ([1, 0, 0], [1], 0.9, False),  # a poor model
        ([1, 0, 0], [0], 0.1, False),  # guessing that class would gain nothing
        ([1] + [0] * 8, [0] * 3, 0.9, False),  # one error, outweighed by later probes
    ],
)
def test_a_watch_list_is_distinguished_from_an_isolated_probe_error(
    members, controls, share, expected
):
    probe_results = (
        ProbeResults(np.zeros(len(each), int), np.array(each, int)) for each in (members, controls)
    )
    assert (
        has_default_class_for_listed_records(
            *probe_results, (np.arange(100) < 100 * share).astype(int)
        )
        is expected
    )


def test_a_default_number_for_only_some_members_is_detected():
    rng = np.random.default_rng(0)
    labels, unbiased_values = rng.normal(size=(2, 200))
    is_member, is_listed = np.arange(200) % 4 > 0, rng.random(200) < 0.4

    def has_default(values):
        return has_default_number(values[is_member], labels[is_member], values[~is_member])

    assert has_default(np.where(is_member & is_listed, -1, unbiased_values))
    assert not has_default(np.where(is_listed, -1, unbiased_values))  # a tree's leaf value
    assert not has_default(
        np.where(is_member, labels.round(), unbiased_values)
    )  # a memoriser that rounds
