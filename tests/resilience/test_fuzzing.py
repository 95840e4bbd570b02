"""A short run of each fuzz target. `benchmarks.fuzzing` runs each for ten minutes."""

from collections import Counter

import pytest

from tests.support.fuzzing.targets import TARGETS, open_fuzzer

# Libraries emit warnings for the corrupted input.
pytestmark = [pytest.mark.long, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
CASE_COUNTS = {"function": 2_000, "endpoint": 60, "answers file": 300}


@pytest.fixture(scope="module")
def run_case(tmp_path_factory):
    with open_fuzzer(tmp_path_factory.mktemp("fuzzing")) as running:
        yield running


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_is_read_or_refused(run_case, target):
    outcomes = Counter(run_case(target, seed) for seed in range(CASE_COUNTS.get(target, 20)))
    assert 0 < outcomes["OK"] < outcomes.total(), "the cases are all too mild, or all too harsh"
