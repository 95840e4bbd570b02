"""A fleet loses no alert, repeats no round and keeps its ledgers when processes are killed."""

import pytest

from tests.support.fleets import check_fleet_through_kills

pytestmark = pytest.mark.slow


def test_a_small_fleet_survives_a_kill_of_each_process(tmp_path):
    counts = check_fleet_through_kills(tmp_path, endpoint_count=4, kill_count=3, interval_seconds=1)
    assert counts["alerts"] >= 2


@pytest.mark.long
@pytest.mark.timeout(1_800)
def test_fifty_endpoints_survive_a_hundred_kills(tmp_path):
    counts = check_fleet_through_kills(
        tmp_path, endpoint_count=50, kill_count=100, interval_seconds=20
    )
    print(dict(counts))
    assert counts["alerts"] >= 25
