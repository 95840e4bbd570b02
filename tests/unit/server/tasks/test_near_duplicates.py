"""Detection of near duplicates in a pool."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from mefa_server.tasks.references import has_near_duplicates


@pytest.mark.parametrize("copy_count", [2, 5, 20])
def test_near_duplicates_are_distinguished_from_unrelated_records(copy_count):
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=(1_500, 8)), load_digits().data / 4):
        assert not has_near_duplicates(rng.permutation(x))
        copies = np.repeat(x[: 1_500 // copy_count], copy_count, axis=0)
        assert has_near_duplicates(rng.permutation(copies + rng.normal(0, 0.1, copies.shape)))
