"""Ranks records and chooses probes for a regressor, and validates and scores its answers."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.looks import Answers
from mefa_server.stats.query_order import INITIAL_PROBE_COUNT, Strata
from mefa_server.stats.reference_statistics import Statistics, sum_standardised_families
from mefa_server.stats.tail import compute_t_statistic
from mefa_server.tasks.blend import choose_rescaling, compute_rank_correlation, match_quantiles
from mefa_server.tasks.regression.inputs import ERROR, RegressionInputs, scale_by_rms_error
from mefa_server.tasks.scoring import (
    MIN_PROBES,
    PROBE_FAILURE_HINT,
    AnswerTerms,
    Scores,
    TrainedScorer,
    count_probes,
)

# This fraction of the mean variance is added to each record's noisy estimate.
_VARIANCE_SHRINKAGE = 0.3
_IMPLIED_WEIGHT = 0.5  # more would favour smooth suspects over trees

# The standard deviation of the probes' labels must be this multiple of the references' error.
_MIN_SEPARATION = 4
# Random answers reach these rank correlations about 1 time in 25, and working models exceed 0.9.
_MIN_INITIAL_PROBE_CORRELATION, _MIN_CORRELATION = 0.65, 0.75

_PREDICTION_BANDS = 8
_EASY_QUANTILE = 0.25  # of a band's errors and disagreements

_LOG_BASES = (math.e, 10)
_MAX_LOG_RANGE = 30  # Answers with a wider range are not logarithms.
# This threshold is heuristic. A lower one detects more memorising models, and flags more strong
# innocent ones. A forest gives about 0.63, and a boosted model with six times the references' data
# has reached 0.48.
_MEMORISED_FRACTION = 0.5
_UNIT_MISMATCH_RATIO = 1.5  # the ratio of the raw error to the error after rescaling
_MIN_T_STATISTIC = 2.5  # standard errors


def compute_regression_exposure(statistics: Statistics) -> Floats:
    """Return each record's exposure, which is higher for a better fingerprint record.

    It sums two indicators: how far training moves the prediction towards the label, relative to the
    disagreement of models not trained on the record; and the gap that its variance and error imply.
    Every family has the same weight, however little it overfits.
    """
    errors = scale_by_rms_error(statistics)[0]
    left_out, variance = errors.get_held_out_mean(ERROR), errors.variance[:, ERROR]
    improvement = -np.sign(left_out.mean(axis=1, keepdims=True)) * errors.gap[:, ERROR]
    total_variance = compute_disagreement(errors)[:, None] ** 2
    measured = improvement / np.sqrt(
        total_variance + (_VARIANCE_SHRINKAGE * total_variance.mean() or 1)
    )
    return sum_standardised_families(measured) + _IMPLIED_WEIGHT * sum_standardised_families(
        np.sqrt(variance) * np.abs(left_out)
    )


def compute_disagreement(statistics: Statistics) -> Floats:
    """Return the left-out models' standard deviation per record, within and between families."""
    within = statistics.variance[:, ERROR].mean(axis=1)
    between = statistics.get_held_out_mean(ERROR).var(axis=1)
    return np.asarray(np.sqrt(within + between))


def choose_regression_probes(statistics: Statistics, labels: Labels) -> Ints:
    """Return the best-predicted records, in round-robin order over bands of the prediction.

    The result is empty if the pool is too small, or if the probes' labels are not well separated.
    """
    errors, count = statistics.get_held_out_mean(ERROR).mean(axis=1), count_probes(len(labels))
    deviation = np.hypot(errors, compute_disagreement(statistics))
    if count < INITIAL_PROBE_COUNT:
        return np.zeros(0, np.int64)
    bands = np.array_split(np.argsort(labels + errors, kind="stable"), INITIAL_PROBE_COUNT)
    per_band = count // INITIAL_PROBE_COUNT
    best = [band[np.argsort(deviation[band], kind="stable")[:per_band]] for band in bands]
    probes = np.column_stack(best).ravel()
    # The order of tied or clustered labels, as at zero, is random.
    gaps = np.diff(np.sort(labels[probes[:INITIAL_PROBE_COUNT]]))
    is_separated = (
        labels[probes].std() > _MIN_SEPARATION * np.median(deviation[probes])
        and np.median(gaps) > 0
    )
    return probes if is_separated else probes[:0]


def diagnose_regression_probes(labels: Labels, answers: Floats, may_decrease: bool) -> str:
    """Return why the `answers` to the probes rule out a verdict, or "" if they do not."""
    if len(labels) < MIN_PROBES:
        return ""
    column_hint = (
        "Check that it gets its columns in the order and on the scale that it was trained on"
    )
    if not np.ptp(answers):
        return (
            f"The suspect answers {answers[0]:g} to every probe. "
            f"{column_hint}. {PROBE_FAILURE_HINT}"
        )
    correlation = compute_rank_correlation(labels, answers)
    threshold = (
        _MIN_CORRELATION if len(labels) > INITIAL_PROBE_COUNT else _MIN_INITIAL_PROBE_CORRELATION
    )
    if (abs(correlation) if may_decrease else correlation) >= threshold:
        return ""
    low, high = (f"{answers[n]:g} for a label of {labels[n]:g}" for n in labels.argsort()[[0, -1]])
    cause = (
        "Its answers fall as the label rises. If they should, pass scale='monotone'"
        if -correlation >= threshold
        else f"{column_hint}, and that it predicts this label"
    )
    return (
        f"The suspect does not put the {len(labels)} probes in order: records that every reference "
        f"model predicts well. It answers {low}, and {high}. {cause}. {PROBE_FAILURE_HINT}"
    )


@dataclass(frozen=True)
class Quantities:
    values: Floats
    may_decrease: bool  # whether the values may decrease as the label increases


@dataclass(frozen=True)
class RegressionAnswers(Answers):
    values: Floats  # by query, with NaN for "no answer"
    may_decrease: bool = False

    def get_answered_mask(self, size: int) -> Bools:
        return ~np.isnan(self.values[:size])

    def take(self, queries: Ints) -> tuple[Quantities, bool]:
        return Quantities(self.values[queries].astype(np.float64), self.may_decrease), False

    def get_model_outputs(self, size: int) -> Floats | None:
        return None if self.may_decrease else self.values[:size, None]

    def check_probes(self, probes: Ints, labels: Labels) -> str:
        is_given = ~np.isnan(self.values[probes])
        return diagnose_regression_probes(
            labels[is_given], self.values[probes][is_given], self.may_decrease
        )


def build_regression_strata(statistics: Statistics, labels: Labels) -> Strata:
    """Stratify the records by their left-out prediction, and mark the easiest of each band."""
    errors = statistics.get_held_out_mean(ERROR).mean(axis=1)
    bands = (labels + errors).argsort(kind="stable").argsort() * _PREDICTION_BANDS // len(labels)
    deviation = np.hypot(errors, compute_disagreement(statistics))
    is_easy = np.zeros(len(labels), bool)
    for band in np.unique(bands):
        in_band = deviation[bands == band]
        is_easy[bands == band] = in_band <= np.quantile(in_band, _EASY_QUANTILE)
    return Strata(bands, is_easy, -deviation)


def build_regression_answer_terms(inputs: RegressionInputs, errors: Floats) -> AnswerTerms:
    """Return the terms for `errors`: predictions minus labels, in the units of `inputs`.

    All values pass through an inverse hyperbolic sine, so that outliers cannot dominate the slopes.
    """
    labels, predictions = inputs.labels, (errors + inputs.labels).astype(np.float32)
    blended = inputs.blend.fit(predictions).get_expected(predictions)
    centre = np.median(labels)
    scale = np.median(np.abs(labels - centre)) or labels.std() or 1
    answer, blended, true, reference = np.arcsinh(
        (np.array([predictions, blended, labels, labels - inputs.label_residual]) - centre) / scale
    )
    # A better model than the references follows the labels of every record, whatever its role.
    design = np.column_stack([np.ones(len(answer)), blended, true - reference])
    expected = design @ np.linalg.lstsq(design, answer)[0]
    origin = np.median(expected)
    return AnswerTerms(answer - origin, expected - origin, true - reference, design[:, :1])


class RegressionScorer(TrainedScorer):
    def compute_signals(self, records: Ints, answers: Quantities) -> Floats:
        inputs = cast(RegressionInputs, self._inputs(records, False))
        values = answers.values
        if answers.may_decrease and compute_rank_correlation(values, inputs.mean_prediction) < 0:
            values = -values
        ranked = match_quantiles(values, inputs.mean_prediction)
        candidates = [values, ranked]
        if np.ptp(values) < _MAX_LOG_RANGE:
            candidates += [base ** (values - values.max()) for base in _LOG_BASES]
        return inputs.to_signals(choose_rescaling(candidates, inputs.blend, ranked))

    def convert_to_predictions(self, records: Ints, answers: Quantities) -> Floats:
        """Return the answers unchanged, or rescaled if they are clearly in other units."""
        labels, errors = self.labels[records], self.compute_signals(records, answers)[ERROR]
        has_other_units = (
            np.abs(answers.values - labels).mean() > _UNIT_MISMATCH_RATIO * np.abs(errors).mean()
        )
        return np.asarray(labels + errors if has_other_units else answers.values)[:, None]

    def build_answer_terms(
        self, records: Ints, answers: Quantities, labels_only: bool
    ) -> AnswerTerms:
        inputs = cast(RegressionInputs, self._inputs(records, False))
        errors = self.convert_to_predictions(records, answers)[:, 0] - self.labels[records]
        return build_regression_answer_terms(inputs, errors / inputs.unit)

    def has_memorised(self, records: Ints, scores: Scores) -> bool:
        """Return whether the answers move significantly more than halfway to the labels.

        The distance is measured from the reference prediction. The answers are regressed on the
        reference prediction and on its error, so units cancel.
        """
        errors = self.statistics.take(records).get_held_out_mean(ERROR).mean(axis=1)
        labels = self.labels[records] - self.labels[records].mean()
        terms = np.column_stack([np.ones(len(records)), labels + errors, -errors])
        return (
            compute_t_statistic(
                terms, labels + scores.signals[:, ERROR], np.array([0, -_MEMORISED_FRACTION, 1])
            )
            > _MIN_T_STATISTIC
        )
