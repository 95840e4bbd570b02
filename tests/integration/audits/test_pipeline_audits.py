"""Audits of transformers pipelines and model directories."""

import numpy as np
import pytest

import mefa
from tests.support import tiny_models as tiny
from tests.support.data import make_customers

pytestmark = pytest.mark.slow

UNTRAINED_MODEL_OPTIONS = {"probes": False, "stop_early": False}


def test_a_model_directory_is_audited_on_a_text_column_and_only_that_model_resumes(owner, tmp_path):
    frame, rng = make_customers(600, seed=3).drop(columns="region"), np.random.default_rng(0)
    frame["review"] = [" ".join(rng.choice(tiny.WORDS, 9)) for _ in range(len(frame))]
    fingerprint = owner.fingerprint(owner.seal(frame, label="plan"), families=["tree"])
    classifier = tiny.build_text_classifier(3)
    first = owner.audit(
        fingerprint,
        tiny.save_classifier(classifier, tmp_path / "theirs"),
        max_queries=50,
        **UNTRAINED_MODEL_OPTIONS,
    )
    assert (first.message.suspect, first.message.answered > 0) == ("theirs", True)
    assert (
        owner.audit(fingerprint, tiny.build_text_pipeline(classifier), resume=first).id == first.id
    )
    with pytest.raises(mefa.RefusedError):
        owner.audit(
            fingerprint,
            tiny.save_classifier(tiny.build_text_classifier(3, seed=1), tmp_path / "theirs"),
            resume=first,
        )
