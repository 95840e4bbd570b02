"""Drawing the controls of a small cohort."""

import random
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from mefa_server.datasets import cohorts
from mefa_server.formats.cohorts import LINED_UP, Cohort

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, 5, 14])
def test_small_increments_withhold_the_expected_share_uniformly(monkeypatch, size):
    monkeypatch.setattr(cohorts, "_system_random", random.Random(0))
    rows, draws = np.arange(size), 1_000
    new = cohorts.NewRows(rows, rows, rows >= 0, rows < 0)
    drawn = [cohorts.draw_cohort(new, None, is_increment=True) for _ in range(draws)]
    withheld = np.sum([each.is_withheld for each in drawn], axis=0)
    assert withheld.mean() / draws == pytest.approx(0.1, abs=0.02)
    assert chisquare(withheld).pvalue > 0.01
    counts = Counter(each.control_count for each in drawn)
    possible = [Cohort(controls=count, eligible_unit_count=size) for count in range(size)]
    assert [c.controls for c in possible if cohorts.could_have_share(c, 0.1)] == sorted(counts)


def test_targeted_controls_are_uniform_among_the_first_ranked_records(monkeypatch):
    monkeypatch.setattr(cohorts, "_system_random", random.Random(0))
    rows = np.arange(100)
    new = cohorts.NewRows(rows, rows // 2, rows >= 0, rows < 0)  # units of two rows
    ranking = cohorts.Ranking(probes=rows[:12:2], records=rows[12::2])
    drawn = [cohorts.draw_targeted_cohort(new, ranking, 4, 50) for _ in range(600)]
    withheld = np.sum([each.is_withheld for each in drawn], axis=0)
    candidates = [*rows[:6], *rows[12:30]]  # three probes, and nine others
    assert np.flatnonzero(withheld).tolist() == candidates
    assert chisquare(withheld[candidates][::2]).pvalue > 0.01
    for draw in drawn[:5]:
        assert sorted(draw.pool_rows[draw.roles.lineup_status == LINED_UP]) == candidates[::2]
        assert sorted(draw.pool_rows) == rows[::2].tolist()
