"""Scores a classifier's answers, and derives label-dependence terms and memorisation estimates."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from mefa_server.models.inference import OnnxModel
from mefa_server.models.rival_classes import RivalClasses
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.query_order import Strata
from mefa_server.stats.reference_statistics import Statistics
from mefa_server.stats.tail import is_above_outside_majority_class, is_significantly_above
from mefa_server.tasks.blend import Blend
from mefa_server.tasks.classification.answers import ClassScores, compute_true_logits
from mefa_server.tasks.classification.inputs import (
    CORRECT,
    LOGIT,
    PROBABILITY,
    PROBABILITY_FLOOR,
    Signals,
    compute_left_out_accuracy,
    compute_left_out_probability,
)
from mefa_server.tasks.scoring import AnswerTerms, InputBuilder, Scores, TrainedScorer

_LOG_OF_ZERO = -1e6  # low enough to stay zero at any temperature
_MAX_MARGIN = 200  # float32 cannot represent a larger log ratio of two probabilities.
_MARGIN_CLIP_FACTOR = 3  # margins are clipped, so that a few huge ones cannot choose the family
_MIN_FAMILY_MARGIN = 1e-3  # keeps a family with no margins from flattening every answer

_CONFIDENCE_BINS = 5
_SHARE_FLOOR = 0.05
_MIN_SHIFTED_SHARE = 0.25  # of the records; a shift that moves fewer cannot explain a conviction

_MAX_HARD_RECORDS = 100  # More records would make the test more precise, but be easier to predict.
# A hard record has at most this left-out accuracy among the reference models.
_MAX_HARD_ACCURACY = 0.25
_NEAR_MISS_PROBABILITY = 0.15  # a true-class probability below this is no near miss
# These rates are heuristic. Lower ones detect more memorising models, and flag more strong innocent
# ones. A model far stronger than the references reaches 60%, but is sometimes confidently wrong.
_SUFFICIENT_HARD_RECORD_ACCURACY = 0.68
_ACCURACY_WITH_NEAR_MISSES = 0.5
# With the lower accuracy, this fraction of hard records must exceed the near-miss probability.
_MIN_NEAR_MISS_RATE = 0.88
_ACCURACY_IN_OTHER_CLASSES = 0.6  # which a model that only favours a rare class does not reach

# The estimate has no guarantee. These limits trade its availability against its accuracy.
_MIN_RECORDS_PER_ROLE = 100
_MIN_WRONG_CONTROLS = 25  # They are split into bands, each of which needs several records.
_MAX_STANDARD_ERROR = 0.05  # the estimate's standard error
_HOMOGENEITY_ALPHA = 0.02  # the level of the test that all bands have the same deficit
_MIN_SHARE = 0.07  # A smaller share is indistinguishable from a slight fit to every member.
# A weak model corrects a few wrong answers, as does one that memorised a few members.
_MIN_SHARE_BY_ERRORS = 0.2
_SATURATED_SHARE = 0.9  # Above this the bands need not agree, as the true share can only be higher.

# The controls' quantiles that end each band of scores. Trained members gather above the last.
_BAND_ENDS = (0.2, 0.45, 0.7, 0.9)
_BAND_COUNT = len(_BAND_ENDS)  # Two median splits divide the wrong answers into as many bands.


class TemperatureCorrection:
    """Rescales a suspect's confidence on some records to that of its nearest family.

    A temperature only multiplies the margins, so it changes neither the nearest family nor the
    result.
    """

    def __init__(self, statistics: Statistics, labels: Ints) -> None:
        middle, gap = statistics.middle[:, LOGIT], statistics.gap[:, LOGIT]
        self._standardised = (middle - middle.mean(axis=0)) / (middle.std(axis=0) + 1e-6)
        squares = middle**2 + gap**2 / 4 + statistics.variance[:, LOGIT]
        self._family_margins = np.sqrt(_compute_upper_median(squares.T)) + _MIN_FAMILY_MARGIN
        self._labels = labels
        self._true_indices = labels * len(labels) + np.arange(
            len(labels)
        )  # in a flat [class, record]

    def read_signals(self, vectors: Floats) -> Signals:
        """Return the signals of `vectors` after the correction."""
        true, others = self._rescale(vectors)
        rest = others.sum(axis=0)
        total = np.maximum(true + rest, 1)
        return Signals(true / total, rest / total, vectors.argmax(axis=1) == self._labels)

    def get_pair(self, vectors: Floats, rival_classes: Ints) -> Floats:
        """Return [2, record]: the probabilities of the true classes and of `rival_classes`."""
        true, others = self._rescale(vectors)
        rival = others[rival_classes, np.arange(len(true))]
        return np.asarray([true, rival] / np.maximum(true + others.sum(axis=0), 1))

    def _rescale(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the true classes' weights, and the others' as [class, record], not normalised.

        They are at the temperature that gives the suspect its nearest family's usual margin.
        A margin is the log ratio of the true class to its best rival. The nearest family is the
        one whose logits correlate best with the margins.
        """
        logs = np.full(vectors.shape[::-1], _LOG_OF_ZERO, np.float32)  # classes first is faster
        with np.errstate(divide="ignore"):
            np.maximum(np.log(vectors).T, logs, out=logs)
        true = logs.take(self._true_indices)
        logs.put(self._true_indices, 2 * _LOG_OF_ZERO)
        rival = logs.max(axis=0)
        margins = true - rival
        magnitudes = np.abs(margins)
        typical = np.minimum(
            _compute_upper_median(magnitudes),
            magnitudes.max(where=magnitudes < _MAX_MARGIN, initial=0),
        )
        limit = _MARGIN_CLIP_FACTOR * typical
        family = (margins.clip(-limit, limit) @ self._standardised).argmax()
        power = self._family_margins[family] / typical if typical else np.float32(1)
        top = np.maximum(true, rival).clip(-_MAX_MARGIN)
        logs -= top
        logs *= power
        return np.exp((true - top) * power), np.exp(logs, out=logs)


def _compute_upper_median(values: Floats) -> Floats:
    """Return the upper median along the last axis, which is faster than the interpolated one."""
    middle = values.shape[-1] // 2
    return np.partition(values, middle)[..., middle]


def build_class_strata(statistics: Statistics, labels: Ints, exposure: Floats) -> Strata:
    """Stratify the records by the confidence of the models that were not trained on them.

    Easy records with a high `exposure` come first, as they also carry evidence for the permutation
    test. With two classes, a stratum has one predicted class, so that a shift moves it as a whole.
    """
    margin = (
        statistics.get_held_out_mean(PROBABILITY) + statistics.get_held_out_mean(CORRECT)
    ).mean(axis=1) - 1
    is_hard = margin <= 0
    predicted = labels ^ is_hard if labels.max() == 1 else np.zeros_like(labels)
    bins = np.minimum(np.abs(margin) * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    return Strata(predicted * _CONFIDENCE_BINS + bins, ~is_hard, exposure)


def build_class_shifts(labels: Ints, rival_classes: Ints) -> Floats:
    """Return [record, class]: how favouring a class moves the preference for each true class."""
    counts = np.bincount(np.append(labels, rival_classes))
    classes = np.flatnonzero(counts >= _MIN_SHIFTED_SHARE * len(labels))
    return np.subtract(labels[:, None] == classes, rival_classes[:, None] == classes, dtype=float)


def build_class_answer_terms(
    statistics: Statistics, rival_shares: Floats, pair: Floats, shifts: Floats, labels_only: bool
) -> AnswerTerms:
    """Return terms in which an answer is the preference for the true class over its rival.

    The reference models fix the rival. If the suspect's own best wrong class were used, noise in
    the answers to the controls would lower their preferences, as if the members had been trained
    on.

    Args:
        statistics: The reference statistics of the answered records.
        rival_shares: Each rival's share of the probability of the wrong classes.
        pair: The suspect's probabilities of the true class and of the rival, as [2, record].
        shifts: As in `AnswerTerms`.
        labels_only: Whether the probabilities are one-hot labels.
    """
    log_true, log_rival = np.log(pair + PROBABILITY_FLOOR)
    rival_surprisal = -np.log(rival_shares + _SHARE_FLOOR)
    # A smooth model's small gain shows only on the scale on which the references fit it closely.
    scales = [
        (pair[0] - pair[1], PROBABILITY),
        (log_true - log_rival, CORRECT if labels_only else LOGIT),
    ]
    answer, fit = min(
        (
            (values, _build_blend(statistics, signal, rival_surprisal).fit(values))
            for values, signal in scales
        ),
        key=lambda candidate: candidate[1].relative_residual_std,
    )
    return AnswerTerms(answer, fit.get_expected(answer), np.ones(len(answer)), shifts)


def _build_blend(statistics: Statistics, signal: int, rival_surprisal: Floats) -> Blend:
    """Return a blend of the families' `signal`, with the rival's weakness as one more family."""
    middle = np.column_stack([statistics.middle[:, signal], rival_surprisal])[:, None]
    return Blend(Statistics(middle, np.zeros_like(middle), np.zeros_like(middle)), 0)


def detect_memorisation(accuracy: Floats, ease: Floats, scores: Scores, labels: Ints) -> bool:
    """Return whether the suspect is correct too often on the hardest records.

    This heuristic uses one-sided binomial tests, and has no bound on its false-positive rate.

    Args:
        accuracy: Each record's accuracy among reference models that were not trained on it.
        ease: Each record's mean true-class probability among those models.
        scores: The suspect's scores on the records.
        labels: The true classes of the records.
    """
    hard = np.flatnonzero(accuracy <= _MAX_HARD_ACCURACY)
    hard = hard[np.argsort(ease[hard], kind="stable")[:_MAX_HARD_RECORDS]]
    correct = scores.signals[:, CORRECT] > 0
    exceeds_thresholds = is_significantly_above(
        correct[hard], _SUFFICIENT_HARD_RECORD_ACCURACY
    ) or (
        is_significantly_above(correct[hard], _ACCURACY_WITH_NEAR_MISSES)
        and is_significantly_above(
            scores.signals[hard, PROBABILITY] > _NEAR_MISS_PROBABILITY, _MIN_NEAR_MISS_RATE
        )
    )
    return exceeds_thresholds and is_above_outside_majority_class(
        correct, labels, labels[hard], _ACCURACY_IN_OTHER_CLASSES
    )


def estimate_trained_share(scores: Scores, ease: Floats, is_control: Bools) -> float | None:
    """Estimate the fraction of members that the suspect memorised, or return None.

    The estimate assumes that the other members behave like controls. Members are then rarer than
    controls by that fraction wherever unseen records concentrate: among wrong answers of any kind,
    and among low scores. A model that fits every member slightly shows no such mixture, and gets no
    estimate.
    """
    wrong, probability = scores.signals[:, CORRECT] == 0, scores.signals[:, PROBABILITY]
    if (
        min(is_control.sum(), (~is_control).sum()) < _MIN_RECORDS_PER_ROLE
        or (wrong & is_control).sum() < _MIN_WRONG_CONTROLS
    ):
        return None
    halves = [values > np.median(values[wrong & is_control]) for values in (ease, probability)]
    by_errors = _estimate_uniform_deficit(
        np.where(wrong, 2 * halves[0] + halves[1], _BAND_COUNT), is_control
    )
    if by_errors and by_errors > _MIN_SHARE_BY_ERRORS:
        return by_errors
    cuts = np.quantile(scores.log_odds[is_control], _BAND_ENDS)
    return _estimate_uniform_deficit(np.searchsorted(cuts, scores.log_odds), is_control)


def _estimate_uniform_deficit(bands: Ints, is_control: Bools) -> float | None:
    """Return the fraction by which members are rarer than controls, if it is equal in all bands.

    Equality is judged by Pearson's χ² test of homogeneity. In `bands`, a record in no band has the
    value `_BAND_COUNT`.
    """
    counts = np.array(
        [
            np.bincount(bands[side], minlength=_BAND_COUNT)[:_BAND_COUNT]
            for side in (~is_control, is_control)
        ]
    )
    counts = counts[:, counts.any(axis=0)]
    members, controls = counts.sum(axis=1)
    share = float(1 - members / controls * is_control.sum() / (~is_control).sum())
    if share > _SATURATED_SHARE:
        return share
    if (
        share < _MIN_SHARE
        or (1 - share) * np.sqrt(1 / members + 1 / controls) > _MAX_STANDARD_ERROR
    ):
        return None
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    p_value = scipy.special.chdtrc(counts.shape[1] - 1, chi_squared)
    return share if p_value > _HOMOGENEITY_ALPHA else None


class ClassScorer(TrainedScorer):
    def __init__(
        self,
        statistics: Statistics,
        labels: Labels,
        authenticators: Sequence[OnnxModel],
        inputs: Callable[[Statistics, Labels, bool], InputBuilder],
        rivals: RivalClasses | None,
    ) -> None:
        super().__init__(statistics, labels, authenticators, inputs)
        self._rivals = rivals or RivalClasses.create_default(
            len(labels), max(int(labels.max()) + 1, 2)
        )

    def compute_signals(self, records: Ints, answers: Any) -> Floats:
        return (
            self._correction(records)
            .read_signals(self.convert_to_predictions(records, answers))
            .to_array()
        )

    def convert_to_predictions(self, records: Ints, answers: Any) -> Floats:
        vectors: Floats = answers
        return (
            self._read_scores(records, answers)[0] if isinstance(answers, ClassScores) else vectors
        )

    def build_answer_terms(self, records: Ints, answers: Any, labels_only: bool) -> AnswerTerms:
        labels, statistics = self.labels[records], self.statistics.take(records)
        if isinstance(answers, ClassScores):
            vectors, signs = self._read_scores(records, answers)
            rivals = RivalClasses.create_default(len(records), len(vectors.T))
            shifts = signs[:, None]
        else:
            vectors, rivals = answers, self._rivals.take(records)
            shifts = build_class_shifts(labels, rivals.get_classes(labels))
        correction = TemperatureCorrection(statistics, labels)
        pair = correction.get_pair(vectors, rivals.get_classes(labels))
        return build_class_answer_terms(statistics, rivals.shares, pair, shifts, labels_only)

    def has_memorised(self, records: Ints, scores: Scores) -> bool:
        accuracy, ease = (values[records] for values in self._left_out)
        return detect_memorisation(accuracy, ease, scores, self.labels[records])

    def estimate_share(self, records: Ints, scores: Scores, is_control: Bools) -> float | None:
        return estimate_trained_share(scores, self._left_out[1][records], is_control)

    def _read_scores(self, records: Ints, scores: ClassScores) -> tuple[Floats, Floats]:
        """Return vectors whose only rival is the next class, and `compute_true_logits`'s signs."""
        anchored = np.append(records, scores.probe_records)
        logits, signs = compute_true_logits(
            scores, self.statistics.take(anchored), self.labels[anchored]
        )
        rows, labels, classes = np.arange(len(records)), self.labels[records], scores.sides.shape[1]
        vectors = np.zeros((len(records), classes), np.float32)
        vectors[rows, labels] = scipy.special.expit(logits[rows])
        vectors[rows, (labels + 1) % classes] = scipy.special.expit(-logits[rows])
        return vectors, signs[rows]

    @cached_property
    def _left_out(self) -> tuple[Floats, Floats]:
        return compute_left_out_accuracy(self.statistics), compute_left_out_probability(
            self.statistics
        )

    @cached_property
    def _correction(self) -> Callable[[Ints], TemperatureCorrection]:
        return self._cache_by_stretch(TemperatureCorrection)
