"""Expressing a p-value as odds in a report."""

import pytest

from mefa_server.audits.report_data import OddsScale


@pytest.mark.parametrize(
    ("p_value", "phrase"),
    [
        (0.15, "1 in 6"),
        (0.0010001, "1 in 999"),
        (1e-5, "1 in 100,000"),
        (0.001 / 3, "1 in 3,000"),
        (1 / 2_590_000, "1 in 2.5 million"),
        (0, "1 in 1 trillion"),
    ],
)
def test_odds_are_rounded_conservatively(p_value, phrase):
    assert OddsScale(0.001).format_odds(p_value) == phrase
