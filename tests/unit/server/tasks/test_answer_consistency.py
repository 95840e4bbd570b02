"""Resuming tolerates the noise of bfloat16, and still refuses another model."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from mefa.v1.authentication_pb2 import AnswerForm
from mefa.v1.datasets_pb2 import Schema
from mefa_server.tasks.classification import ClassificationTask
from tests.support.tasks import REGRESSION

TASK = ClassificationTask(Schema(classes=["no", "yes"]))


def are_consistent(repeated, stored, task=TASK):
    return task.are_consistent(repeated, np.arange(len(repeated)), stored, AnswerForm())


def to_vectors(probabilities):
    return np.column_stack([1 - np.asarray(probabilities), probabilities])


@pytest.mark.parametrize("seed", range(5))
def test_logits_that_move_by_a_step_of_bfloat16_are_accepted(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = (4 + torch.randn(16, 2, generator=generator)).bfloat16()
    steps = torch.randint(-1, 2, logits.shape, generator=generator, dtype=torch.int16)
    moved = (logits.view(torch.int16) + steps).view(torch.bfloat16)
    stored, repeated = (each.softmax(1).float().numpy() for each in (logits, moved))
    assert np.abs(repeated - stored).max() > 0.004
    assert are_consistent(repeated, stored)


@pytest.mark.parametrize("seed", range(5))
def test_the_same_estimator_trained_on_other_records_is_refused(seed):
    random = np.random.default_rng(seed)
    features = random.normal(size=(2, 3_000, 5))
    labels = features.sum(axis=2) + random.logistic(size=(2, 3_000)) > 0
    models = [LogisticRegression().fit(*pair) for pair in zip(features, labels, strict=True)]
    assert not are_consistent(*(model.predict_proba(features[0, :16]) for model in models))


@pytest.mark.parametrize(
    ("stored", "repeated"),
    [
        ([0.5] * 16, [0.52] * 16),
        ([0.5] * 16, [0.5] * 15 + [0.55]),
        ([0.999] * 16, [0.999] * 15 + [0.995]),
        ([1.0] * 16, [1.0] * 15 + [0.0]),
        ([0.5] * 16, [0.5] * 15 + [np.nan]),
        ([0.5] * 15 + [np.nan], [0.5] * 16),
    ],
)
def test_a_change_beyond_the_noise_is_refused(stored, repeated):
    assert are_consistent(to_vectors(stored), to_vectors(stored))
    assert not are_consistent(to_vectors(repeated), to_vectors(stored))


def test_the_tolerance_of_numbers_is_relative_to_their_standard_deviation():
    stored = 1_000 + np.linspace(-2, 2, 16)[:, None]
    assert are_consistent(stored + 0.01, stored, REGRESSION)
    assert not are_consistent(stored + 0.05, stored, REGRESSION)
