"""The members that each recipient's copy omits."""

import numpy as np
import pytest

from mefa_server.formats.cohorts import OMISSION_RATE, Tracing


def test_omissions_are_fixed_by_key_and_name_and_independent():
    rows = np.arange(100_000)
    tracing = Tracing(b"key", [])
    first, second = (tracing.get_omission_mask(name, rows) for name in ("acme", "apex"))
    assert np.flatnonzero(first)[:3].tolist() == [44, 78, 178]  # released copies rely on it
    assert first.mean() == pytest.approx(OMISSION_RATE, abs=0.003)
    assert (first & second).mean() == pytest.approx(OMISSION_RATE**2, abs=0.0005)
