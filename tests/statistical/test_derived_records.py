"""Records derived from a release do not influence the query order of its records."""

import pandas as pd
import pytest

from tests.support.data import READING_COLUMNS, make_readings


@pytest.mark.parametrize("is_augmented", [True, False])
def test_a_cohort_of_near_copies_of_the_release_is_found(owner, is_augmented):
    first = make_readings(1_200, 0)
    release = owner.seal(first, label="y", name="readings", withhold=0.25).release()
    later = make_readings(1_500, 1)
    if is_augmented:
        copies = release[:400].assign(**(release[READING_COLUMNS] + 0.08 * later[READING_COLUMNS]))
        later = pd.concat([copies, later[400:]])
    second = owner.seal(pd.concat([first, later], ignore_index=True), name="readings")
    fingerprint = owner.fingerprint(second, families=["tree"])
    assert ("near copies of released" in " ".join(fingerprint.notes)) == is_augmented
