"""`is_label_dependent` on synthetic answers."""

import numpy as np
import pytest

from mefa_server.methods.calibrated.label_dependence import is_label_dependent
from mefa_server.tasks.scoring import AnswerTerms


@pytest.mark.parametrize("seed", range(5))
def test_scaling_the_answers_of_a_model_that_beats_the_references_is_not_label_dependent(seed):
    rng = np.random.default_rng(seed)
    expected, label, noise = rng.normal(size=(3, 2_000))
    honest, is_included = expected + 0.5 * label + 0.3 * noise, rng.random(2_000) < 0.75

    def is_dependent(included_answers, withheld_answers):
        answers = np.where(is_included, included_answers, withheld_answers)
        terms = AnswerTerms(answers, expected + 0.5 * label, label, np.ones((2_000, 1)))
        return is_label_dependent(terms, is_included, is_memorised=False)

    for changed in (0.5 * honest, 0 * honest, honest.clip(-1, 1), honest + rng.normal(size=2_000)):
        assert not is_dependent(honest, changed)
        assert not is_dependent(changed, honest)
    assert is_dependent(honest + 0.1 * label, honest)
