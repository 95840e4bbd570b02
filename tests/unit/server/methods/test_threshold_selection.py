"""The paper's threshold search and selection of fingerprint records."""

import numpy as np
import pytest

from mefa_server.errors import PreconditionError
from mefa_server.methods.paper.job import search_threshold, select_fingerprints

pytestmark = pytest.mark.slow


def test_the_search_returns_the_midpoint_of_the_best_thresholds():
    assert search_threshold(np.array([[0.8, 0.9], [0.2, 0.4]])) == pytest.approx(0.6)


def test_an_empty_fingerprint_set_is_an_error():
    confident_vectors = np.tile([0.9, 0.1], (50, 1))
    uncertain_vectors = np.tile([0.6, 0.4], (50, 1))
    vectors = np.array(
        [[confident_vectors, confident_vectors, uncertain_vectors], [uncertain_vectors] * 3],
        np.float32,
    )
    with pytest.raises(PreconditionError, match="fingerprint set is empty"):
        select_fingerprints(vectors, 0)
