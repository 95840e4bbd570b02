"""Extracts signals from a classifier's answers, and builds the authentication models' inputs."""

from dataclasses import dataclass

import numpy as np

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.tasks.blend import Blend, apply_arcsinh
from mefa_server.tasks.label_space import LabelSpace

PROBABILITY, LOGIT, CORRECT = range(3)  # indices on the signal axis
# This keeps logits finite. Smaller probabilities are mostly rounding error, which differs between
# models.
PROBABILITY_FLOOR = 1e-4
_TIE_BREAK_FACTOR = 1 - 1e-6  # a factor that still breaks a tie in float32

# Stored authentication models were trained on inputs with these scales, so they must not change.
_GAP_SCALE = 5  # gaps in probability are small beside the other inputs
_MIN_VARIANCE = 1e-4  # keeps the log finite where a family's models all agree


@dataclass(frozen=True)
class Signals:
    """The signals as arrays of one shape, with a value per record or per model and record."""

    probability: Floats
    rest: Floats  # the other classes' mass, summed apart because 1 - p loses it in float32
    correct: Bools

    @property
    def logit(self) -> Floats:
        return np.log((self.probability + PROBABILITY_FLOOR) / (self.rest + PROBABILITY_FLOOR))

    def to_array(self) -> Floats:
        """Return the signals as one float32 array, with the signal axis first."""
        return np.array([self.probability, self.logit, self.correct], np.float32)


def read_signals(probabilities: Floats, labels: Ints) -> Signals:
    """Return the signals of [record, class] `probabilities` for the true classes `labels`."""
    rows = np.arange(len(labels))
    others = np.clip(probabilities, 0, 1)
    true = others[rows, labels]
    others[rows, labels] = 0
    return Signals(true, others.sum(axis=1), probabilities.argmax(axis=1) == labels)


def stack_signals(parts: list[Signals]) -> Signals:
    """Stack the signals of several models into arrays of [model, record]."""
    return Signals(
        np.stack([part.probability for part in parts]),
        np.stack([part.rest for part in parts]),
        np.stack([part.correct for part in parts]),
    )


def compute_left_out_probability(statistics: Statistics) -> Floats:
    """Return each record's mean true-class probability among models not trained on it."""
    return np.asarray(statistics.get_held_out_mean(PROBABILITY).mean(axis=1))


def compute_left_out_accuracy(statistics: Statistics) -> Floats:
    """Return each record's accuracy among models not trained on it."""
    return np.asarray(statistics.get_held_out_mean(CORRECT).mean(axis=1))


def fill_missing_probabilities(vectors: Floats) -> Floats:
    """Complete top-k `vectors`, which have NaN for the omitted classes.

    The omitted classes share the remaining probability. If there are several, they stay below every
    reported class.
    """
    unknown = np.isnan(vectors)
    missing_count, remainder = unknown.sum(axis=1), np.maximum(1 - np.nansum(vectors, axis=1), 0)
    ceiling = np.where(unknown, 1, vectors).min(axis=1) * _TIE_BREAK_FACTOR
    share = np.where(
        missing_count == 1, remainder, np.minimum(remainder / np.maximum(missing_count, 1), ceiling)
    )
    return np.where(unknown, share[:, None], vectors)


class ClassInputs:
    """The inputs for fixed records, from probabilities or labels.

    docs/reference/models.md lists them.
    """

    def __init__(self, statistics: Statistics, labels_only: bool) -> None:
        self._labels_only = labels_only
        self._blends = [
            Blend(statistics, signal) for signal in (PROBABILITY, CORRECT if labels_only else LOGIT)
        ]
        self._record_inputs = (
            _centre_probabilities(compute_left_out_probability(statistics)),
            _GAP_SCALE * statistics.gap[:, PROBABILITY].mean(axis=1),
            np.log(statistics.variance[:, LOGIT] + _MIN_VARIANCE).mean(axis=1),
        )

    def build_inputs(self, signals: Floats) -> Floats:
        probability, logit, correct = signals
        first, second = (correct, correct) if self._labels_only else (probability, logit)
        fitted = [
            *self._blends[0].fit(first).get_input_columns(),
            *self._blends[1].fit(second).get_input_columns(),
        ]
        return apply_arcsinh(
            [
                *fitted,
                *self._record_inputs,
                _compute_scaled_ranks(second),
                _centre_probabilities(first),
                correct,
            ]
        )


def _centre_probabilities(probabilities: Floats) -> Floats:
    """Map `probabilities` to [-2, 2], which is about the range of a standardised input."""
    return 4 * probabilities - 2


def _compute_scaled_ranks(values: Floats) -> Floats:
    """Return the ranks of `values` scaled to [-1, 1]. Tied values get their mean rank."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((2 * counts.cumsum() - counts)[indices] / len(values) - 1)


def read_task_signals(label_space: LabelSpace, predictions: Floats, labels: Labels) -> Signals:
    """Return the signals that the `predictions` of any task give about `labels`."""
    return read_signals(*label_space.to_class_probabilities(predictions, labels))
